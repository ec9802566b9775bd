//! Values

use std::ffi::c_char;
use std::sync::Arc;

use lowtide::{Tensor, Tree, Value};
use lowtide_error::{Error, Result, bail, ensure, error};

use crate::arguments::{view_of_tensor, view_of_value};
use crate::error::{Status, freeing, give, quietly};
use crate::handle::{Handle, Lent, terminated};
use crate::pointer::{Items, Out, Text};

/// Values are walked by recursion, and one may hold another twice, so that its size doubles at each level.
const MAX_DEPTH: usize = 32;
const MAX_PARTS: usize = 1 << 16;

/// What a model takes or gives: a tensor, a plain value, or a tuple, list or dict of values. It does not change once
/// made, apart from a tensor's elements. An item taken from it holds none of the other items' memory.
pub struct lowtide_value {
    /// Its tensors borrow from `content`, and must not be lent for longer than `self` is.
    pub(crate) view: Value<'static>,
    content: Content,
}

enum Content {
    Plain,
    Tensor { owner: Box<Tensor<'static>> },
    Text(Vec<u8>),
    Nested { keys: Vec<Arc<lowtide_value>>, items: Vec<Arc<lowtide_value>> },
}

pub type lowtide_kind = i32;
pub const LOWTIDE_KIND_NONE: lowtide_kind = 0;
pub const LOWTIDE_KIND_TENSOR: lowtide_kind = 1;
pub const LOWTIDE_KIND_BOOL: lowtide_kind = 2;
pub const LOWTIDE_KIND_INT: lowtide_kind = 3;
pub const LOWTIDE_KIND_FLOAT: lowtide_kind = 4;
pub const LOWTIDE_KIND_STRING: lowtide_kind = 5;
pub const LOWTIDE_KIND_TUPLE: lowtide_kind = 6;
pub const LOWTIDE_KIND_LIST: lowtide_kind = 7;
pub const LOWTIDE_KIND_DICT: lowtide_kind = 8;

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_none(value: Out<Handle<lowtide_value>>) -> Status {
    give_value(value, || Ok(Tree::None))
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_bool(content: bool, value: Out<Handle<lowtide_value>>) -> Status {
    give_value(value, || Ok(Tree::Bool(content)))
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_int(content: i64, value: Out<Handle<lowtide_value>>) -> Status {
    give_value(value, || Ok(Tree::Int(content)))
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_float(content: f64, value: Out<Handle<lowtide_value>>) -> Status {
    give_value(value, || Ok(Tree::Float(content)))
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_string(content: Text, value: Out<Handle<lowtide_value>>) -> Status {
    give_value(value, || Ok(Tree::Str(content.get("the string")?.to_owned())))
}

/// Tuples, lists and dicts take references of their own to what they hold.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_tuple(
    items: Items<Handle<lowtide_value>>,
    count: usize,
    value: Out<Handle<lowtide_value>>,
) -> Status {
    give(value, || Ok(Handle::new(lowtide_value::sequence(Tree::Tuple, share_all(&items, count, "items")?))))
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_list(
    items: Items<Handle<lowtide_value>>,
    count: usize,
    value: Out<Handle<lowtide_value>>,
) -> Status {
    give(value, || Ok(Handle::new(lowtide_value::sequence(Tree::List, share_all(&items, count, "items")?))))
}

/// The keys are distinct strings, numbers or bools.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_dict(
    keys: Items<Handle<lowtide_value>>,
    items: Items<Handle<lowtide_value>>,
    count: usize,
    value: Out<Handle<lowtide_value>>,
) -> Status {
    give(value, || {
        let (keys, mut seen) = (share_all(&keys, count, "keys")?, std::collections::BTreeSet::new());
        for key in &keys {
            let is_plain = matches!(key.view, Tree::Str(_) | Tree::Int(_) | Tree::Float(_) | Tree::Bool(_));
            ensure!(is_plain, Input, "{}", key.is_not("a dict's key").message());
            ensure!(seen.insert(format!("{:?}", key.view)), Input, "a dict has the key {:?} twice", key.view);
        }
        Ok(Handle::new(lowtide_value::dict(keys, share_all(&items, count, "items")?)))
    })
}

/// Another reference to the same value, to be freed on its own.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_retain(value: Lent<lowtide_value>) -> Handle<lowtide_value> {
    quietly(|| value.share("the value").map(Handle::new))
}

/// Frees one reference to a value or a tensor.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_free(value: Handle<lowtide_value>) {
    freeing(|| value.free());
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_kind(value: Lent<lowtide_value>) -> lowtide_kind {
    quietly(|| Ok(value.get("the value")?.kind().0))
}

/// The number of items in a tuple, list or dict, or of bytes in a string.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_size(value: Lent<lowtide_value>) -> usize {
    quietly(|| match &value.get("the value")?.content {
        Content::Text(bytes) => Ok(bytes.len() - 1),
        Content::Nested { items, .. } => Ok(items.len()),
        _ => Ok(0),
    })
}

/// An item of a tuple, list or dict, by position.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_item(
    value: Lent<lowtide_value>,
    index: usize,
    item: Out<Handle<lowtide_value>>,
) -> Status {
    read(&value, item, |value| match &value.content {
        Content::Nested { items, .. } => pick(items, index),
        _ => Err(value.is_not("a tuple, list or dict")),
    })
}

/// A key of a dict, by position.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_key(
    dict: Lent<lowtide_value>,
    index: usize,
    key: Out<Handle<lowtide_value>>,
) -> Status {
    read(&dict, key, |dict| pick(dict.entries()?[0], index))
}

