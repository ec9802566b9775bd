//! The values of the TorchScript interpreter, and the heap that holds its containers and objects.
//!
//! There is no garbage collection: everything lives until the trace ends. Every allocation is charged to the budget, so
//! that a model's code cannot use unbounded memory.

use std::collections::HashMap;
use std::sync::Arc;

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Budget, Lease, Scalar, Tree};

use super::pickle::ItemId;
use crate::aten::{Tensor, keeps_state};

/// A dict with more entries than this gets a hash index. Smaller ones are searched linearly.
const SEARCHED_ENTRIES: usize = 32;
const MAX_VALUE_NESTING: usize = 32;

/// A Python value. Containers and objects are indices into the [`Heap`], so values are cheap to copy, and dropping one
/// never recurses.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// A string or a device.
    Str(Arc<str>),
    Tensor(Tensor),
    Tuple(usize),
    List(usize),
    /// A container in which keys and values alternate.
    Dict(usize),
    Object(usize),
    /// A function, class or enum member, by its qualified name.
    Global(Arc<str>),
}

impl Value {
    pub fn number(&self) -> Option<Scalar> {
        match *self {
            Self::Bool(value) => Some(Scalar::Bool(value)),
            Self::Int(value) => Some(Scalar::Int(value)),
            Self::Float(value) => Some(Scalar::Float(value)),
            _ => None,
        }
    }
}

impl From<Scalar> for Value {
    fn from(number: Scalar) -> Self {
        match number {
            Scalar::Bool(value) => Self::Bool(value),
            Scalar::Int(value) => Self::Int(value),
            Scalar::Float(value) => Self::Float(value),
        }
    }
}

pub(super) struct Object {
    pub class: Arc<str>,
    /// The layer's path in the model, such as `layer1.0.conv1`.
    pub path: Arc<str>,
    /// The stored item that holds its attributes, unless the code created the object.
    pub source: Option<ItemId>,
    /// Attributes that the code has set.
    pub assigned: Vec<(Box<str>, Value)>,
    /// Whether it is part of the model. If so it outlives the call, and must not change.
    pub persistent: bool,
}

struct Container {
    items: Vec<Value>,
    persistent: bool,
}

/// The keys that a dict's index holds.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Int(i64),
    Str(Arc<str>),
}

impl Key {
    fn of(value: &Value) -> Option<Self> {
        match value {
            Value::Int(number) => Some(Self::Int(*number)),
            Value::Str(text) if text.len() <= 256 => Some(Self::Str(text.clone())),
            _ => None,
        }
    }
}

pub(super) struct Heap {
    containers: Vec<Container>,
    pub objects: Vec<Object>,
    /// For each large dict that has been searched, the position of each key.
    indexes: HashMap<usize, HashMap<Key, usize>>,
    pub budget: Budget,
}

impl Heap {
    pub fn new(budget: Budget) -> Self {
        Self { containers: Vec::new(), objects: Vec::new(), indexes: HashMap::new(), budget }
    }

    /// Charges the budget for creating this many values. Text counts as one value for every 16 bytes.
    pub fn spend(&mut self, values: usize) -> Result<()> {
        self.budget.charge(values.saturating_mul(4), values.saturating_mul(size_of::<Tree<Tensor>>()))
    }

    pub fn container(&mut self, items: Vec<Value>, persistent: bool) -> Result<usize> {
        self.budget.charge(8 + items.len(), 48 + size_of::<Value>() * items.capacity())?;
        self.containers.push(Container { items, persistent });
        Ok(self.containers.len() - 1)
    }

    pub fn list(&mut self, items: Vec<Value>) -> Result<Value> {
        self.container(items, false).map(Value::List)
    }

    pub fn tuple(&mut self, items: Vec<Value>) -> Result<Value> {
        self.container(items, false).map(Value::Tuple)
    }

    pub fn text(&mut self, text: &str) -> Result<Value> {
        self.spend(1 + text.len() / 16)?;
        Ok(Value::Str(text.into()))
    }

    pub fn object(&mut self, class: Arc<str>, path: Arc<str>, source: Option<ItemId>) -> Result<usize> {
        self.spend(4 + path.len() / 16)?;
        self.objects.push(Object { class, path, source, assigned: Vec::new(), persistent: false });
        Ok(self.objects.len() - 1)
    }

    pub fn items(&self, container: usize) -> &[Value] {
        &self.containers[container].items
    }

    pub fn copy_items(&mut self, container: usize) -> Result<Vec<Value>> {
        // This only checks that a temporary copy fits. A caller that keeps it is charged then.
        let len = self.items(container).len();
        self.budget.spend(8 + 2 * len)?;
        drop(self.budget.lease(2 * size_of::<Value>() * len)?);
        Ok(self.items(container).to_vec())
    }

    pub fn items_mut(&mut self, container: usize) -> Result<&mut Vec<Value>> {
        self.indexes.remove(&container);
        let container = &mut self.containers[container];
        if container.persistent {
            return Err(keeps_state(format_args!("changes one of its own lists or dicts")));
        }
        Ok(&mut container.items)
    }

    pub fn make_persistent(&mut self, container: usize) {
        self.containers[container].persistent = true;
    }

