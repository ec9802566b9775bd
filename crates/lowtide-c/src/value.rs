//! Values
//!
//! C may hold a reference to a container and to each of its items, and free them in any order. So each item is counted
//! on its own. A value also stores a ready-made `Value` that borrows from its items, so that passing it to a model
//! allocates nothing.

use std::ffi::c_char;
use std::mem::transmute;
use std::sync::Arc;

use lowtide::{Tensor, Tree, Value};
use lowtide_error::{Error, Result, bail, ensure, error};

use crate::error::{Status, ignoring_panics, or_default, with_result};
use crate::handle::{Handle, Lent, terminated};
use crate::pointer::{Items, Out, Text};

/// Values are walked by recursion, so their depth is limited.
const MAX_DEPTH: usize = 32;
/// A container may hold the same value twice, so that the size doubles at each level. So the size is limited too.
const MAX_PARTS: usize = 1 << 16;

/// What a model takes or returns: a tensor, a plain value, or a tuple, list or dict of values. It does not change once
/// made, apart from a tensor's elements. An item that is taken from it keeps none of the other items' memory alive.
pub struct lowtide_value {
    /// The value as a model takes it. Its tensors borrow from `content`, so despite `'static` they must not outlive
    /// `self`.
    pub(crate) view: Value<'static>,
    content: Content,
}

enum Content {
    Plain,
    Tensor { owner: Box<Tensor<'static>> },
    Text(Vec<u8>),
    Nested { keys: Vec<Arc<lowtide_value>>, items: Vec<Arc<lowtide_value>> },
}

/// What a value holds.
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

/// Makes Python's `None`.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_none(value: Out<Handle<lowtide_value>>) -> Status {
    return_value(value, || Ok(Tree::None))
}

/// Makes a bool.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_bool(content: bool, value: Out<Handle<lowtide_value>>) -> Status {
    return_value(value, || Ok(Tree::Bool(content)))
}

/// Makes an int.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_int(content: i64, value: Out<Handle<lowtide_value>>) -> Status {
    return_value(value, || Ok(Tree::Int(content)))
}

/// Makes a float.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_float(content: f64, value: Out<Handle<lowtide_value>>) -> Status {
    return_value(value, || Ok(Tree::Float(content)))
}

/// Makes a string, from a copy of the text.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_string(content: Text, value: Out<Handle<lowtide_value>>) -> Status {
    return_value(value, || Ok(Tree::Str(content.get("the string")?.to_owned())))
}

/// Makes a tuple. Tuples, lists and dicts take their own references to what they hold.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_tuple(
    items: Items<Handle<lowtide_value>>,
    count: usize,
    value: Out<Handle<lowtide_value>>,
) -> Status {
    with_result(value, || Ok(Handle::new(lowtide_value::sequence(Tree::Tuple, share_all(&items, count, "items")?))))
}

/// Makes a list.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_list(
    items: Items<Handle<lowtide_value>>,
    count: usize,
    value: Out<Handle<lowtide_value>>,
) -> Status {
    with_result(value, || Ok(Handle::new(lowtide_value::sequence(Tree::List, share_all(&items, count, "items")?))))
}

/// Makes a dict. The keys must be distinct strings, numbers or bools.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_new_dict(
    keys: Items<Handle<lowtide_value>>,
    items: Items<Handle<lowtide_value>>,
    count: usize,
    value: Out<Handle<lowtide_value>>,
) -> Status {
    with_result(value, || {
        let (keys, mut seen) = (share_all(&keys, count, "keys")?, std::collections::BTreeSet::new());
        for key in &keys {
            let is_plain = matches!(key.view, Tree::Str(_) | Tree::Int(_) | Tree::Float(_) | Tree::Bool(_));
            ensure!(is_plain, Input, "{}", key.is_not("a dict's key").message());
            ensure!(seen.insert(format!("{:?}", key.view)), Input, "a dict has the key {:?} twice", key.view);
        }
        Ok(Handle::new(lowtide_value::dict(keys, share_all(&items, count, "items")?)))
    })
}

/// Returns another reference to the same value, which must be freed on its own.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_retain(value: Lent<lowtide_value>) -> Handle<lowtide_value> {
    or_default(|| value.share("the value").map(Handle::new))
}

/// Frees one reference to a value or a tensor.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_free(value: Handle<lowtide_value>) {
    ignoring_panics(|| value.free());
}

/// Returns what kind of value this is.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_kind(value: Lent<lowtide_value>) -> lowtide_kind {
    or_default(|| Ok(value.get("the value")?.kind().0))
}

/// Returns the number of items in a tuple, list or dict, or of bytes in a string.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_size(value: Lent<lowtide_value>) -> usize {
    or_default(|| match &value.get("the value")?.content {
        Content::Text(bytes) => Ok(bytes.len() - 1),
        Content::Nested { items, .. } => Ok(items.len()),
        _ => Ok(0),
    })
}

