//! An opened model file, and the way from a call's arguments to its plan. None of this needs a device.

use std::path::Path;
use std::sync::Arc;

use lowtide_compile::{InputLayout, Options, Plan, Precision, Target};
use lowtide_import::{Parameter, Program};
use lowtide_ir::{Builder, DType, Error, ErrorKind, Graph, NodeId, Result, TensorType, Tree, ensure};

use crate::argument::{bind, find_parameter, for_each_tensor, takes};
use crate::files::ModelFiles;
use crate::{Argument, Device, Image, ModelOptions, Tensor, redact};

pub(crate) struct Source {
    /// For reports and errors.
    pub name: Arc<str>,
    pub program: Box<dyn Program>,
    pub files: ModelFiles,
    /// For each parameter, how pictures become its value.
    images: Vec<Option<Image>>,
}

pub(crate) struct Compiled {
    pub plan: Plan,
    pub outputs: Tree<TensorType>,
}

/// A camera's address may have been given in place of the path or of a name, which a message may quote or escape.
fn without_passwords(error: Error, path: &Path, options: &ModelOptions) -> Error {
    let path = (!path.exists()).then(|| path.display().to_string());
    let names = options.inputs.iter().chain(&options.outputs).flatten().chain(&options.image_inputs);
    let message = names.chain(&options.entry).chain(&path).fold(error.message().to_owned(), |message, text| {
        let shown = redact(text);
        if shown == *text {
            message
        } else {
            message.replace(text, &shown).replace(&text.escape_debug().to_string(), &shown)
        }
    });
    Error::new(error.kind(), message)
}

impl Source {
    pub fn open(path: &Path, options: &ModelOptions) -> Result<Self> {
        Self::read(path, options).map_err(|error| without_passwords(error, path, options))
    }

    fn read(path: &Path, options: &ModelOptions) -> Result<Self> {
        options.image.as_ref().map(Image::check).transpose()?;
        let files = ModelFiles::default();
        let shown = path.display().to_string();
        let named = |error: Error| if error.message().contains(&shown) { error } else { error.at(&shown) };
        let program = lowtide_import::open(path, &files, &options.for_import()).map_err(named)?;
        let parameters = &program.description().inputs;
        let mut images = vec![None; parameters.len()];
        for name in &options.image_inputs {
            images[find_parameter(parameters, name)?].clone_from(&options.image);
        }
        if let (Some(first), []) = (images.first_mut(), &options.image_inputs[..]) {
            first.clone_from(&options.image);
        }
        let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into();
        Ok(Self { name, program, files, images })
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.program.description().inputs
    }

    /// Whether `tensor`, given for this parameter, is a picture with no axis for the batch.
    pub fn is_one_picture(&self, parameter: usize, tensor: &Tensor) -> bool {
        self.images[parameter].is_some() && tensor.shape().len() == 3
    }

    /// What the weights hold on `device` between the load and the first plan, which settles their form.
    ///
    /// On the CPU that is the copy of the file. A GPU holds nothing yet, but the room is claimed, so that a model that
    /// cannot fit is refused when it is loaded.
    pub fn loading_bytes(&self, device: Device, precision: Precision) -> usize {
        let stored = self.program.description().stored_bytes as usize;
        match device {
            Device::Cpu => self.files.bytes(),
            _ if precision == Precision::F16 => stored / 2,
            _ => stored,
        }
    }

    pub fn compile(
        &self,
        arguments: &[Argument],
        device: Device,
        results: Device,
        target: &dyn Target,
    ) -> Result<Compiled> {
        let (mut inputs, mut stray) = (Vec::new(), None);
        for_each_tensor(arguments, |tensor| {
            inputs.push(InputLayout { strides: Some(tensor.strides().to_vec()), staged: tensor.device() != device });
            stray = stray.or(Some(tensor.device()).filter(|&other| other != device && other != Device::Cpu));
        });
        let stray = stray.unwrap_or(results);
        ensure!(
            stray == device || stray == Device::Cpu,
            Input,
            "a tensor is on {stray}, but the model is on {device}. Move the tensor, or load the model on {stray}"
        );
        let (graph, outputs) = self.trace_converting(arguments)?;
        let staged_outputs = vec![results != device; graph.outputs().len()];
        let plan = lowtide_compile::compile(&graph, target, &Options { inputs, staged_outputs, guard_bytes: 0 })?;
        Ok(Compiled { plan, outputs })
    }

