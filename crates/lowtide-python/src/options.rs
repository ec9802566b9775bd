//! Reads the keyword options of runtimes, models and feeds.
//!
//! Python has already rejected unknown names. This checks each value through a [`Setting`], whose errors name the
//! option and say what it accepts.

use std::time::Duration;

use lowtide::{
    Bytes, ChannelOrder, DType, FeedOptions, Image, ImageLayout, Interpolation, ModelOptions, Pixels, Precision,
    Region, Rounding, RuntimeOptions, Transport, redact,
};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyString};

use crate::errors::{bad_input, raise};

pub fn runtime(given: &Bound<PyDict>) -> PyResult<RuntimeOptions> {
    let mut options = RuntimeOptions::default();
    if let Some(device) = Setting::of(given, "device")? {
        options.device = device.value.str()?.to_str()?.parse().map_err(raise)?;
    }
    options.memory_limit = Setting::of(given, "memory_limit")?.map(Setting::bytes).transpose()?;
    options.threads = Setting::of(given, "threads")?.map(Setting::count).transpose()?;
    options.concurrency = Setting::of(given, "concurrency")?.map_or(Ok(options.concurrency), Setting::count)?;
    options.idle_timeout = Setting::of(given, "idle_timeout")?.map(Setting::duration).transpose()?;
    if let Some(keep) = Setting::of(given, "keep_cuda_stack_limit")? {
        options.keep_cuda_stack_limit = keep.read("True or False")?;
    }
    options.card = Setting::of(given, "card")?.map(|given| given.read("a name such as \"T4\"")).transpose()?;
    Ok(options)
}

pub fn model(given: &Bound<PyDict>) -> PyResult<ModelOptions> {
    let precisions = [("f32", Precision::F32), ("tf32", Precision::Tf32), ("f16", Precision::F16)];
    let names = |option| Setting::of(given, option)?.map(Setting::names).transpose();
    let mut options = ModelOptions::default();
    options.precision = Setting::of(given, "precision")?.map(|given| given.choice(&precisions)).transpose()?;
    options.image = Setting::of(given, "image")?.map(|given| image(&given.value)).transpose()?;
    options.entry = Setting::of(given, "entry")?.map(|given| given.read("a name")).transpose()?;
    options.image_inputs = names("image_inputs")?.unwrap_or_default();
    (options.inputs, options.outputs) = (names("inputs")?, names("outputs")?);
    Ok(options)
}

pub fn feed(given: &Bound<PyDict>) -> PyResult<FeedOptions> {
    let mut options = FeedOptions::default();
    let of = |name| Setting::of(given, name);
    let switch = |name, default| of(name)?.map_or(Ok(default), |given| given.read("True or False"));
    let pixels = [("rgb", Pixels::Rgb), ("bgr", Pixels::Bgr), ("nv12", Pixels::Nv12)];
    let transports = [("tcp", Transport::Tcp), ("udp", Transport::Udp)];
    let size = of("size")?.map(|given| given.one_or::<usize, 2>("a side or (height, width)")).transpose()?;
    let crop = of("crop")?.map(|given| given.read::<[usize; 4]>("(left, top, width, height)")).transpose()?;
    options.name = of("name")?.map(|given| given.read("text")).transpose()?;
    options.size = size.map(Into::into);
    options.crop = crop.map(|[left, top, width, height]| Region { left, top, width, height });
    options.pixels = of("pixels")?.map_or(Ok(options.pixels), |given| given.choice(&pixels))?;
    options.frames = of("frames")?.map_or(Ok(options.frames), Setting::count)?;
    options.transport = of("transport")?.map_or(Ok(options.transport), |given| given.choice(&transports))?;
    options.timeout = of("timeout")?.map_or(Ok(options.timeout), Setting::duration)?;
    options.reconnect = switch("reconnect", options.reconnect)?;
    options.reconnect_delay = of("reconnect_delay")?.map_or(Ok(options.reconnect_delay), Setting::duration)?;
    options.realtime = switch("realtime", options.realtime)?;
    options.repeat = switch("repeat", options.repeat)?;
    Ok(options)
}

pub fn seconds(name: &'static str, given: &Bound<PyAny>) -> PyResult<Duration> {
    Setting { name, value: given.clone() }.duration()
}

/// Reads a timeout in seconds. `None` and infinity set no limit.
pub fn timeout(given: &Bound<PyAny>) -> PyResult<Option<Duration>> {
    let is_endless = given.is_none() || given.extract().is_ok_and(|seconds: f64| seconds == f64::INFINITY);
    (!is_endless).then(|| seconds("timeout", given)).transpose()
}

/// Raises `InputError` if the fields of a `lowtide.Image` are invalid for every picture.
#[pyfunction]
pub fn check_image(given: &Bound<PyAny>) -> PyResult<()> {
    image(given)?.check().map_err(raise)
}