/// An item of a dict, by its key.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_get(dict: Lent<lowtide_value>, key: Text, item: Out<Handle<lowtide_value>>) -> Status {
    read(&dict, item, |dict| {
        let ([keys, items], wanted) = (dict.entries()?, key.get("the key")?);
        let names = keys.iter().map(|key| if let Tree::Str(name) = &key.view { Some(name.as_str()) } else { None });
        match names.clone().position(|name| name == Some(wanted)) {
            Some(index) => pick(items, index),
            None => bail!(Input, "the dict has no key {wanted:?}: it has {:?}", names.flatten().collect::<Vec<_>>()),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_as_bool(value: Lent<lowtide_value>, content: Out<bool>) -> Status {
    read(&value, content, |value| if let Tree::Bool(it) = value.view { Ok(it) } else { Err(value.is_not("a bool")) })
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_as_int(value: Lent<lowtide_value>, content: Out<i64>) -> Status {
    read(&value, content, |value| if let Tree::Int(it) = value.view { Ok(it) } else { Err(value.is_not("an int")) })
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_as_float(value: Lent<lowtide_value>, content: Out<f64>) -> Status {
    read(&value, content, |value| if let Tree::Float(it) = value.view { Ok(it) } else { Err(value.is_not("a float")) })
}

/// The text lasts as long as the value.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_as_string(value: Lent<lowtide_value>, content: Out<*const c_char>) -> Status {
    read(&value, content, |value| match &value.content {
        Content::Text(bytes) => Ok(bytes.as_ptr().cast()),
        _ => Err(value.is_not("a string")),
    })
}

impl lowtide_value {
    pub(crate) fn new(value: Value<'static>) -> Arc<Self> {
        Arc::new(match value {
            Tree::Tensor(mut tensor) => {
                // SAFETY: the view is stored beside the tensor.
                let view = Tree::Tensor(unsafe { view_of_tensor(&mut tensor) });
                Self { view, content: Content::Tensor { owner: Box::new(tensor) } }
            }
            Tree::Str(ref text) => Self { content: Content::Text(terminated(text)), view: value },
            Tree::Tuple(items) => Self::sequence(Tree::Tuple, items.into_iter().map(Self::new).collect()),
            Tree::List(items) => Self::sequence(Tree::List, items.into_iter().map(Self::new).collect()),
            Tree::Dict(entries) => {
                let (keys, items) = entries.into_iter().map(|(key, item)| (Self::new(key), Self::new(item))).unzip();
                Self::dict(keys, items)
            }
            view => Self { view, content: Content::Plain },
        })
    }

    fn sequence(wrap: fn(Vec<Value<'static>>) -> Value<'static>, items: Vec<Arc<Self>>) -> Self {
        // SAFETY: the views are stored beside the items.
        let view = wrap(items.iter().map(|item| unsafe { view_of_value(&item.view) }).collect());
        Self { view, content: Content::Nested { keys: Vec::new(), items } }
    }

    fn dict(keys: Vec<Arc<Self>>, items: Vec<Arc<Self>>) -> Self {
        // SAFETY: the views are stored beside the keys and items.
        let view = |value: &Arc<Self>| unsafe { view_of_value(&value.view) };
        let view = Tree::Dict(keys.iter().map(view).zip(items.iter().map(view)).collect());
        Self { view, content: Content::Nested { keys, items } }
    }

    pub(crate) fn tensor(&self) -> Result<&Tensor<'_>> {
        self.view.tensor().ok_or_else(|| self.is_not("a tensor"))
    }

    /// The caller has its address, and so may queue GPU work on it.
    pub(crate) fn mark_shared(&self) {
        if let Content::Tensor { owner } = &self.content {
            owner.mark_shared();
        }
    }

    /// A dict's keys, and its items.
    fn entries(&self) -> Result<[&[Arc<Self>]; 2]> {
        match (&self.view, &self.content) {
            (Tree::Dict(_), Content::Nested { keys, items }) => Ok([keys, items]),
            _ => Err(self.is_not("a dict")),
        }
    }

    fn kind(&self) -> (lowtide_kind, &'static str) {
        match self.view {
            Tree::None => (LOWTIDE_KIND_NONE, "None"),
            Tree::Tensor(_) => (LOWTIDE_KIND_TENSOR, "a tensor"),
            Tree::Bool(_) => (LOWTIDE_KIND_BOOL, "a bool"),
            Tree::Int(_) => (LOWTIDE_KIND_INT, "an int"),
            Tree::Float(_) => (LOWTIDE_KIND_FLOAT, "a float"),
            Tree::Str(_) => (LOWTIDE_KIND_STRING, "a string"),
            Tree::Tuple(_) => (LOWTIDE_KIND_TUPLE, "a tuple"),
            Tree::List(_) => (LOWTIDE_KIND_LIST, "a list"),
            Tree::Dict(_) => (LOWTIDE_KIND_DICT, "a dict"),
        }
    }

    fn is_not(&self, wanted: &str) -> Error {
        error!(Input, "the value is {}, not {wanted}", self.kind().1)
    }

    /// Counts this value and all that it holds into `parts`.
    fn check_size(&self, depth: usize, parts: &mut usize) -> Result<()> {
        *parts += 1;
        ensure!(depth < MAX_DEPTH, Input, "a value is nested more than {MAX_DEPTH} deep");
        ensure!(*parts <= MAX_PARTS, Input, "a value has more than {MAX_PARTS} parts");
        let Content::Nested { items, .. } = &self.content else { return Ok(()) };
        items.iter().try_for_each(|item| item.check_size(depth + 1, parts))
    }
}

pub(crate) fn give_value(out: Out<Handle<lowtide_value>>, make: impl FnOnce() -> Result<Value<'static>>) -> Status {
    give(out, || make().map(lowtide_value::new).map(Handle::new))
}

fn read<T: Default>(value: &Lent<lowtide_value>, out: Out<T>, body: impl Fn(&lowtide_value) -> Result<T>) -> Status {
    give(out, || body(value.get("the value")?))
}

fn pick(items: &[Arc<lowtide_value>], index: usize) -> Result<Handle<lowtide_value>> {
    let missing = || error!(Input, "there is no item {} among {}", index as isize, items.len());
    items.get(index).cloned().map(Handle::new).ok_or_else(missing)
}

fn share_all(handles: &Items<Handle<lowtide_value>>, count: usize, what: &str) -> Result<Vec<Arc<lowtide_value>>> {
    let shared = handles.get(count, what)?.iter().map(|handle| handle.share("an item or key"));
    let (values, mut parts) = (shared.collect::<Result<Vec<_>>>()?, 0);
    values.iter().try_for_each(|value| value.check_size(1, &mut parts))?;
    Ok(values)
}
