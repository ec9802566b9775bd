//! Binds a call's arguments to a signature such as `self dim:i keepdim=False`.
//!
//! Parameters are separated by spaces, and come in the order of PyTorch's own schema. Models pass some arguments by
//! keyword, so use PyTorch's names.
//!
//! | Notation | Meaning |
//! |---|---|
//! | `name=1` | A default: a number, `True`, `False`, `None`, `[]`, or a bare word for a string |
//! | `name:T` | The argument must be a tensor. Types are needed only to tell overloads apart |
//! | `name:i`, `:n`, `:b`, `:s`, `:L` | It must be `None`, or an int, a number, a bool, a string or a list |
//! | `..` | The options of tensor factories: `dtype`, `layout`, `device` and `pin_memory` |

use super::tensors::Value;

const TENSOR_OPTIONS: &str = "dtype:i=None layout:i=None device:s=None pin_memory=None";

struct Parameter {
    name: &'static str,
    hint: &'static str,
    default: Option<&'static str>,
}

fn parameters(signature: &'static str) -> impl Iterator<Item = Parameter> {
    let words = signature.split_ascii_whitespace().map(|word| if word == ".." { TENSOR_OPTIONS } else { word });
    words.flat_map(str::split_ascii_whitespace).map(|word| {
        let (declared, default) = word.split_once('=').map_or((word, None), |(left, right)| (left, Some(right)));
        let (name, hint) = declared.split_once(':').unwrap_or((declared, ""));
        Parameter { name, hint, default }
    })
}

pub(super) fn is_factory(signature: &str) -> bool {
    signature.contains("..")
}

/// Whether every argument matches a parameter, and every parameter has a value. An unknown argument is therefore
/// refused, and never ignored.
pub(super) fn fits(signature: &'static str, positional: &[Value], keywords: &[(&str, Value)]) -> bool {
    let mut positional = positional.iter();
    let mut named = 0;
    let filled = parameters(signature).all(|parameter| {
        let by_name =
            || keywords.iter().find(|(name, _)| *name == parameter.name).inspect(|_| named += 1).map(|(_, v)| v);
        positional.next().or_else(by_name).map_or(parameter.default.is_some(), |value| suits(parameter.hint, value))
    });
    filled && positional.next().is_none() && named == keywords.len()
}

fn suits(hint: &str, value: &Value) -> bool {
    match (hint, value) {
        ("", _) | ("T", Value::Tensor(_)) => true,
        ("T", _) => false,
        (_, Value::None) | ("i", Value::Int(_)) | ("b", Value::Bool(_)) | ("s", Value::Str(_)) => true,
        ("n", Value::Int(_) | Value::Float(_)) | ("L", Value::List(_) | Value::Tuple(_)) => true,
        _ => false,
    }
}

/// Pairs every parameter with its argument or its default. The arguments must have passed [`fits`].
pub(super) fn bind(
    signature: &'static str,
    positional: Vec<Value>,
    mut keywords: Vec<(&str, Value)>,
) -> Vec<(&'static str, Value)> {
    let mut positional = positional.into_iter();
    let bound = parameters(signature).map(|Parameter { name, default, .. }| {
        let by_name = || keywords.iter().position(|(given, _)| *given == name).map(|at| keywords.swap_remove(at).1);
        (name, positional.next().or_else(by_name).unwrap_or_else(|| parse_default(default.unwrap_or("None"))))
    });
    bound.collect()
}

fn parse_default(text: &str) -> Value {
    match text {
        "None" => Value::None,
        "True" | "False" => Value::Bool(text == "True"),
        "[]" => Value::List(Vec::new()),
        _ => {
            text.parse().map(Value::Int).or(text.parse().map(Value::Float)).unwrap_or_else(|_| Value::Str(text.into()))
        }
    }
}
