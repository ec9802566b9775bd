//! Parses arguments that are written on the command line, such as `16000`, `0.5`, `true`, `None` and `[224, 224]`.
//!
//! The text is first read as JSON, and then converted to the type that the parameter declares.

use lowtide::{Array, DType, Parameter, Result, Scalar, TensorType, Tree};
use lowtide_error::{bail, ensure};
use serde_json::Value;

/// Parses a value for `parameter`. It is a tensor unless the parameter declares a plain type. The result is `None` if
/// the text is not a literal of that type.
pub fn parse(text: &str, parameter: &Parameter) -> Result<Option<Tree<Array>>> {
    let declared = parameter.annotation.as_deref();
    if declared == Some("str") || (declared == Some("Optional[str]") && text != "None") {
        return Ok(Some(Tree::Str(text.to_owned())));
    }
    let Some(value) = read(text) else { return Ok(None) };
    match declared {
        Some("int") if !value.is_i64() => Ok(None),
        Some("float") if !value.is_number() => Ok(None),
        Some("bool") if !value.is_boolean() => Ok(None),
        Some(declared) if value.is_null() || !declared.contains("Tensor") => Ok(Some(plain(&value, declared))),
        _ => tensor(&value, parameter).map(|array| Some(Tree::Tensor(array))),
    }
}

/// Parses JSON, and also Python's spellings and bare lists such as `1,2,3`.
fn read(text: &str) -> Option<Value> {
    let word = |text: &str| match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        other => serde_json::from_str(other)
            .ok()
            .or_else(|| other.parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from)),
    };
    let list = text.replace('(', "[").replace(",)", "]").replace(')', "]");
    word(text).or_else(|| word(&list)).or_else(|| text.split(',').map(word).collect())
}

fn plain(value: &Value, declared: &str) -> Tree<Array> {
    let wants_floats = declared.contains("float") && !declared.contains("int");
    let items = |items: &[Value]| items.iter().map(|item| plain(item, declared)).collect();
    match value {
        Value::Null => Tree::None,
        Value::Bool(value) => Tree::Bool(*value),
        Value::Number(number) => match number.as_i64() {
            Some(whole) if !wants_floats => Tree::Int(whole),
            _ => Tree::Float(number.as_f64().unwrap_or(f64::NAN)),
        },
        Value::String(text) => Tree::Str(text.clone()),
        Value::Array(list) if declared.contains("Tuple") => Tree::Tuple(items(list)),
        Value::Array(list) => Tree::List(items(list)),
        Value::Object(entries) => {
            Tree::Dict(entries.iter().map(|(key, value)| (Tree::Str(key.clone()), plain(value, declared))).collect())
        }
    }
}

fn tensor(value: &Value, parameter: &Parameter) -> Result<Array> {
    let lists = std::iter::successors(value.as_array(), |list| list.first()?.as_array());
    let mut shape: Vec<usize> = lists.map(Vec::len).collect();
    let mut elements = Vec::new();
    flatten(value, &shape, &mut elements)?;
    // Add leading axes, so that `3` suits an input that is declared with the shape 1 or 1x1.
    while shape.len() < parameter.shape.as_ref().map_or(0, Vec::len) {
        shape.insert(0, 1);
    }
    let dtype = parameter.dtype.unwrap_or(match elements.first() {
        _ if elements.iter().any(|element| matches!(element, Scalar::Float(_))) => DType::F32,
        Some(Scalar::Bool(_)) => DType::Bool,
        _ => DType::I64,
    });
    let fits = |element: &Scalar| dtype.is_float() || element.cast(dtype).to_f64() == element.to_f64();
    ensure!(elements.iter().all(fits), Input, "the model expects {dtype}, which cannot hold {value}");
    Ok(Array::from_fn(TensorType::new(dtype, shape)?, |at| elements[at]))
}

fn flatten(value: &Value, shape: &[usize], elements: &mut Vec<Scalar>) -> Result<()> {
    match (value, shape) {
        (Value::Bool(value), []) => elements.push(Scalar::Bool(*value)),
        (Value::Number(number), []) => {
            elements.push(number.as_i64().map_or(Scalar::Float(number.as_f64().unwrap_or(f64::NAN)), Scalar::Int));
        }
        (Value::Array(list), [len, rest @ ..]) if list.len() == *len => {
            list.iter().try_for_each(|item| flatten(item, rest, elements))?;
        }
        _ => bail!(Input, "the model expects a tensor. Give a file, a number, or lists of numbers of equal length"),
    }
    Ok(())
}
