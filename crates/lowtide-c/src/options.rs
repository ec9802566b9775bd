//! Options
//!
//! This converts the C structs to `RuntimeOptions` and `ModelOptions`. Zero always stands for the default, so that a
//! program built with an older header gets the default of every field that it lacks.

use std::ffi::c_void;
use std::time::Duration;

use lowtide::{ChannelOrder, Image, ImageLayout, Interpolation, ModelOptions, Rounding, RuntimeOptions};
use lowtide_error::{Result, bail, ensure, error};

use crate::device::{lowtide_device, lowtide_precision, read_precision};
use crate::pointer::{Extensible, Items, Text, Versioned, size};

/// Where models run, and within what limits.
#[repr(C)]
pub struct lowtide_runtime_options {
    pub struct_size: usize,
    pub device: lowtide_device,
    /// The most bytes that the runtime may hold on its device. Results do not count. 0 sets no limit, and the room that
    /// is left in the process's cgroup then caps the host's memory.
    pub memory_limit: i64,
    /// The CPU threads for each call, including the caller's. 0 divides the process's cores among the concurrent calls.
    pub threads: i32,
    /// How many calls run at once, each in an arena of its own. Further callers wait. 0 means 1.
    pub concurrency: i32,
    /// After this many seconds without a call, the runtime frees everything until the next call. 0 means never.
    pub idle_timeout: f64,
    /// A `CUcontext` to run in, instead of the primary one. It must outlive the runtime and its results on the GPU. The
    /// device's kind must be CUDA, and the context decides its index.
    pub cuda_context: *mut c_void,
    /// Folders to search for NVRTC before the usual places.
    pub nvrtc_folders: Items<Text>,
    pub nvrtc_folder_count: usize,
    /// The default, 0, and 1 leave the context's stack limit alone. With -1, a context that lowtide creates has a limit
    /// of zero until the runtime closes or goes idle. That saves memory, but crashes other code's kernels if they use
    /// recursion or indirect calls.
    pub keep_cuda_stack_limit: i32,
    reserved: i32,
    /// The GPU that `lowtide_plan` plans for, such as "T4" or "RTX 4090", whatever the device. NULL means the card that
    /// is present, or all known cards if there is none. A runtime ignores this field.
    pub card: Text,
}

/// The filter with which a picture is resized.
pub type lowtide_interpolation = i32;
pub const LOWTIDE_INTERPOLATION_LINEAR: lowtide_interpolation = 0;
/// Takes the same pixels as Pillow does.
pub const LOWTIDE_INTERPOLATION_NEAREST: lowtide_interpolation = 1;
/// Pillow's cubic filter, or OpenCV's with `no_antialias`.
pub const LOWTIDE_INTERPOLATION_CUBIC: lowtide_interpolation = 2;

/// The channels that a model takes.
pub type lowtide_channel_order = i32;
pub const LOWTIDE_CHANNELS_RGB: lowtide_channel_order = 0;
pub const LOWTIDE_CHANNELS_BGR: lowtide_channel_order = 1;
pub const LOWTIDE_CHANNELS_GRAY: lowtide_channel_order = 2;

/// The order of the axes that a model takes.
pub type lowtide_image_layout = i32;
pub const LOWTIDE_LAYOUT_NCHW: lowtide_image_layout = 0;
pub const LOWTIDE_LAYOUT_NHWC: lowtide_image_layout = 1;

/// How a picture of H x W x C or N x H x W x C pixels, RGB or grey, becomes a model's input. On the model's device it
/// is resized, cropped, and normalised to (pixel * scale - mean) / std.
#[repr(C)]
pub struct lowtide_image {
    pub struct_size: usize,
    /// The size that the model takes. If both are 0, the picture keeps its own.
    pub height: i32,
    pub width: i32,
    /// The shorter side is resized to this, and the centre is cropped. With 0 the picture is stretched instead.
    pub shorter_side: i32,
    pub interpolation: lowtide_interpolation,
    /// If nonzero, the picture shrinks without averaging, as in OpenCV. Pillow and torchvision average.
    pub no_antialias: i32,
    /// The factor for pixels of 0 to 255. 0 means 1/255.
    pub scale: f32,
    /// The mean of each of the model's channels, in the model's order.
    pub mean: [f32; 3],
    /// The standard deviation of each channel. If all three are 0, they are taken to be 1.
    pub std: [f32; 3],
    pub channels: lowtide_channel_order,
    pub layout: lowtide_image_layout,
}

/// Which part of a file is loaded, and how it runs.
#[repr(C)]
pub struct lowtide_model_options {
    pub struct_size: usize,
    pub precision: lowtide_precision,
    reserved: i32,
    /// If this is not NULL, the model takes pictures.
    pub image: Versioned<lowtide_image>,
    /// The inputs that `image` applies to. An empty list means the first input.
    pub image_inputs: Items<Text>,
    pub image_input_count: usize,
    /// The TorchScript method or SavedModel signature to run, in place of the format's default.
    pub entry: Text,
    /// An ONNX or TensorFlow graph's inputs by name, in place of those that the file declares or implies.
    pub inputs: Items<Text>,
    pub input_count: usize,
    /// The graph's outputs by name, in place of those that the file declares or implies.
    pub outputs: Items<Text>,
    pub output_count: usize,
}

