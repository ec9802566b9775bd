//! TorchScript's built-in operators on numbers, lists, tuples and dicts. Those on strings are in [`text`].
//!
//! They run while tracing, and add nothing to the graph. Many share a name with a tensor operator, as `add` does, so
//! each may decline its arguments.

pub(super) mod text;

use lowtide_error::{Result, bail, error};
use lowtide_ir::{Scalar, Span, resolve_axis};

use super::heap::Value::{Bool, Dict, Int, List, Str, Tuple};
use super::heap::{Heap, Value};
use crate::aten::number::{self, Arithmetic};

/// One overload of a built-in. It returns `None` if it is not defined for these arguments, and the next one is tried.
pub(super) type Function = fn(&mut Heap, &[Value]) -> Result<Option<Value>>;

/// All built-in overloads of one operator name.
pub(super) struct Builtin {
    arithmetic: Option<Arithmetic>,
    functions: [Option<Function>; 2],
}

impl Builtin {
    pub fn find(name: &str) -> Option<Self> {
        let name = name.strip_prefix("aten::").or_else(|| name.strip_prefix("prim::"))?;
        let builtin = Self { arithmetic: number::find(name), functions: [text::find(name), find(name)] };
        (builtin.arithmetic.is_some() || builtin.functions.iter().any(Option::is_some)).then_some(builtin)
    }

    pub fn call(&self, heap: &mut Heap, arguments: &[Value]) -> Result<Option<Value>> {
        let by_arithmetic =
            |arithmetic: Arithmetic| arithmetic(&arguments.iter().map(Value::number).collect::<Option<Vec<_>>>()?);
        if let Some(result) = self.arithmetic.and_then(by_arithmetic) {
            return result.map(|number| Some(number.into()));
        }
        self.functions.iter().flatten().find_map(|function| function(heap, arguments).transpose()).transpose()
    }
}

/// A [`Function`] that is defined on the arguments that match one of its patterns.
macro_rules! cases {
    ($heap:pat, $($pattern:pat => $result:expr),+ $(,)?) => {
        |$heap, arguments| {
            #[allow(unreachable_patterns)]
            Ok(Some(match arguments {
                $($pattern => $result,)+
                _ => return Ok(None),
            }))
        }
    };
}
pub(super) use cases;

