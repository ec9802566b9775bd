//! A parsed TorchScript model, and the lookups of its classes, entry point and hooks.
//!
//! It never changes after the file is opened, so any number of traces can share it.

use std::collections::BTreeMap;
use std::sync::Arc;

use lowtide_error::{Result, bail, error};

use super::pickle::{Item, ItemId, Pickles};
use super::syntax::{Class, Definition, Expression, Function};
use crate::heap_size::heap_size;
use crate::program::{Description, OperatorUse};

/// The code and the stored values of one model, and the method to run.
pub(super) struct Module {
    /// Classes and functions by qualified name.
    pub definitions: BTreeMap<String, Definition>,
    pub pickles: Pickles,
    pub root: ItemId,
    pub constants: Vec<ItemId>,
    pub version: u32,
    pub entry: Arc<str>,
    pub description: Description,
    pub operators: Vec<OperatorUse>,
}

impl Module {
    pub fn class(&self, name: &str) -> Result<&Class> {
        match self.definitions.get(name) {
            Some(Definition::Class(class)) => Ok(class),
            _ => bail!(Model, "the file lacks the code of class `{name}`. It is damaged: export it again"),
        }
    }

    pub fn class_of(&self, object: ItemId) -> Result<&Class> {
        match &self.pickles.items[object] {
            Item::Object { class, .. } => self.class(class),
            _ => bail!(Model, "the file holds no module. Save one with `torch.jit.save`"),
        }
    }

    pub fn entry_function(&self) -> Result<&Function> {
        let methods = &self.class_of(self.root)?.methods;
        methods.get(&*self.entry).map(|method| &**method).ok_or_else(|| {
            let mut names: Vec<&str> =
                methods.keys().map(String::as_str).filter(|name| !name.starts_with("__")).collect();
            names.sort_unstable();
            let missing = error!(Model, "the model has no method `{}`", self.entry);
            match names[..] {
                [] => missing.with_remedy("It has no others either: script or trace a module that has a `forward`"),
                _ => missing.with_remedy(format_args!("Choose one of these as the entry: {}", names.join(", "))),
            }
        })
    }

    /// The methods to call before and after the entry point.
    pub fn hooks(&self) -> [Vec<Arc<str>>; 2] {
        let class = self.class_of(self.root).ok().filter(|_| &*self.entry == "forward");
        ["__forward_pre_hooks__", "__forward_hooks__"].map(|kind| {
            match class.and_then(|class| class.constants.get(kind)) {
                Some(Expression::List(names)) => names
                    .iter()
                    .filter_map(|name| if let Expression::Str(name) = name { Some(name.clone()) } else { None })
                    .collect(),
                _ => Vec::new(),
            }
        })
    }

    /// How errors name the layer at `path`. The root module has an empty path, and is named by the entry point.
    pub fn location<'a>(&'a self, path: &'a Arc<str>) -> &'a Arc<str> {
        if path.is_empty() { &self.entry } else { path }
    }
}

/// The path of attribute `name` of the layer at `parent`.
pub(super) fn child_path(parent: &str, name: &str) -> Arc<str> {
    if parent.is_empty() { name.into() } else { format!("{parent}.{name}").into() }
}

heap_size! {
    Module { definitions, pickles, constants, entry, description, operators }
}