    /// TorchScript declares no types, so only a failed trace can show that a model wants f32 in place of other floats.
    fn trace_converting(&self, arguments: &[Argument]) -> Result<(Graph, Tree<TensorType>)> {
        let is_given = |dtypes: &[DType]| {
            let mut found = false;
            for_each_tensor(arguments, |tensor| found |= dtypes.contains(&tensor.dtype()));
            found && self.parameters().iter().any(|parameter| parameter.dtype.is_none())
        };
        let may_be_about_types = |error: &Error| matches!(error.kind(), ErrorKind::Input | ErrorKind::Unsupported);
        let mut traced = self.trace(arguments, &[]);
        if is_given(&[DType::F64]) && traced.as_ref().is_err_and(may_be_about_types) {
            traced = traced.or_else(|error| {
                let again = self.trace(arguments, &[DType::F64]);
                again.map_err(|again| if error.kind() == ErrorKind::Input { again } else { error })
            });
        }
        if is_given(&[DType::F16, DType::BF16]) && traced.as_ref().is_err_and(may_be_about_types) {
            // The model's weights may be of either width, so either error may be the one that the caller can mend.
            traced = traced.or_else(|error| match self.trace(arguments, &[DType::F16, DType::BF16, DType::F64]) {
                Err(again) if again == error => Err(error),
                again => again.map_err(|again| error.with_remedy(format_args!("With the inputs as f32: {again}"))),
            });
        }
        traced
    }

    /// Inputs of the types in `as_f32` are converted to f32, unless the file declares their type.
    fn trace(&self, arguments: &[Argument], as_f32: &[DType]) -> Result<(Graph, Tree<TensorType>)> {
        let (mut builder, parameters) = (Builder::new(), self.parameters());
        let mut values = vec![None; parameters.len()];
        for (index, argument) in bind(parameters, arguments).zip(arguments) {
            let index = index?;
            let name = &parameters[index].name;
            ensure!(values[index].is_none(), Input, "the input {name:?} is given twice");
            builder.set_origin(name.as_str());
            let value = argument.value.try_map(&mut |tensor| self.receive(&mut builder, tensor, index, as_f32));
            values[index] = Some(value.map_err(|error| error.at(format_args!("input {name:?}")))?);
        }
        for (parameter, value) in parameters.iter().zip(&values) {
            ensure!(
                value.is_some() || parameter.optional,
                Input,
                "the model's input {:?} is missing: {}",
                parameter.name,
                takes(parameters)
            );
        }
        let result = self.files.remembering(|| self.program.trace(&mut builder, &values))?;
        let outputs = result.map(|&id| builder.ty(id).clone());
        Ok((builder.finish(result.tensors().into_iter().copied().collect()), outputs))
    }

    /// Adds an input for `tensor`, and gives what the program should see of it.
    fn receive(&self, builder: &mut Builder, tensor: &Tensor, index: usize, as_f32: &[DType]) -> Result<NodeId> {
        let (parameter, given) = (&self.parameters()[index], tensor.dtype());
        let mut id = builder.input(tensor.ty());
        if parameter.decides_shape {
            id = builder.literal(tensor.to_array()?);
        }
        if let Some(image) = &self.images[index] {
            let prepared = builder.prepare_image(id, tensor.channel_order()?, image)?;
            return builder.cast(prepared, parameter.dtype.filter(|dtype| dtype.is_float()).unwrap_or(DType::F32));
        }
        let wanted = parameter.dtype.unwrap_or(if as_f32.contains(&given) { DType::F32 } else { given });
        ensure!(
            keeps_meaning(given, wanted),
            Input,
            "the model expects {wanted}, but was given {given}, and converting it could change its meaning. \
             Convert it yourself, or give image options if it is a picture"
        );
        builder.cast(id, wanted)
    }
}

/// Widening within a class loses nothing. f64 is what NumPy makes by default, and its users expect it to be rounded.
fn keeps_meaning(given: DType, wanted: DType) -> bool {
    let is_signed = |dtype| matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let widens = match given {
        DType::Bool => wanted.is_integer(),
        _ => {
            given.size() < wanted.size()
                && given.is_float() == wanted.is_float()
                && (is_signed(wanted) || !is_signed(given))
        }
    };
    given == wanted || widens || (given, wanted) == (DType::F64, DType::F32)
}
