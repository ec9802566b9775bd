//! PyTorch's tree specs, which say how a graph's flat inputs and outputs nest in tuples, lists and dicts.

use std::collections::HashMap;

use lowtide_error::{Result, bail, error};
use lowtide_ir::{Budget, Tree};
use serde::Deserialize;
use serde_json::Value as Json;

use super::schema::{self, NamedTuple};
use crate::heap_size::HeapSize;

/// The structure of a nested value, without its leaves.
pub(super) enum TreeSpec {
    Leaf,
    /// The items, and their field names if it is a named tuple.
    Tuple(Vec<TreeSpec>, Vec<String>),
    List(Vec<TreeSpec>),
    Dict(Vec<(Json, TreeSpec)>),
}

#[derive(Deserialize)]
struct SavedSpec {
    #[serde(rename = "type")]
    class: Option<String>,
    context: Json,
    children_spec: Vec<SavedSpec>,
}

fn plain_key<T>(key: &Json) -> Tree<T> {
    key.as_i64().map_or_else(|| Tree::Str(key_text(key)), Tree::Int)
}

pub(super) fn key_text(key: &Json) -> String {
    key.as_str().map_or_else(|| key.to_string(), str::to_owned)
}

impl TreeSpec {
    pub fn parse(json: &str, named_tuples: &HashMap<String, NamedTuple>, budget: &Budget) -> Result<Self> {
        // A spec's contexts are strings that hold JSON again. The smallest value takes 2 bytes of text, and 72 once
        // parsed.
        budget.charge(8 * json.len(), 40 * json.len())?;
        let (_version, spec): (u32, SavedSpec) = schema::parse("the call signature", json.as_bytes(), budget)?;
        let tree_spec = Self::from_spec(spec, named_tuples, budget)?;
        tree_spec.charge_for_paths(0, budget).map(|()| tree_spec)
    }

    /// Charges the budget for the paths of all leaves. `len` is the length of the path to this node.
    pub fn charge_for_paths(&self, len: usize, budget: &Budget) -> Result<()> {
        // Guards may name an input by two such paths, and there is one more name for each of its axes.
        budget.charge(len, 32 * len)?;
        let indexed = |items: &[Self], fields: &[String]| {
            let step = |n: usize| len + fields.get(n).map_or(8, String::len);
            items.iter().enumerate().try_for_each(|(n, item)| item.charge_for_paths(step(n), budget))
        };
        match self {
            Self::Leaf => Ok(()),
            Self::Tuple(items, fields) => indexed(items, fields),
            Self::List(items) => indexed(items, &[]),
            Self::Dict(entries) => {
                entries.iter().try_for_each(|(key, item)| item.charge_for_paths(len + key.to_string().len(), budget))
            }
        }
    }

    /// Converts a parsed spec. A custom class, such as a dataclass, becomes a dict if its fields are named.
    fn from_spec(spec: SavedSpec, named_tuples: &HashMap<String, NamedTuple>, budget: &Budget) -> Result<Self> {
        let children = spec.children_spec.into_iter().map(|child| Self::from_spec(child, named_tuples, budget));
        let children = children.collect::<Result<Vec<Self>>>()?;
        let context = spec.context.as_str().unwrap_or_default();
        let keys = serde_json::from_str::<Vec<Json>>(context).ok().map(|keys| match &keys[..] {
            [Json::Array(present), Json::Array(_)] => present.clone(),
            _ => keys,
        });
        Ok(match (spec.class.as_deref(), keys) {
            (None, _) => Self::Leaf,
            (Some("builtins.list"), _) => Self::List(children),
            (_, Some(keys)) if keys.len() == children.len() => Self::Dict(keys.into_iter().zip(children).collect()),
            _ => {
                let fields = named_tuples.get(context).map_or(&[][..], |class| &class.field_names);
                budget.hold(fields.iter().map(|field| 48 + field.len()).sum())?;
                Self::Tuple(children, fields.to_vec())
            }
        })
    }

