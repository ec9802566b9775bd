//! Turns a command line into a [`Job`]: a model, its options, and the arguments of each call to make.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;
use lowtide::{Argument, Bytes, DType, Device, Dimension, Error, ErrorKind, Model, ModelOptions, Parameter, Purpose};
use lowtide::{Result, RuntimeOptions, Tensor, TensorType, Tree, Value};
use lowtide_error::ensure;

use crate::bind::{Input, bind, rebind, split_name};
use crate::files::Picture;
use crate::flags::{ModelFlags, RuntimeFlags};
use crate::host_memory;
use crate::image_flags::{ImageFlags, describe};
use crate::shape::ShapeFlag;
use crate::terminal::{Terminal, escape};

/// A decoder's scratch up to this size is allowed even at the limit, as part of the fixed 16 MiB that a process may
/// take beyond it.
const FREE_SCRATCH_BYTES: usize = 4 << 20;

/// A model, where to run it, and on what.
#[derive(Args)]
pub struct JobFlags {
    #[command(flatten)]
    model: ModelFlags,
    /// A .npy, .npz, JPEG or PNG file, a value such as 16000, or in `run` a video or rtsp:// address. It goes to the
    /// model's next input, or the one named
    #[arg(value_name = "[NAME=]INPUT", allow_negative_numbers = true)]
    given: Vec<OsString>,
    #[command(flatten)]
    runtime: RuntimeFlags,
    #[command(flatten)]
    image: ImageFlags,
}

/// For commands that need no real values.
#[derive(Args)]
pub struct ShapeFlags {
    /// An input by its shape alone, as in 1x3x112x112 or ids=1,128:i64 [default: what the model declares]
    #[arg(long = "shape", value_name = "[NAME=]SHAPE[:TYPE]")]
    pub shapes: Vec<ShapeFlag>,
}

/// Everything that is needed to load a model and make its calls.
pub struct Job {
    pub path: PathBuf,
    pub runtime: RuntimeOptions,
    pub model: ModelOptions,
    parameters: Vec<Parameter>,
    /// The input for each parameter, or `None` for an optional one that was left out.
    inputs: Vec<Option<Input>>,
}

/// Makes a tensor for an input of which only the type is known.
pub type Filler = fn(&TensorType) -> Result<Tensor<'static>>;

impl JobFlags {
    /// Inspects the model and binds the inputs. If `shapes` is given, inputs that are left out take the shapes that the
    /// model declares.
    pub fn job(&self, shapes: Option<&ShapeFlags>) -> Result<Job> {
        let mut model = self.model.options();
        model.precision = self.runtime.precision;
        let parameters = self.model.inspect()?.description.inputs;
        let inputs = bind(&parameters, &self.given, shapes.map(|flags| &flags.shapes[..]))?;

        ensure!(
            shapes.is_none() || !inputs.iter().any(|input| matches!(input, Some(Input::Videos(_)))),
            Input,
            "only lowtide run plays videos and cameras. Give their frames' shape, as in --shape 1080x1920x3:u8"
        );

        let is_picture = |index: &usize| matches!(inputs[*index], Some(Input::Pictures(_) | Input::Videos(_)));
        let pictured: Vec<&Parameter> = (0..parameters.len()).filter(is_picture).map(|at| &parameters[at]).collect();
        let receiver = match pictured.first() {
            // A model that declares u8 takes the pixels as they are, unless a flag asks for more.
            Some(first) if first.dtype != Some(DType::U8) || self.image.any_given() => Some(*first),
            _ => parameters.first().filter(|_| self.image.any_given()),
        };
        if let Some(parameter) = receiver {
            model.image = Some(self.image.image(parameter));
            model.image_inputs = pictured.iter().map(|parameter| parameter.name.clone()).collect();
        }
        Ok(Job { path: self.model.path.clone(), runtime: self.runtime.options(), model, parameters, inputs })
    }

    /// Lists every word that may be the path of a file that the job reads.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.given.iter().map(|word| Path::new(split_name(word).1)).chain([self.model.path.as_path()])
    }

    /// Makes the same job at other shapes, without reading the model again.
    pub fn reshaped(&self, job: &Job, shapes: &ShapeFlags) -> Result<Job> {
        let inputs = rebind(&job.parameters, &job.inputs, &shapes.shapes)?;
        let (path, runtime, model) = (job.path.clone(), job.runtime.clone(), job.model.clone());
        Ok(Job { path, runtime, model, parameters: job.parameters.clone(), inputs })
    }
}

impl Job {
    /// Loads the model, and prints where and how it will run.
    pub fn load(&self, terminal: Terminal) -> Result<Model> {
        let model = lowtide::load(&self.path, &self.runtime, &self.model)?;
        model.description().notes.iter().for_each(|note| terminal.note(note));
        let (name, device) = (escape(model.name()), model.runtime().device_description());
        terminal.text(format_args!("{name} on {device} in {}", model.precision()))?;
        self.model.image.iter().try_for_each(|image| terminal.text(describe(image)))?;
        Ok(model)
    }