    /// Copies a tree onto the heap, converting its leaves with `tensor`.
    pub fn import<T>(&mut self, tree: &Tree<T>, tensor: &mut impl FnMut(&T) -> Tensor) -> Result<Value> {
        Ok(match tree {
            Tree::Tensor(inner) => Value::Tensor(tensor(inner)),
            Tree::None => Value::None,
            Tree::Bool(value) => Value::Bool(*value),
            Tree::Int(value) => Value::Int(*value),
            Tree::Float(value) => Value::Float(*value),
            Tree::Str(text) => self.text(text)?,
            Tree::Tuple(items) | Tree::List(items) => {
                let items = items.iter().map(|item| self.import(item, tensor)).collect::<Result<_>>()?;
                if matches!(tree, Tree::List(_)) { self.list(items)? } else { self.tuple(items)? }
            }
            Tree::Dict(entries) => {
                let items = entries.iter().flat_map(|(key, value)| [key, value]).map(|item| self.import(item, tensor));
                let items = items.collect::<Result<_>>()?;
                Value::Dict(self.container(items, false)?)
            }
        })
    }

    /// Copies a value off the heap, as the tree that lowerings and callers take.
    pub fn export(&mut self, value: &Value) -> Result<Tree<Tensor>> {
        self.export_leased(value, &mut self.budget.lease(0)?)
    }

    /// Like [`Heap::export`], but `lease` goes on accounting for the tree while the caller makes further charges.
    pub fn export_leased(&mut self, value: &Value, lease: &mut Lease) -> Result<Tree<Tensor>> {
        self.export_nested(value, 0, lease)
    }

    fn export_nested(&mut self, value: &Value, depth: usize, lease: &mut Lease) -> Result<Tree<Tensor>> {
        self.budget.spend(4)?;
        lease.grow(4 * size_of::<Tree<Tensor>>())?;
        ensure!(depth < MAX_VALUE_NESTING, Unsupported, "a value nests more than {MAX_VALUE_NESTING} levels deep");
        let mut children = |container: usize| -> Result<Vec<_>> {
            self.copy_items(container)?.iter().map(|item| self.export_nested(item, depth + 1, lease)).collect()
        };
        Ok(match value {
            Value::None => Tree::None,
            Value::Bool(value) => Tree::Bool(*value),
            Value::Int(value) => Tree::Int(*value),
            Value::Float(value) => Tree::Float(*value),
            Value::Tensor(tensor) => Tree::Tensor(*tensor),
            Value::Tuple(container) => Tree::Tuple(children(*container)?),
            Value::List(container) => Tree::List(children(*container)?),
            Value::Dict(container) => {
                let mut items = children(*container)?.into_iter();
                Tree::Dict(std::iter::from_fn(|| items.next().zip(items.next())).collect())
            }
            Value::Str(text) | Value::Global(text) => {
                self.budget.spend(text.len() / 16)?;
                lease.grow(4 * text.len()).map(|()| Tree::Str(text.to_string()))?
            }
            Value::Object(object) => bail!(
                Unsupported,
                "an object of class `{}` is passed on or returned. Use tensors, tuples, lists and dicts in its place",
                self.objects[*object].class
            ),
        })
    }

    /// Compares two values as Python's `==` does.
    pub fn equal(&mut self, a: &Value, b: &Value) -> Result<bool> {
        if let (Value::Tuple(_) | Value::List(_) | Value::Dict(_), _) = (a, b) {
            let (a, b) = (self.export(a)?, self.export(b)?);
            ensure!(a.tensors().is_empty(), Unsupported, "the model compares containers of tensors");
            return Ok(match (&a, &b) {
                (Tree::Dict(a), Tree::Dict(b)) => self
                    .budget
                    .spend(a.len() * b.len() * 4)
                    .map(|()| a.len() == b.len() && a.iter().all(|entry| b.contains(entry)))?,
                _ => a == b,
            });
        }
        self.budget.spend(if let Value::Str(text) = a { 2 + text.len() / 64 } else { 2 })?;
        Ok(a == b)
    }

    /// The position of the first item that equals `wanted`. A `stride` of 2 searches only a dict's keys.
    pub fn position(&mut self, container: usize, stride: usize, wanted: &Value) -> Result<Option<usize>> {
        let items = &self.containers[container].items;
        if let Some(key) = Key::of(wanted).filter(|_| stride == 2 && items.len() > 2 * SEARCHED_ENTRIES) {
            let is_new = !self.indexes.contains_key(&container);
            self.budget
                .charge(if is_new { 16 * items.len() } else { 64 }, if is_new { 40 * items.len() } else { 0 })?;
            let keys = || (0..items.len()).step_by(2).rev().filter_map(|at| Some((Key::of(&items[at])?, at))).collect();
            return Ok(self.indexes.entry(container).or_insert_with(keys).get(&key).copied());
        }
        for index in (0..self.items(container).len()).step_by(stride) {
            if self.equal(&self.items(container)[index].clone(), wanted)? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    pub fn set_entry(&mut self, dict: usize, key: Value, value: Value) -> Result<()> {
        let found = self.position(dict, 2, &key)?;
        let (mut index, end) = (self.indexes.remove(&dict), self.items(dict).len());
        if let Some(at) = found {
            self.items_mut(dict)?[at + 1] = value;
        } else {
            self.spend(4)?;
            index.iter_mut().for_each(|index| index.extend(Key::of(&key).zip(Some(end))));
            self.items_mut(dict)?.extend([key, value]);
        }
        self.indexes.extend(index.map(|index| (dict, index)));
        Ok(())
    }
}