fn find(name: &str) -> Option<Function> {
    Some(match name {
        "__is__" => cases!(_, [a, b] => Bool(a == b)),
        "__isnot__" => cases!(_, [a, b] => Bool(a != b)),
        "eq" => |heap, arguments| compare(heap, arguments, true),
        "ne" => |heap, arguments| compare(heap, arguments, false),
        "unchecked_unwrap_optional" | "_unwrap_optional" | "wait" => cases!(_, [value] => value.clone()),
        "RaiseException" => |_, arguments| {
            let message = if let Some(Str(message)) = arguments.first() { message } else { "" };
            bail!(Input, "the model raised an error: {message}")
        },
        "Print" | "warn" | "set_grad_enabled" => cases!(_, _ => Value::None),
        "is_grad_enabled" | "is_autocast_enabled" | "is_autocast_cpu_enabled" | "has_torch_function" | "is_tracing" => {
            cases!(_, _ => Bool(false))
        }
        "list_with_default" => cases!(_, [sizes @ List(_), _] => sizes.clone()),
        "is_scripting" => cases!(_, [] => Bool(true)),
        "get_autocast_dtype" => cases!(_, _ => Int(15)),
        "device" => cases!(heap, [Str(_), ..] => heap.text("cpu")?),
        "type" => cases!(_, [device @ Str(_)] => device.clone()),
        "len" => cases!(heap,
            [List(items) | Tuple(items)] => Int(heap.items(*items).len() as i64),
            [Dict(entries)] => Int(heap.items(*entries).len() as i64 / 2),
        ),
        "__getitem__" => cases!(heap,
            [List(items) | Tuple(items), Int(index)] => {
                heap.items(*items)[position(heap.items(*items).len(), *index)?].clone()
            },
            [Dict(entries), key] => match lookup(heap, *entries, key)? {
                Some(value) => value,
                None => {
                    bail!(Input, "the model looks for the key {} in a dict that lacks it", text::to_str(heap, key)?)
                }
            },
        ),
        "get" => cases!(heap, [Dict(entries), key, default @ ..] => {
            lookup(heap, *entries, key)?.or(default.first().cloned()).unwrap_or(Value::None)
        }),
        "__contains__" => cases!(heap,
            [List(items), item] => Bool(heap.position(*items, 1, item)?.is_some()),
            [Dict(entries), key] => Bool(heap.position(*entries, 2, key)?.is_some()),
        ),
        "index" => cases!(heap, [List(items), item] => {
            let position = heap.position(*items, 1, item)?;
            Int(position.ok_or_else(|| error!(Input, "the model looks for an item that a list lacks"))? as i64)
        }),
        "list" | "Size" | "copy" => cases!(heap,
            [List(items) | Tuple(items)] => heap.copy_items(*items).and_then(|items| heap.list(items))?,
            [Dict(entries)] => Dict(heap.copy_items(*entries).and_then(|entries| heap.container(entries, false))?),
        ),
        "dict" => cases!(heap,
            [] => Dict(heap.container(Vec::new(), false)?),
            [source @ (Dict(_) | List(_))] => {
                heap.container(Vec::new(), false).and_then(|dict| update(heap, dict, source))?
            },
        ),
        "keys" => cases!(heap, [Dict(entries)] => every_other(heap, *entries, 0)?),
        "values" => cases!(heap, [Dict(entries)] => every_other(heap, *entries, 1)?),
        "items" => cases!(heap, [Dict(entries)] => {
            let entries = heap.copy_items(*entries)?;
            let pairs = entries.chunks(2).map(|pair| heap.tuple(pair.to_vec())).collect::<Result<_>>()?;
            heap.list(pairs)?
        }),
        "add" => cases!(heap, [List(a), List(b)] => {
            let joined = [heap.copy_items(*a)?, heap.copy_items(*b)?].concat();
            heap.list(joined)?
        }),
        "mul" => cases!(heap, [List(items), Int(count)] | [Int(count), List(items)] => {
            let items = heap.copy_items(*items)?;
            let total = items.len().saturating_mul((*count).max(0) as usize);
            heap.spend(total)?;
            heap.list(items.into_iter().cycle().take(total).collect())?
        }),
        "slice" => cases!(heap, [List(items), bounds @ ..] => {
            heap.copy_items(*items).and_then(|items| heap.list(slice(&items, bounds)?))?
        }),
        "sum" => |heap, arguments| fold(heap, arguments, "add", Some(Scalar::Int(0))),
        "min" => |heap, arguments| fold(heap, arguments, "min", None),
        "max" => |heap, arguments| fold(heap, arguments, "max", None),
        "any" => cases!(heap, [List(items)] => Bool(numbers(heap, *items)?.into_iter().any(Scalar::to_bool))),
        "all" => cases!(heap, [List(items)] => Bool(numbers(heap, *items)?.into_iter().all(Scalar::to_bool))),
        "sorted" => cases!(heap, [List(items)] => {
            let mut numbers = numbers(heap, *items)?;
            heap.budget.spend(32 * numbers.len())?;
            numbers.sort_by(|a, b| a.to_f64().total_cmp(&b.to_f64()));
            heap.list(numbers.into_iter().map(Value::from).collect())?
        }),
        "divmod" => cases!(heap, [a, b] => {
            let part = |name| a.number().zip(b.number()).and_then(|(a, b)| number::find(name)?(&[a, b]));
            let (Some(quotient), Some(remainder)) = (part("floordiv"), part("remainder")) else { return Ok(None) };
            heap.tuple(vec![quotient?.into(), remainder?.into()])?
        }),
        _ => return find_mutation(name),
    })
}

fn find_mutation(name: &str) -> Option<Function> {
    Some(match name {
        "append" => cases!(heap, [list @ List(items), item] => {
            change(heap, *items, 1, |items| items.push(item.clone())).map(|()| list.clone())?
        }),
        "extend" | "add_" => cases!(heap, [list @ List(items), List(more)] => {
            let more = heap.copy_items(*more)?;
            heap.spend(more.len())?;
            heap.items_mut(*items)?.extend(more);
            list.clone()
        }),
        "insert" => cases!(heap, [List(items), Int(index), item] => {
            let size = heap.items(*items).len();
            let at = Span::python(size, None, Some(*index), 1)?.len;
            change(heap, *items, size, |items| items.insert(at, item.clone())).map(|()| Value::None)?
        }),
        "reverse" => cases!(heap, [List(items)] => {
            change(heap, *items, heap.items(*items).len(), |items| items.reverse()).map(|()| Value::None)?
        }),
        "clear" => cases!(heap, [List(items) | Dict(items)] => {
            change(heap, *items, 1, Vec::clear).map(|()| Value::None)?
        }),
        "pop" | "Delete" => cases!(heap,
            [List(items), index @ ..] => {
                let size = heap.items(*items).len();
                let at = position(size, if let [Int(index)] = index { *index } else { -1 })?;
                change(heap, *items, size - at, |items| items.remove(at))?
            },
            [Dict(entries), key, default @ ..] => match (heap.position(*entries, 2, key)?, default) {
                (Some(at), _) => {
                    let size = heap.items(*entries).len();
                    change(heap, *entries, size, |entries| (entries.remove(at), entries.remove(at)).1)?
                }
                (None, [default]) => default.clone(),
                _ => bail!(Input, "the model removes the key {} from a dict that lacks it", text::to_str(heap, key)?),
            },
        ),
        "_set_item" => cases!(heap,
            [list @ List(items), Int(index), item] => {
                let at = position(heap.items(*items).len(), *index)?;
                heap.items_mut(*items)?[at] = item.clone();
                list.clone()
            },
            [Dict(entries), key, value] => heap.set_entry(*entries, key.clone(), value.clone()).map(|()| Value::None)?,
        ),
        "update" => cases!(heap, [Dict(entries), source] => update(heap, *entries, source).map(|_| Value::None)?),
        _ => return None,
    })
}