/// Gives a new reference to an item of a tuple, list or dict, by position.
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

/// Gives a new reference to a key of a dict, by position.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_key(
    dict: Lent<lowtide_value>,
    index: usize,
    key: Out<Handle<lowtide_value>>,
) -> Status {
    read(&dict, key, |dict| pick(dict.entries()?[0], index))
}

/// Gives a new reference to an item of a dict, by its key.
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

/// Reads a bool. Like the next three, it fails for a value of any other kind.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_as_bool(value: Lent<lowtide_value>, content: Out<bool>) -> Status {
    read(&value, content, |value| if let Tree::Bool(it) = value.view { Ok(it) } else { Err(value.is_not("a bool")) })
}

/// Reads an int.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_as_int(value: Lent<lowtide_value>, content: Out<i64>) -> Status {
    read(&value, content, |value| if let Tree::Int(it) = value.view { Ok(it) } else { Err(value.is_not("an int")) })
}

/// Reads a float.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_value_as_float(value: Lent<lowtide_value>, content: Out<f64>) -> Status {
    read(&value, content, |value| if let Tree::Float(it) = value.view { Ok(it) } else { Err(value.is_not("a float")) })
}

/// Reads a string. The text lasts as long as the value.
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
                // SAFETY: the tensor moves into `content`, where it lives as long as the view. Its elements do not move
                // with it, and are reached only through the view.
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
        // SAFETY: `content` holds a reference to each item, so their tensors live as long as the view.
        let view = wrap(items.iter().map(|item| unsafe { view_of_value(&item.view) }).collect());
        Self { view, content: Content::Nested { keys: Vec::new(), items } }
    }

    fn dict(keys: Vec<Arc<Self>>, items: Vec<Arc<Self>>) -> Self {
        // SAFETY: `content` holds a reference to each key and item, so their tensors live as long as the view.
        let view = |value: &Arc<Self>| unsafe { view_of_value(&value.view) };
        let view = Tree::Dict(keys.iter().map(view).zip(items.iter().map(view)).collect());
        Self { view, content: Content::Nested { keys, items } }
    }

    pub(crate) fn tensor(&self) -> Result<&Tensor<'_>> {
        self.view.tensor().ok_or_else(|| self.is_not("a tensor"))
    }

    /// Records that C has the tensor's address, and so may have queued GPU work that must end before the memory is
    /// reused.
    pub(crate) fn mark_shared(&self) {
        if let Content::Tensor { owner } = &self.content {
            owner.mark_shared();
        }
    }

    /// Returns a dict's keys and its items.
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

    /// Checks the limits on depth and size. It adds this value and all that it holds to the count in `parts`.
    fn check_size(&self, depth: usize, parts: &mut usize) -> Result<()> {
        *parts += 1;
        ensure!(depth < MAX_DEPTH, Input, "a value is nested more than {MAX_DEPTH} deep");
        ensure!(*parts <= MAX_PARTS, Input, "a value has more than {MAX_PARTS} parts");
        let Content::Nested { items, .. } = &self.content else { return Ok(()) };
        items.iter().try_for_each(|item| item.check_size(depth + 1, parts))
    }
}

/// Makes a writable view whose lifetime the compiler does not check.
///
/// # Safety
/// The view must not be used once `tensor` has been dropped, and the elements must not be accessed through `tensor`.
unsafe fn view_of_tensor(tensor: &mut Tensor) -> Tensor<'static> {
    // SAFETY: only the lifetime changes, and the caller keeps `tensor` alive for as long as the view is used.
    unsafe { transmute::<Tensor<'_>, Tensor<'static>>(tensor.view_mut()) }
}

/// Makes a read-only view whose lifetime the compiler does not check.
///
/// # Safety
/// The view must not be used once the owners of `value`'s tensors have been dropped.
unsafe fn view_of_value(value: &Value) -> Value<'static> {
    // SAFETY: only the lifetime changes, and the caller keeps the owners alive for as long as the view is used.
    unsafe { transmute::<Value<'_>, Value<'static>>(value.map(Tensor::view)) }
}

/// Works like [`with_result`], for a function whose result is a new value.
pub(crate) fn return_value(out: Out<Handle<lowtide_value>>, make: impl FnOnce() -> Result<Value<'static>>) -> Status {
    with_result(out, || make().map(lowtide_value::new).map(Handle::new))
}

fn read<T: Default>(value: &Lent<lowtide_value>, out: Out<T>, body: impl Fn(&lowtide_value) -> Result<T>) -> Status {
    with_result(out, || body(value.get("the value")?))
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