fn image(given: &Bound<PyAny>) -> PyResult<Image> {
    let field = |name| given.getattr(name).map(|value| Setting { name, value });
    let antialias = field("antialias")?.read("True or False")?;
    // Pillow's cubic filter has a coefficient of -0.5, and OpenCV's has -0.75.
    let cubic = Interpolation::Cubic(if antialias { -0.5 } else { -0.75 });
    let interpolations = [
        ("nearest", Interpolation::Nearest(Rounding::HalfUp)),
        ("linear", Interpolation::Linear),
        ("bilinear", Interpolation::Linear),
        ("cubic", cubic),
        ("bicubic", cubic),
    ];
    let channels = [("rgb", ChannelOrder::Rgb), ("bgr", ChannelOrder::Bgr), ("gray", ChannelOrder::Gray)];
    let optional = |name| field(name).map(|setting| Some(setting).filter(|setting| !setting.value.is_none()));
    Ok(Image {
        size: optional("size")?
            .map(|size| size.one_or::<usize, 2>("a side or (height, width)"))
            .transpose()?
            .map(Into::into),
        shorter_side: optional("shorter_side")?.map(Setting::count).transpose()?,
        interpolation: field("interpolation")?.choice(&interpolations)?,
        antialias,
        scale: field("scale")?.read("a number")?,
        mean: field("mean")?.one_or("one number or three")?,
        std: field("std")?.one_or("one number or three")?,
        channels: field("channels")?.choice(&channels)?,
        layout: field("layout")?.choice(&[("nchw", ImageLayout::Nchw), ("nhwc", ImageLayout::Nhwc)])?,
    })
}

pub fn dtype(given: &Bound<PyAny>) -> PyResult<DType> {
    Setting { name: "dtype", value: given.clone() }.choice(&DType::ALL.map(|dtype| (dtype.name(), dtype)))
}

/// An option's value, together with its name for error messages.
struct Setting<'py> {
    name: &'static str,
    value: Bound<'py, PyAny>,
}

impl<'py> Setting<'py> {
    /// Looks up an option. One that is absent or is Python's `None` gives `None`, which means the default.
    fn of(options: &Bound<'py, PyDict>, name: &'static str) -> PyResult<Option<Self>> {
        Ok(options.get_item(name)?.filter(|value| !value.is_none()).map(|value| Self { name, value }))
    }

    fn must_be(&self, expected: &str) -> PyErr {
        // The value is redacted, since it may be a camera's address that was passed in the wrong place.
        bad_input(format_args!("{} must be {expected}, not {}", self.name, redact(&format!("{:?}", self.value))))
    }

    fn read<T: FromPyObjectOwned<'py>>(&self, expected: &str) -> PyResult<T> {
        self.value.extract().map_err(|_| self.must_be(expected))
    }

    fn count(self) -> PyResult<usize> {
        let expected = "a positive whole number";
        if self.value.is_instance_of::<PyBool>() { Err(self.must_be(expected)) } else { self.read(expected) }
    }

    fn bytes(self) -> PyResult<usize> {
        if self.value.is_instance_of::<PyString>() {
            let parsed = redact(&self.read::<String>("a size")?).parse::<Bytes>();
            return parsed.map(|bytes| bytes.0).map_err(|cause| bad_input(format_args!("{}: {cause}", self.name)));
        }
        match self.value.extract::<f64>() {
            Ok(bytes) if (1.0..=2f64.powi(62)).contains(&bytes) && !self.value.is_instance_of::<PyBool>() => {
                Ok(bytes as usize)
            }
            _ => Err(self.must_be("a number of bytes, or a size such as \"512MiB\"")),
        }
    }

    fn duration(self) -> PyResult<Duration> {
        let expected = "a positive number of seconds";
        Duration::try_from_secs_f64(self.read(expected)?).map_err(|_| self.must_be(expected))
    }

    fn names(self) -> PyResult<Vec<String>> {
        self.value.extract().map(|name| vec![name]).or_else(|_| self.read("a name or a list of names"))
    }

    /// Reads `N` values, or one value that stands for all of them.
    fn one_or<T: FromPyObjectOwned<'py> + Copy, const N: usize>(self, expected: &str) -> PyResult<[T; N]> {
        match self.value.extract::<Vec<T>>().or_else(|_| self.read(expected).map(|one| vec![one]))?[..] {
            [one] => Ok([one; N]),
            ref several => several.try_into().map_err(|_| self.must_be(expected)),
        }
    }

    fn choice<T: Copy>(self, choices: &[(&str, T)]) -> PyResult<T> {
        let word = self.value.extract::<String>().unwrap_or_default();
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&word));
        let names = || choices.iter().map(|(name, _)| format!("{name:?}")).collect::<Vec<_>>().join(", ");
        found.map(|&(_, choice)| choice).ok_or_else(|| self.must_be(&format!("one of {}", names())))
    }
}
