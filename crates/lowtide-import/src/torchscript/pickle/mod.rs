//! Reads PyTorch's pickles as plain data. Nothing that a pickle names is ever run.
//!
//! Items refer to each other by index, so sharing, cycles and deep nesting need no recursion to build or drop. Most
//! items only describe how to rebuild a tensor, so afterwards only those that the pickle's result reaches are kept.

mod machine;

use std::collections::HashMap;
use std::sync::Arc;

use lowtide_error::{Error, Result, error};
use lowtide_ir::{DType, Storage};

use super::lexer::MAX_NAME_BYTES;
use crate::aten::StoredTensor;
use crate::heap_size::{HeapSize, heap_size};
use crate::zip::Archive;

/// An object with more attributes than this gets an index.
const SEARCHED_ATTRIBUTES: usize = 32;

/// The most components in the name of a tensor, such as `layer1.0.weight`.
const MAX_PATH_STEPS: usize = 64;

pub(super) type ItemId = usize;

/// A value in a pickle.
#[derive(Default)]
pub(super) enum Item {
    #[default]
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(Arc<str>),
    Tuple(Vec<ItemId>),
    List(Vec<ItemId>),
    /// A dict, in which keys and values alternate.
    Dict(Vec<ItemId>),
    Global(Arc<str>),
    Object {
        class: Arc<str>,
        state: Option<ItemId>,
    },
    Enum {
        class: Arc<str>,
        value: ItemId,
    },
    /// The key of an entry in the archive, and the type of its elements.
    Storage(Arc<str>, DType),
    /// A tensor's storage, offset, sizes and strides. It becomes a `Tensor` once the whole pickle has been read, and
    /// the tensor's name is known.
    View(Box<[ItemId; 4]>),
    Tensor(Box<StoredTensor>),
}

impl Item {
    fn children(&mut self) -> &mut [ItemId] {
        match self {
            Self::Tuple(items) | Self::List(items) | Self::Dict(items) => items,
            Self::Object { state, .. } => state.as_mut_slice(),
            Self::Enum { value, .. } => std::slice::from_mut(value),
            _ => &mut [],
        }
    }
}

/// The items of all pickles of an archive.
#[derive(Default)]
pub(super) struct Pickles {
    pub items: Vec<Item>,
    stored_bytes: u64,
    /// A hash index for each large dict of attributes.
    indexes: HashMap<ItemId, HashMap<Arc<str>, ItemId>>,
}

fn damaged(what: impl std::fmt::Display) -> Error {
    error!(Model, "the pickle is damaged ({what}). Copy or export the file again")
}

impl Pickles {
    /// Reads `NAME.pkl`, whose tensors are in the folder `NAME`, and returns its root item.
    pub fn load(&mut self, archive: &Archive, name: &str) -> Result<ItemId> {
        let (budget, first) = (&archive.budget, self.items.len());
        let mut lease = budget.lease(0)?;
        let (items, top) = machine::run(&archive.read(&format!("{name}.pkl"))?.bytes, budget, &mut lease)?;
        lease.grow(items.len() * (size_of::<Option<usize>>() + size_of::<Step>()))?;
        let mut walk = Walk::new(items, top);
        budget.hold(walk.steps.iter().map(|step| size_of::<Item>() + walk.items[step.item].heap_bytes()).sum())?;
        let mut storages = HashMap::new();
        for position in 0..walk.steps.len() {
            if let Item::View(view) = &walk.items[walk.steps[position].item] {
                let [storage, offset, sizes, strides] = **view;
                let (Item::Storage(key, dtype), Item::Int(offset)) = (&walk.items[storage], &walk.items[offset]) else {
                    return Err(damaged("a tensor has no data"));
                };
                let (sizes, strides) = (walk.ints(sizes)?, walk.ints(strides)?);
                let path = walk.path(position, name);
                budget.spend(64 + (key.len() + path.len()) / 4)?;
                if !storages.contains_key(key) {
                    lease.grow(4 * size_of::<(Arc<str>, Storage)>())?;
                    let storage = archive.tensor(&format!("{name}/{key}"), &path)?;
                    self.stored_bytes += storage.size();
                    storages.insert(key.clone(), storage);
                }
                let tensor = StoredTensor::new(storages[key].clone(), *dtype, *offset, &sizes, &strides, budget)?;
                walk.items[walk.steps[position].item] = Item::Tensor(Box::new(tensor));
            }
        }
        self.items.reserve_exact(walk.steps.len());
        self.items.extend(walk.into_reached(first));
        (first..self.items.len()).try_for_each(|id| self.index(id, archive))?;
        Ok(first)
    }