// SAFETY: the struct is `repr(C)`, starts with its size, and holds only numbers and raw pointers, for which any bytes
// are valid.
unsafe impl Extensible for lowtide_runtime_options {
    const FIRST_SIZE: usize = 72;
}

// SAFETY: the struct is `repr(C)`, starts with its size, and holds only numbers, for which any bytes are valid.
unsafe impl Extensible for lowtide_image {
    const FIRST_SIZE: usize = 64;
}

// SAFETY: the struct is `repr(C)`, starts with its size, and holds only numbers and raw pointers, for which any bytes
// are valid.
unsafe impl Extensible for lowtide_model_options {
    const FIRST_SIZE: usize = 80;
}

pub(crate) fn read_runtime_options(given: &Versioned<lowtide_runtime_options>) -> Result<RuntimeOptions> {
    let (given, mut options) = (given.read("lowtide_runtime_options")?, RuntimeOptions::default());
    check_reserved(given.reserved)?;
    options.device = given.device.read()?;
    options.memory_limit = unless_zero(given.memory_limit, "memory_limit")?;
    options.threads = unless_zero(given.threads, "threads")?;
    options.concurrency = unless_zero(given.concurrency, "concurrency")?.unwrap_or(options.concurrency);
    let timeout = Duration::try_from_secs_f64(given.idle_timeout)
        .map_err(|_| error!(Input, "idle_timeout must be a number of seconds from 0, not {}", given.idle_timeout))?;
    options.idle_timeout = (given.idle_timeout != 0.0).then_some(timeout);
    options.cuda_context = Some(given.cuda_context as usize).filter(|&context| context != 0);
    options.keep_cuda_stack_limit = given.keep_cuda_stack_limit != -1;
    options.card = given.card.optional("card")?.map(str::to_owned);
    for folder in given.nvrtc_folders.get(given.nvrtc_folder_count, "nvrtc_folders")? {
        options.nvrtc_folders.push(folder.path("one of nvrtc_folders")?.to_owned());
    }
    Ok(options)
}

pub(crate) fn read_model_options(given: &Versioned<lowtide_model_options>) -> Result<ModelOptions> {
    let (given, mut options) = (given.read("lowtide_model_options")?, ModelOptions::default());
    check_reserved(given.reserved)?;
    options.precision = read_precision(given.precision)?;
    options.image = (!given.image.is_null()).then(|| read_image(&given.image.read("lowtide_image")?)).transpose()?;
    options.image_inputs = names(&given.image_inputs, given.image_input_count, "image_inputs")?.unwrap_or_default();
    options.entry = given.entry.optional("entry")?.map(str::to_owned);
    options.inputs = names(&given.inputs, given.input_count, "inputs")?;
    options.outputs = names(&given.outputs, given.output_count, "outputs")?;
    Ok(options)
}

fn read_image(given: &lowtide_image) -> Result<Image> {
    let default = Image::default();
    let (height, width) = (unless_zero(given.height, "an image's height")?, unless_zero(given.width, "its width")?);
    ensure!(height.is_some() == width.is_some(), Input, "an image needs both a height and a width, or neither");
    let antialias = given.no_antialias == 0;
    Ok(Image {
        size: height.zip(width),
        shorter_side: unless_zero(given.shorter_side, "an image's shorter_side")?,
        interpolation: match given.interpolation {
            LOWTIDE_INTERPOLATION_LINEAR => Interpolation::Linear,
            LOWTIDE_INTERPOLATION_NEAREST => Interpolation::Nearest(Rounding::HalfUp),
            LOWTIDE_INTERPOLATION_CUBIC => Interpolation::Cubic(if antialias { -0.5 } else { -0.75 }),
            other => bail!(Input, "{other} is not a lowtide_interpolation"),
        },
        antialias,
        scale: if given.scale == 0.0 { default.scale } else { given.scale },
        mean: given.mean,
        std: if given.std == [0.0; 3] { default.std } else { given.std },
        channels: match given.channels {
            LOWTIDE_CHANNELS_RGB => ChannelOrder::Rgb,
            LOWTIDE_CHANNELS_BGR => ChannelOrder::Bgr,
            LOWTIDE_CHANNELS_GRAY => ChannelOrder::Gray,
            other => bail!(Input, "{other} is not a lowtide_channel_order"),
        },
        layout: match given.layout {
            LOWTIDE_LAYOUT_NCHW => ImageLayout::Nchw,
            LOWTIDE_LAYOUT_NHWC => ImageLayout::Nhwc,
            other => bail!(Input, "{other} is not a lowtide_image_layout"),
        },
    })
}

/// Reads a count that must not be negative. It returns `None` for 0, which stands for the default.
pub(crate) fn unless_zero(value: impl Into<i64>, what: &str) -> Result<Option<usize>> {
    Ok(Some(size(value.into(), what)?).filter(|&value| value > 0))
}

fn names(texts: &Items<Text>, count: usize, what: &str) -> Result<Option<Vec<String>>> {
    let names = texts.get(count, what)?.iter().map(|text| text.get(&format!("one of {what}")).map(str::to_owned));
    (count > 0).then(|| names.collect()).transpose()
}

/// Requires a reserved field to be zero, so that a later release can give it a meaning.
pub(crate) fn check_reserved(reserved: i32) -> Result<()> {
    ensure!(reserved == 0, Input, "a reserved field is not 0. Fill a struct with zeros before setting its fields");
    Ok(())
}