    pub fn annotation(&self) -> Option<&'static str> {
        match self {
            Self::Leaf => None,
            Self::Tuple(..) => Some("Tuple"),
            Self::List(_) => Some("List"),
            Self::Dict(_) => Some("Dict"),
        }
    }

    /// The Python expression for each leaf, such as `batch['image']`, when the whole value is called `path`.
    pub fn paths(&self, path: &str) -> Vec<String> {
        let indexed = |items: &[Self], fields: &[String]| {
            let step =
                |n: usize| fields.get(n).map_or_else(|| format!("{path}[{n}]"), |field| format!("{path}.{field}"));
            items.iter().enumerate().flat_map(|(n, item)| item.paths(&step(n))).collect()
        };
        match self {
            Self::Leaf => vec![path.to_owned()],
            Self::Tuple(items, fields) => indexed(items, fields),
            Self::List(items) => indexed(items, &[]),
            Self::Dict(entries) => entries
                .iter()
                .flat_map(|(key, item)| item.paths(&format!("{path}[{}]", key.to_string().replace('"', "'"))))
                .collect(),
        }
    }

    /// Appends the part of `given` at each leaf to `leaves`, and fails if `given` has another structure.
    pub fn flatten<'a, T: PartialEq>(
        &self,
        given: Option<&'a Tree<T>>,
        leaves: &mut Vec<Option<&'a Tree<T>>>,
    ) -> Result<()> {
        match (self, given) {
            (Self::Leaf, _) => leaves.push(given),
            (Self::Tuple(items, _) | Self::List(items), Some(Tree::Tuple(given) | Tree::List(given)))
                if items.len() == given.len() =>
            {
                items.iter().zip(given).try_for_each(|(item, given)| item.flatten(Some(given), leaves))?;
            }
            (Self::Tuple(items, _) | Self::List(items), _) => {
                bail!(Input, "expected a tuple or list of {} items", items.len())
            }
            (Self::Dict(entries), Some(Tree::Dict(given))) if entries.len() == given.len() => {
                for (key, item) in entries {
                    let value = given.iter().find(|(given, _)| *given == plain_key(key));
                    item.flatten(Some(&value.ok_or_else(|| error!(Input, "the key {key} is missing"))?.1), leaves)?;
                }
            }
            (Self::Dict(entries), _) => {
                bail!(
                    Input,
                    "expected a dict with the keys {}",
                    Json::from_iter(entries.iter().map(|(key, _)| key.clone()))
                );
            }
        }
        Ok(())
    }

    /// Builds the nested value from its flat `leaves`. It returns `None` if there are too few.
    pub fn assemble<T>(&self, leaves: &mut impl Iterator<Item = Tree<T>>) -> Option<Tree<T>> {
        match self {
            Self::Leaf => leaves.next(),
            Self::Tuple(items, _) => {
                items.iter().map(|item| item.assemble(leaves)).collect::<Option<_>>().map(Tree::Tuple)
            }
            Self::List(items) => items.iter().map(|item| item.assemble(leaves)).collect::<Option<_>>().map(Tree::List),
            Self::Dict(entries) => entries
                .iter()
                .map(|(key, item)| Some((plain_key(key), item.assemble(leaves)?)))
                .collect::<Option<_>>()
                .map(Tree::Dict),
        }
    }
}

impl HeapSize for TreeSpec {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Leaf => 0,
            Self::Tuple(items, fields) => items.heap_bytes() + fields.heap_bytes(),
            Self::List(items) => items.heap_bytes(),
            Self::Dict(entries) => entries.heap_bytes(),
        }
    }
}

impl HeapSize for Json {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::String(text) => text.heap_bytes(),
            Self::Array(items) => items.heap_bytes(),
            // The smallest member takes five bytes of text, and about 160 in a map.
            Self::Object(_) => 32 * self.to_string().len(),
            _ => 0,
        }
    }
}
