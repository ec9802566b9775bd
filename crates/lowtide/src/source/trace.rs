//! Turns a call's arguments into the inputs of a graph, and runs the parsed program on them to get the rest.

use lowtide_error::{Error, ErrorKind, Result, ensure};
use lowtide_ir::{Builder, DType, Graph, NodeId, TensorType, Tree};
use lowtide_memory::Workspace;

use super::Source;
use super::program::Parsed;
use crate::argument::{Argument, bind, describe_parameters, for_each_tensor};
use crate::tensor::Tensor;

impl Source {
    /// Gives the graph, and the types of its results as the model nests them.
    ///
    /// TorchScript declares no types, so only a failed trace can show that a model wants f32 in place of other floats.
    pub(super) fn trace_converting(
        &self,
        arguments: &[Argument],
        program: &Parsed,
        workspace: &Workspace,
    ) -> Result<(Graph, Tree<TensorType>)> {
        let is_given = |dtypes: &[DType]| {
            let mut found = false;
            for_each_tensor(arguments, |tensor| found |= dtypes.contains(&tensor.dtype()));
            found && self.parameters().iter().any(|parameter| parameter.dtype.is_none())
        };
        let may_be_about_types = |error: &Error| matches!(error.kind(), ErrorKind::Input | ErrorKind::Unsupported);
        let trace = |as_f32: &[DType]| self.trace(arguments, as_f32, program, Builder::within(workspace));
        let mut traced = trace(&[]);
        if is_given(&[DType::F64]) && traced.as_ref().is_err_and(may_be_about_types) {
            traced = traced.or_else(|error| {
                let again = trace(&[DType::F64]);
                again.map_err(|again| if error.kind() == ErrorKind::Input { again } else { error })
            });
        }
        if is_given(&[DType::F16, DType::BF16]) && traced.as_ref().is_err_and(may_be_about_types) {
            // The model's weights may be of either width, so either error may be the one that the caller can mend.
            traced = traced.or_else(|error| match trace(&[DType::F16, DType::BF16, DType::F64]) {
                Err(again) if again == error => Err(error),
                again => again.map_err(|again| error.with_remedy(format_args!("With the inputs as f32: {again}"))),
            });
        }
        traced
    }

    /// Inputs of the types in `as_f32` are converted to f32, unless the file declares their type.
    fn trace(
        &self,
        arguments: &[Argument],
        as_f32: &[DType],
        program: &Parsed,
        mut builder: Builder,
    ) -> Result<(Graph, Tree<TensorType>)> {
        let parameters = self.parameters();
        let mut values = vec![None; parameters.len()];
        for (index, argument) in bind(parameters, arguments).zip(arguments) {
            let index = index?;
            let name = &parameters[index].name;
            ensure!(values[index].is_none(), Input, "the input {name:?} is given twice");
            builder.set_origin(name.as_str());
            let value = argument.value.try_map(&mut |tensor| self.add_input(&mut builder, tensor, index, as_f32));
            values[index] = Some(value.map_err(|error| error.at(format_args!("input {name:?}")))?);
        }
        for (parameter, value) in parameters.iter().zip(&values) {
            ensure!(
                value.is_some() || parameter.optional,
                Input,
                "the model's input {:?} is missing: {}",
                parameter.name,
                describe_parameters(parameters)
            );
        }
        let result = self.files.remembering(|| program.trace(&mut builder, &values))?;
        let outputs = result.map(|&id| builder.ty(id).clone());
        Ok((builder.finish(result.tensors().into_iter().copied().collect()), outputs))
    }

    /// Adds an input for `tensor`, and gives what the program should see of it.
    fn add_input(&self, builder: &mut Builder, tensor: &Tensor, index: usize, as_f32: &[DType]) -> Result<NodeId> {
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
            converts_safely(given, wanted),
            Input,
            "the model expects {wanted}, but was given {given}, and converting it could change its meaning. \
             Convert it yourself, or give image options if it is a picture"
        );
        builder.cast(id, wanted)
    }
}

/// Widening within a class loses nothing. f64 is what NumPy makes by default, and its users expect it to be rounded.
fn converts_safely(given: DType, wanted: DType) -> bool {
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