    /// Returns the number of calls, which is one unless an input was given several pictures.
    pub fn calls(&self) -> usize {
        self.inputs.iter().flatten().map(|input| input.pictures().len()).fold(1, usize::max)
    }

    /// Returns the path of the picture that distinguishes this call from the others.
    pub fn picture(&self, call: usize) -> Option<&Path> {
        let varying = self.inputs.iter().flatten().map(Input::pictures).find(|all| all.len() == self.calls())?;
        Some(&varying[call].path)
    }

    /// Returns the name of the input that takes frames, and the videos or cameras that they come from.
    pub fn videos(&self) -> Option<(&str, &[OsString])> {
        self.parameters.iter().zip(&self.inputs).find_map(|(parameter, input)| match input {
            Some(Input::Videos(sources)) => Some((&*parameter.name, &sources[..])),
            _ => None,
        })
    }

    /// Returns the arguments of one call, apart from any frames. Its pictures are decoded now.
    pub fn arguments(&self, call: usize, fill: Filler) -> Result<Vec<Argument<'_>>> {
        self.arguments_with(call, fill, Picture::decode)
    }

    /// Returns the arguments of one call for planning. Only the headers of its pictures are read.
    pub fn placeholders(&self, call: usize) -> Result<Vec<Argument<'_>>> {
        self.arguments_with(call, placeholder, |picture, keeps_grey| placeholder(&picture.needs(keeps_grey)?.pixels))
    }

    /// Plans a call from its pictures' headers, so that a call that cannot fit is refused before they are decoded.
    pub fn check_pictures_fit(&self, model: &Model, call: usize, fill: Filler) -> Result<()> {
        let Some(path) = self.picture(call).map(Path::display) else { return Ok(()) };
        let (mut pixel_bytes, mut scratch_bytes) = (0, 0);
        let arguments = self.arguments_with(call, fill, |picture, keeps_grey| {
            let needs = picture.needs(keeps_grey)?;
            pixel_bytes += needs.pixels.bytes();
            scratch_bytes = needs.scratch_bytes.max(scratch_bytes);
            placeholder(&needs.pixels)
        })?;
        let results = model.output_types(&arguments).map_err(|error| self.explain(error).at(&path))?;
        let result_bytes: usize = results.tensors().into_iter().map(TensorType::bytes).sum();

        let memory = Some(model.memory()).filter(|memory| memory.device == Device::Cpu);
        if let Some((memory, limit)) = memory.as_ref().zip(self.runtime.memory_limit) {
            let left = limit.saturating_sub(memory.total_bytes);
            ensure!(
                scratch_bytes <= left.max(FREE_SCRATCH_BYTES),
                MemoryLimit,
                "{path}: no room to decode a progressive JPEG: {} is needed, and {} of the limit is left. \
                 Raise the memory limit, or save it as a baseline JPEG",
                Bytes(scratch_bytes),
                Bytes(left)
            );
        }
        // The kernel does not count the arena as used until the first call has written to it.
        let arenas = memory.iter().flat_map(|memory| &memory.entries).filter(|entry| entry.purpose == Purpose::Arena);
        let arena_bytes: usize = arenas.map(|entry| entry.bytes).sum();
        let during_call = result_bytes + if call == 0 { arena_bytes } else { 0 };
        host_memory::check(pixel_bytes + scratch_bytes.max(during_call), format_args!("{path} and its results"))
    }

    /// Builds a call's arguments. `read` turns each picture into a tensor, and is told whether a grey one may keep its
    /// single channel.
    fn arguments_with(
        &self,
        call: usize,
        fill: Filler,
        mut read: impl FnMut(&Picture, bool) -> Result<Tensor<'static>>,
    ) -> Result<Vec<Argument<'_>>> {
        let mut arguments = Vec::new();
        for (parameter, input) in self.parameters.iter().zip(&self.inputs) {
            let value = match input {
                Some(Input::Value(value)) => views(value),
                Some(Input::Type(ty)) => Tree::Tensor(fill(ty)?),
                Some(Input::Pictures(all)) => {
                    let declares_grey = matches!(parameter.shape.as_deref(), Some([.., Dimension::Fixed(1)]));
                    Tree::Tensor(read(&all[call % all.len()], self.model.image.is_some() || declares_grey)?)
                }
                Some(Input::Videos(_)) | None => continue,
            };
            arguments.push(Argument::named(&parameter.name, value));
        }
        Ok(arguments)
    }

    /// Adds a hint about the picture flags to an error. They are the usual remedy when a picture does not suit a model.
    pub fn explain(&self, error: Error) -> Error {
        match &self.model.image {
            Some(image) if matches!(error.kind(), ErrorKind::Input | ErrorKind::MemoryLimit) => {
                error.with_remedy(format_args!(
                    "The model was given {}: set what it expects with --size, --channels and --layout",
                    describe(image)
                ))
            }
            _ => error,
        }
    }
}

/// Returns the same value, with tensors that borrow its elements.
pub fn views<'a>(value: &'a Value) -> Value<'a> {
    value.map(Tensor::view)
}

fn placeholder(ty: &TensorType) -> Result<Tensor<'static>> {
    Tensor::placeholder(ty.dtype, &ty.shape)
}
