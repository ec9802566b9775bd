//! What a model file says about itself
//!
//! A description is copied into a [`Record`], so it stays valid after its model has been freed.

use std::ffi::c_char;
use std::ptr;

use lowtide::{Description, Dimension, OperatorUse, Parameter};

use crate::error::{Status, with_result};
use crate::handle::{Lent, Parts, Record};
use crate::model::lowtide_model;
use crate::options::{lowtide_model_options, read_model_options};
use crate::pointer::{Out, Text, Versioned};
use crate::tensor::{LOWTIDE_DTYPE_UNKNOWN, dtype_code, lowtide_dtype};

/// One input or output, as far as the file declares it.
#[repr(C)]
pub struct lowtide_parameter {
    pub struct_size: usize,
    /// The name by which an argument may be passed, or a result found.
    pub name: *const c_char,
    /// The type as the model's framework writes it, such as `int` or `List[Tensor]`. It is NULL for a plain tensor.
    pub annotation: *const c_char,
    /// The number of axes, or -1 if the file declares no shape.
    pub rank: i64,
    /// The size of each axis, with -1 for a size that the caller chooses.
    pub shape: *const i64,
    /// The name of each axis whose size the caller chooses, and "" for the others.
    pub axis_names: *const *const c_char,
    /// The element type, or `LOWTIDE_DTYPE_UNKNOWN` if the file declares none.
    pub dtype: lowtide_dtype,
    /// Nonzero if the model has a default for this input.
    pub optional: i32,
}

/// An operator that a model may reach.
#[repr(C)]
pub struct lowtide_operator_use {
    pub struct_size: usize,
    pub name: *const c_char,
    /// The place in the model where it first appears.
    pub location: *const c_char,
    /// Nonzero if lowtide has the operator. A missing one matters only if a call reaches it.
    pub supported: i32,
    reserved: i32,
}

/// A model file's format, inputs and outputs.
#[repr(C)]
pub struct lowtide_description {
    pub struct_size: usize,
    /// The name of the format, such as "TorchScript (version 3)".
    pub format: *const c_char,
    pub inputs: *const *const lowtide_parameter,
    pub input_count: usize,
    pub outputs: *const *const lowtide_parameter,
    pub output_count: usize,
    /// The total size of the tensors in the file.
    pub stored_bytes: i64,
    /// Things that the user should know, such as that a model saved in training mode runs in evaluation mode.
    pub notes: *const *const c_char,
    pub note_count: usize,
    /// Every operator that the model may reach. Only `lowtide_inspect` lists them.
    pub operators: *const *const lowtide_operator_use,
    pub operator_count: usize,
}

/// Describes a loaded model.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_description(
    model: Lent<lowtide_model>,
    description: Out<Record<lowtide_description>>,
) -> Status {
    with_result(description, || Ok(record(model.get("the model")?.model.description(), &[])))
}

/// Reads a model file's description, without its weights.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_inspect(
    path: Text,
    options: Versioned<lowtide_model_options>,
    description: Out<Record<lowtide_description>>,
) -> Status {
    with_result(description, || {
        let inspection = lowtide::inspect(path.path("the path")?, &read_model_options(&options)?)?;
        Ok(record(&inspection.description, &inspection.operators))
    })
}

/// Frees a description and all that it points to.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_description_free(description: Record<lowtide_description>) {
    description.free();
}

fn record(description: &Description, operators: &[OperatorUse]) -> Record<lowtide_description> {
    Record::new(|parts| lowtide_description {
        struct_size: size_of::<lowtide_description>(),
        format: parts.text(&description.format),
        inputs: parts.list(&description.inputs, parameter),
        input_count: description.inputs.len(),
        outputs: parts.list(&description.outputs, parameter),
        output_count: description.outputs.len(),
        stored_bytes: description.stored_bytes as i64,
        notes: parts.texts(&description.notes),
        note_count: description.notes.len(),
        operators: parts.list(operators, |operator, parts| lowtide_operator_use {
            struct_size: size_of::<lowtide_operator_use>(),
            name: parts.text(&operator.name),
            location: parts.text(&operator.location),
            supported: operator.supported.into(),
            reserved: 0,
        }),
        operator_count: operators.len(),
    })
}

fn parameter(parameter: &Parameter, parts: &mut Parts) -> lowtide_parameter {
    let axes = parameter.shape.iter().flatten().map(|dimension| match dimension {
        Dimension::Fixed(size) => (*size as i64, ""),
        Dimension::Free(name) => (-1, name.as_str()),
    });
    let (sizes, names): (Vec<_>, Vec<_>) = axes.unzip();
    lowtide_parameter {
        struct_size: size_of::<lowtide_parameter>(),
        name: parts.text(&parameter.name),
        annotation: parameter.annotation.as_ref().map_or(ptr::null(), |annotation| parts.text(annotation)),
        rank: parameter.shape.as_ref().map_or(-1, |shape| shape.len() as i64),
        shape: parts.array(sizes),
        axis_names: parts.texts(names),
        dtype: parameter.dtype.map_or(LOWTIDE_DTYPE_UNKNOWN, dtype_code),
        optional: parameter.optional.into(),
    }
}
