//! Describes a model's inputs and outputs, from the type annotations of its entry point.

use super::module::Module;
use super::syntax::{Function, Type};
use crate::program::Parameter;

pub(super) fn inputs(function: &Function) -> Vec<Parameter> {
    let inputs = function.parameters.iter().skip(1).map(|input| Parameter {
        optional: input.default.is_some() || input.declared.name == "Optional",
        decides_shape: matches!(input.declared.name.as_str(), "int" | "float" | "bool" | "number"),
        ..parameter(&input.name, &input.declared)
    });
    inputs.collect()
}

pub(super) fn outputs(module: &Module, function: &Function) -> Vec<Parameter> {
    match (function.returns.name.as_str(), module.class(&function.returns.name)) {
        ("Tuple", _) => function
            .returns
            .arguments
            .iter()
            .enumerate()
            .map(|(n, item)| parameter(&format!("output{n}"), item))
            .collect(),
        (_, Ok(class)) if class.base == "NamedTuple" => {
            class.fields.iter().map(|(name, item)| parameter(name, item)).collect()
        }
        _ => vec![parameter("output", &function.returns)],
    }
}

fn parameter(name: &str, declared: &Type) -> Parameter {
    let annotation = (!matches!(declared.name.as_str(), "Tensor" | "")).then(|| declared.to_string());
    Parameter { name: name.to_owned(), annotation, ..Parameter::default() }
}
