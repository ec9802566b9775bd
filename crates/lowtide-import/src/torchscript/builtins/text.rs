//! TorchScript's built-in operators on strings, which models use for modes and error messages.

use lowtide_error::{Result, error};
use lowtide_ir::Tree;

use super::{Function, cases, position, slice};
use crate::aten::Tensor;
use crate::torchscript::heap::Value::{Bool, Float, Int, List, Str};
use crate::torchscript::heap::{Heap, Value};

pub(super) fn find(name: &str) -> Option<Function> {
    Some(match name {
        "str" => cases!(heap, [value] => to_str(heap, value).and_then(|text| heap.text(&text))?),
        "format" => cases!(heap, [Str(template), values @ ..] => fill(heap, template, &["{}"], values)?),
        "percentFormat" => cases!(heap, [Str(template), values @ ..] => {
            fill(heap, template, &["%s", "%d", "%i"], values)?
        }),
        "add" => cases!(heap, [Str(a), Str(b)] => {
            heap.spend((a.len() + b.len()) / 16).and_then(|()| heap.text(&format!("{a}{b}")))?
        }),
        "len" => cases!(_, [Str(text)] => Int(text.len() as i64)),
        "__getitem__" => cases!(heap, [Str(text), Int(index)] => {
            heap.text(&String::from_utf8_lossy(&[text.as_bytes()[position(text.len(), *index)?]]))?
        }),
        "slice" => cases!(heap, [Str(text), bounds @ ..] => {
            heap.text(&String::from_utf8_lossy(&slice(text.as_bytes(), bounds)?))?
        }),
        "lower" => cases!(heap, [Str(text)] => heap.text(&text.to_ascii_lowercase())?),
        "upper" => cases!(heap, [Str(text)] => heap.text(&text.to_ascii_uppercase())?),
        "startswith" => cases!(_, [Str(text), Str(part)] => Bool(text.starts_with(&**part))),
        "endswith" => cases!(_, [Str(text), Str(part)] => Bool(text.ends_with(&**part))),
        "find" => cases!(heap, [Str(text), Str(part)] => {
            heap.spend(text.len() / 16)?;
            Int(text.find(&**part).map_or(-1, |at| at as i64))
        }),
        "join" => cases!(heap, [Str(separator), List(items)] => {
            let parts = heap.copy_items(*items)?.iter().map(|item| to_str(heap, item)).collect::<Result<Vec<_>>>()?;
            heap.spend(parts.len().saturating_mul(separator.len()) / 16)?;
            heap.text(&parts.join(separator))?
        }),
        "Int" => cases!(_, [Str(text)] => Int(parse(text)?)),
        "Float" => cases!(_, [Str(text)] => Float(parse(text)?)),
        _ => return None,
    })
}

fn parse<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.trim().parse().map_err(|_| error!(Input, "`{text}` is not a number"))
}

/// Replaces each of `holes` in turn by the next value.
fn fill(heap: &mut Heap, mut template: &str, holes: &[&str], values: &[Value]) -> Result<Value> {
    let mut text = String::new();
    for value in values {
        heap.spend(template.len() / 16)?;
        let Some(at) = holes.iter().filter_map(|hole| template.find(hole)).min() else { break };
        text = text + &template[..at] + &to_str(heap, value)?;
        template = &template[at + 2..];
    }
    heap.text(&(text + template))
}

/// Formats a value as Python's `str` does.
pub(in crate::torchscript) fn to_str(heap: &mut Heap, value: &Value) -> Result<String> {
    let tree = heap.export(value)?;
    heap.spend(max_str_len(&tree) / 8)?;
    Ok(tree_to_str(&tree))
}

/// An upper bound on the formatted length of `tree`. A float can be long, because it is written without an exponent.
fn max_str_len(tree: &Tree<Tensor>) -> usize {
    match tree {
        Tree::Str(text) => 32 + text.len(),
        Tree::Float(_) => 384,
        Tree::Tuple(items) | Tree::List(items) => items.iter().map(max_str_len).sum::<usize>() + 64,
        _ => 64,
    }
}

fn tree_to_str(tree: &Tree<Tensor>) -> String {
    let join = |items: &[Tree<Tensor>]| items.iter().map(tree_to_str).collect::<Vec<_>>().join(", ");
    match tree {
        Tree::Tensor(_) => "tensor".into(),
        Tree::None => "None".into(),
        Tree::Bool(value) => if *value { "True" } else { "False" }.into(),
        Tree::Int(value) => value.to_string(),
        Tree::Float(value) if value.fract() == 0.0 => format!("{value}."),
        Tree::Float(value) => value.to_string(),
        Tree::Str(text) => text.clone(),
        Tree::Tuple(items) => format!("({})", join(items)),
        Tree::List(items) => format!("[{}]", join(items)),
        Tree::Dict(_) => "dict".into(),
    }
}
