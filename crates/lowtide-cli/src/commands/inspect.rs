//! `lowtide inspect`, which prints a model's format, inputs and outputs, and the operators that lowtide lacks.

use clap::Args;
use lowtide::{Bytes, DType, Dimension, OperatorUse, Parameter, Result};
use serde_json::{Value, json};

use crate::flags::ModelFlags;
use crate::terminal::{Terminal, escape};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelFlags,
}

pub fn run(Arguments { model }: &Arguments, terminal: Terminal) -> Result<()> {
    let inspection = model.inspect()?;
    let (description, operators) = (&inspection.description, &inspection.operators);
    let missing: Vec<&OperatorUse> = operators.iter().filter(|operator| !operator.supported).collect();

    let (path, weights) = (escape(model.path.display()), Bytes(description.stored_bytes as usize));
    terminal.text(format_args!("{path}: {}, {weights} of weights", escape(&description.format)))?;
    description.notes.iter().try_for_each(|note| terminal.text(format_args!("note: {}", escape(note))))?;
    for (title, parameters) in [("inputs", &description.inputs), ("outputs", &description.outputs)] {
        terminal.text(title)?;
        terminal.table(&parameters.iter().map(parameter_row).collect::<Vec<_>>(), &[])?;
    }
    if missing.is_empty() {
        terminal.text(format_args!("lowtide has all {} of its operators", operators.len()))?;
    } else {
        terminal.text(format_args!("lowtide lacks {} of its {} operators", missing.len(), operators.len()))?;
        let rows = missing.iter().map(|operator| vec![operator.name.clone(), operator.location.clone()]);
        terminal.table(&rows.collect::<Vec<_>>(), &[])?;
        terminal.text("A call fails only if it reaches one of these: `lowtide plan` tells, without running it.")?;
    }

    let operator = |operator: &OperatorUse| json!({"name": operator.name, "location": operator.location});
    terminal.object(&json!({
        "format": description.format,
        "stored_bytes": description.stored_bytes,
        "inputs": description.inputs.iter().map(parameter_json).collect::<Value>(),
        "outputs": description.outputs.iter().map(parameter_json).collect::<Value>(),
        "operators": operators.iter().map(|operator| operator.name.as_str()).collect::<Value>(),
        "missing_operators": missing.into_iter().map(operator).collect::<Value>(),
        "notes": description.notes,
    }))
}

fn parameter_row(parameter: &Parameter) -> Vec<String> {
    let size = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => size.to_string(),
        Dimension::Free(name) if name.is_empty() => "?".to_owned(),
        Dimension::Free(name) => format!("<{name}>"),
    };
    let shape = match (&parameter.annotation, parameter.shape.as_deref()) {
        (Some(annotation), _) => annotation.clone(),
        (None, Some([])) => "scalar".to_owned(),
        (None, Some(shape)) => shape.iter().map(size).collect::<Vec<_>>().join("x"),
        (None, None) => "tensor".to_owned(),
    };
    let dtype = parameter.dtype.map_or(String::new(), |dtype| format!(":{dtype}"));
    let decides_shape = parameter.decides_shape && parameter.annotation.is_none();
    let remarks = [(parameter.optional, "optional"), (decides_shape, "its values decide a shape")];
    let remarks: Vec<&str> = remarks.into_iter().filter_map(|(applies, remark)| applies.then_some(remark)).collect();
    vec![parameter.name.clone(), shape + &dtype, remarks.join(", ")]
}

fn parameter_json(parameter: &Parameter) -> Value {
    let size = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => json!(size),
        Dimension::Free(name) => json!(name),
    };
    json!({
        "name": parameter.name,
        "type": parameter.annotation.as_deref().unwrap_or("Tensor"),
        "dtype": parameter.dtype.map(DType::name),
        "shape": parameter.shape.as_ref().map(|shape| shape.iter().map(size).collect::<Value>()),
        "optional": parameter.optional,
    })
}