/// Changes a container with `apply`, which adds at most one item and moves at most `cost` items.
fn change<T>(heap: &mut Heap, container: usize, cost: usize, apply: impl FnOnce(&mut Vec<Value>) -> T) -> Result<T> {
    heap.budget.charge(1 + cost / 4, size_of::<Value>())?;
    heap.items_mut(container).map(apply)
}

fn compare(heap: &mut Heap, arguments: &[Value], wanted: bool) -> Result<Option<Value>> {
    match arguments {
        [Value::Tensor(_), _] | [_, Value::Tensor(_)] => Ok(None),
        [a, b] => Ok(Some(Bool(heap.equal(a, b)? == wanted))),
        _ => Ok(None),
    }
}

pub(super) fn position(size: usize, index: i64) -> Result<usize> {
    resolve_axis(index, size).map_err(|_| error!(Input, "the model takes item {index} of {size}"))
}

/// `bounds` are the start, end and step, as far as they are given.
pub(super) fn slice<T: Clone>(items: &[T], bounds: &[Value]) -> Result<Vec<T>> {
    let bound = |index: usize| bounds.get(index).and_then(Value::number).map(Scalar::to_i64);
    let step = bound(2).unwrap_or(1);
    // Old files write a missing bound as the largest integer, even when stepping backwards.
    let given = |index| bound(index).filter(|&bound| bound != i64::MAX);
    let span = Span::python(items.len(), given(0), given(1), step)?;
    Ok((0..span.len).map(|n| items[span.start.wrapping_add_signed(n as isize * span.step)].clone()).collect())
}

fn lookup(heap: &mut Heap, dict: usize, key: &Value) -> Result<Option<Value>> {
    Ok(heap.position(dict, 2, key)?.map(|at| heap.items(dict)[at + 1].clone()))
}

fn every_other(heap: &mut Heap, dict: usize, first: usize) -> Result<Value> {
    let items = heap.items(dict).iter().skip(first).step_by(2).cloned().collect();
    heap.list(items)
}

/// Adds the entries of a dict, or of a list of pairs.
fn update(heap: &mut Heap, dict: usize, source: &Value) -> Result<Value> {
    let (Dict(items) | List(items)) = source else {
        bail!(Model, "a dict is updated from something that has no entries")
    };
    let mut flat = Vec::new();
    for item in heap.copy_items(*items)? {
        match (source, item) {
            (List(_), Tuple(pair)) => flat.extend(heap.copy_items(pair)?),
            (_, item) => flat.push(item),
        }
    }
    flat.chunks_exact(2).try_for_each(|pair| heap.set_entry(dict, pair[0].clone(), pair[1].clone()))?;
    Ok(Dict(dict))
}

fn numbers(heap: &mut Heap, list: usize) -> Result<Vec<Scalar>> {
    let numbers: Option<_> = heap.copy_items(list)?.iter().map(Value::number).collect();
    numbers.ok_or_else(|| error!(Unsupported, "lowtide has this operator for lists of numbers only"))
}

fn fold(heap: &mut Heap, arguments: &[Value], operator: &str, start: Option<Scalar>) -> Result<Option<Value>> {
    let ([List(items)], Some(combine)) = (arguments, number::find(operator)) else { return Ok(None) };
    let mut numbers = start.into_iter().chain(numbers(heap, *items)?);
    let first = numbers.next().ok_or_else(|| error!(Input, "the list is empty"))?;
    numbers.try_fold(first, |total, next| combine(&[total, next]).unwrap_or(Ok(total))).map(|total| Some(total.into()))
}