    fn index(&mut self, id: ItemId, archive: &Archive) -> Result<()> {
        if let Item::Dict(entries) = &self.items[id]
            && entries.len() > 2 * SEARCHED_ATTRIBUTES
        {
            // The entries are inserted backwards, so that the first of two equal names wins, as in a linear search.
            let named = entries.chunks_exact(2).rev().filter_map(|pair| match &self.items[pair[0]] {
                Item::Str(name) if name.len() <= MAX_NAME_BYTES => Some((name.clone(), pair[1])),
                _ => None,
            });
            archive.budget.charge(8 * entries.len(), 32 * entries.len())?;
            self.indexes.insert(id, named.collect());
        }
        Ok(())
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes
    }

    pub fn attribute(&self, object: ItemId, name: &str) -> Option<ItemId> {
        let &Item::Object { state: Some(state), .. } = &self.items[object] else { return None };
        let Item::Dict(entries) = &self.items[state] else { return None };
        if entries.len() > 2 * SEARCHED_ATTRIBUTES {
            return self.indexes.get(&state)?.get(name).copied();
        }
        let mut pairs = entries.chunks_exact(2);
        pairs.find(|pair| matches!(&self.items[pair[0]], Item::Str(key) if **key == *name)).map(|pair| pair[1])
    }
}

/// A breadth-first walk over one pickle's items, which finds the shortest path to each.
struct Walk {
    items: Vec<Item>,
    /// The reached items in the order of the walk, starting with the root.
    steps: Vec<Step>,
    /// For each item that was reached, its position in `steps`.
    positions: Vec<Option<usize>>,
}

struct Step {
    item: ItemId,
    /// The position of the step that led here, and which of that item's children this is.
    parent: usize,
    child: usize,
}

impl Walk {
    fn new(mut items: Vec<Item>, top: ItemId) -> Self {
        let (mut steps, mut positions) = (vec![Step { item: top, parent: 0, child: 0 }], vec![None; items.len()]);
        positions[top] = Some(0);
        let mut parent = 0;
        while let Some(step) = steps.get(parent) {
            for (child, &item) in items[step.item].children().iter().enumerate() {
                positions[item].get_or_insert_with(|| {
                    steps.push(Step { item, parent, child });
                    steps.len() - 1
                });
            }
            parent += 1;
        }
        Self { items, steps, positions }
    }

    /// The name that PyTorch has for the item at `position` of the pickle `pickle`, such as `layer1.0.conv1.weight`.
    fn path(&self, mut position: usize, pickle: &str) -> String {
        let mut parts = Vec::new();
        for _ in 0..MAX_PATH_STEPS {
            let Some(&Step { parent, child, .. }) = self.steps.get(position).filter(|_| position > 0) else { break };
            parts.extend(match &self.items[self.steps[parent].item] {
                Item::Dict(entries) => match &self.items[entries[child & !1]] {
                    Item::Str(key) => Some(key[..key.floor_char_boundary(128)].to_owned()),
                    Item::Int(key) => Some(key.to_string()),
                    _ => None,
                },
                Item::Tuple(_) if parent == 0 && pickle == "constants" => Some(format!("CONSTANTS.c{child}")),
                Item::Tuple(_) | Item::List(_) => Some(child.to_string()),
                _ => None,
            });
            position = parent;
        }
        parts.reverse();
        parts.join(".")
    }

    fn ints(&self, id: ItemId) -> Result<Vec<i64>> {
        let int = |&id: &ItemId| if let Item::Int(value) = self.items[id] { Some(value) } else { None };
        let ints = match &self.items[id] {
            Item::Tuple(items) | Item::List(items) if items.len() <= 64 => items.iter().map(int).collect(),
            _ => None,
        };
        ints.ok_or_else(|| damaged("a tensor has no shape"))
    }

    /// The items that were reached, renumbered from `first`.
    fn into_reached(self, first: ItemId) -> impl Iterator<Item = Item> {
        let Self { mut items, steps, positions } = self;
        steps.into_iter().map(move |step| {
            let mut item = std::mem::take(&mut items[step.item]);
            item.children().iter_mut().for_each(|child| *child = first + positions[*child].unwrap_or_default());
            if let Item::List(children) | Item::Dict(children) = &mut item {
                children.shrink_to_fit();
            }
            item
        })
    }
}

heap_size! {
    Pickles { items, indexes }
}

impl HeapSize for Item {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::None | Self::Bool(_) | Self::Int(_) | Self::Float(_) | Self::View(_) => 0,
            Self::Str(text) | Self::Global(text) | Self::Storage(text, _) => text.heap_bytes(),
            Self::Object { class, .. } | Self::Enum { class, .. } => class.heap_bytes(),
            Self::Tuple(items) | Self::List(items) | Self::Dict(items) => items.heap_bytes(),
            Self::Tensor(tensor) => tensor.heap_bytes(),
        }
    }
}
