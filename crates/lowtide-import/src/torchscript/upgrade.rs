//! Adapts operator calls from old TorchScript versions.
//!
//! A few operators have changed their meaning, as when `div` stopped truncating integers. The arguments of such a call
//! are rewritten so that today's operator gives the old result, as PyTorch's own upgraders do.

use crate::aten::{Tensors, Value};

/// The newest version whose operators lowtide knows.
pub(super) const NEWEST_VERSION: u32 = 10;

pub(super) fn upgrade(
    version: u32,
    operator: &str,
    tensors: &Tensors,
    positional: &mut Vec<Value>,
    keywords: &mut Vec<(&str, Value)>,
) {
    let is_given = |name: &str| keywords.iter().any(|(given, value)| *given == name && *value != Value::None);
    match (operator, version) {
        ("aten::div" | "aten::div_", ..=3)
            if positional.len() == 2 && keywords.iter().all(|(name, _)| *name == "out") =>
        {
            let is_float = |value: &Value| match value {
                Value::Tensor(tensor) => tensors.dtype(*tensor).is_float(),
                other => matches!(other, Value::Float(_)),
            };
            if !positional.iter().chain(keywords.iter().map(|(_, out)| out)).any(is_float) {
                keywords.push(("rounding_mode", Value::Str("trunc".into())));
            }
        }
        ("aten::full", ..=4) if !is_given("dtype") && !is_given("out") => match positional.get(1) {
            Some(&Value::Int(number)) => positional[1] = Value::Float(number as f64),
            Some(&Value::Bool(flag)) => positional[1] = Value::Float(flag.into()),
            _ => {}
        },
        ("aten::linspace", ..=7) | ("aten::logspace", ..=8) if !is_given("steps") => {
            positional.resize(positional.len().max(3), Value::None);
            if positional[2] == Value::None {
                positional[2] = Value::Int(100);
            }
        }
        _ => {}
    }
}
