//! Reads and writes the attributes of objects.
//!
//! The file's stored values are loaded onto the heap when the code first reaches them. They belong to the model, so
//! they are marked persistent, and any change to them is refused.

use std::sync::Arc;

use lowtide_error::{Result, bail, error};

use super::Interpreter;
use crate::aten::keeps_state;
use crate::torchscript::heap::Value;
use crate::torchscript::module::child_path;
use crate::torchscript::pickle::{Item, ItemId};

impl Interpreter<'_, '_> {
    pub fn constant(&mut self, index: usize) -> Result<Value> {
        let item = self.module.constants.get(index).ok_or_else(|| error!(Model, "constant {index} is missing"))?;
        let value = self.load(*item, "", "")?;
        if let Value::Tensor(tensor) = value
            && self.tensors.shape(tensor).is_empty()
        {
            self.scalar_constants.insert(tensor);
        }
        Ok(value)
    }

    pub fn attribute(&mut self, owner: &Value, name: &str) -> Result<Value> {
        let object = match owner {
            Value::Object(object) => &self.heap.objects[*object],
            Value::Global(member) => return self.enum_attribute(member, name),
            _ => bail!(Model, "`{name}` is read from something that is not an object"),
        };
        let (class, path, source) = (object.class.clone(), object.path.clone(), object.source);
        let searched = object.assigned.len();
        let assigned = object.assigned.iter().find(|(known, _)| **known == *name).map(|(_, value)| value.clone());
        self.heap.budget.spend((16 + searched + name.len() / 16) * (1 + name.len() / 256))?;
        if name == "training" && source.is_some() {
            return Ok(Value::Bool(false));
        }
        if let Some(value) = assigned {
            return Ok(value);
        }
        if let Some(item) = source.and_then(|source| self.module.pickles.attribute(source, name)) {
            return self.load(item, &path, name);
        }
        match self.module.class(&class)?.constants.get(name) {
            Some(constant) => self.evaluate(constant, &mut []),
            None => bail!(Model, "`{class}` has no attribute `{name}`"),
        }
    }

    pub fn set_attribute(&mut self, owner: &Value, name: &str, value: Value) -> Result<()> {
        let &Value::Object(object) = owner else { bail!(Model, "`{name}` is set on something that is not an object") };
        if self.heap.objects[object].persistent {
            let is_unchanged = self.attribute(owner, name)? == value;
            return if is_unchanged { Ok(()) } else { Err(keeps_state(format_args!("assigns to `self.{name}`"))) };
        }
        self.heap.spend(self.heap.objects[object].assigned.len() / 16 + name.len() / 16)?;
        self.heap.budget.hold(256 + name.len())?;
        let assigned = &mut self.heap.objects[object].assigned;
        assigned.retain(|(known, _)| **known != *name);
        assigned.push((name.into(), value));
        Ok(())
    }

    fn enum_attribute(&mut self, member: &str, attribute: &str) -> Result<Value> {
        let (class, name) = member.rsplit_once('.').unwrap_or_default();
        match (attribute, self.module.class(class)?.constants.get(name)) {
            ("name", Some(_)) => self.heap.text(name),
            ("value", Some(value)) => self.evaluate(value, &mut []),
            _ => bail!(Model, "`{member}` has no attribute `{attribute}`"),
        }
    }

    /// Loads a stored item, which is attribute `name` of the layer at `parent`. Loading it again gives the same value.
    pub fn load(&mut self, id: ItemId, parent: &str, name: &str) -> Result<Value> {
        if let Some(value) = self.loaded.get(&id) {
            return Ok(value.clone());
        }
        let module = self.module;
        let mut container = |items: &[ItemId]| {
            self.heap.budget.spend(4 * items.len())?;
            let items =
                items.iter().map(|&item| self.nested(|this| this.load(item, parent, name))).collect::<Result<_>>()?;
            self.heap.container(items, true)
        };
        let value = match &module.pickles.items[id] {
            Item::None => return Ok(Value::None),
            Item::Bool(value) => return Ok(Value::Bool(*value)),
            Item::Int(value) => return Ok(Value::Int(*value)),
            Item::Float(value) => return Ok(Value::Float(*value)),
            Item::Str(text) => return Ok(Value::Str(text.clone())),
            Item::Tuple(items) => Value::Tuple(container(items)?),
            Item::List(items) => Value::List(container(items)?),
            Item::Dict(entries) => Value::Dict(container(entries)?),
            Item::Tensor(stored) => Value::Tensor(self.tensors.stored(stored)),
            Item::Enum { class, value } => self.nested(|this| this.load_enum(class, *value))?,
            Item::Object { class, state } => self.load_object(id, class, *state, child_path(parent, name))?,
            Item::Global(_) | Item::Storage(..) | Item::View(_) => {
                bail!(Model, "the attribute `{name}` is not a value")
            }
        };
        self.loaded.insert(id, value.clone());
        Ok(value)
    }

    fn load_enum(&mut self, class: &str, value: ItemId) -> Result<Value> {
        let value = self.load(value, "", "")?;
        for (name, member) in &self.module.class(class)?.constants {
            if self.evaluate(member, &mut [])? == value {
                return Ok(Value::Global(format!("{class}.{name}").into()));
            }
        }
        bail!(Model, "a stored value is not a member of `{class}`")
    }

    fn load_object(&mut self, id: ItemId, class: &Arc<str>, state: Option<ItemId>, path: Arc<str>) -> Result<Value> {
        let object = self.heap.object(class.clone(), path.clone(), Some(id))?;
        if let Some(state) = state
            && self.module.class(class)?.methods.contains_key("__setstate__")
        {
            let state = self.nested(|this| this.load(state, &path, "state"))?;
            self.call_method(&Value::Object(object), "__setstate__", vec![state], Vec::new())?;
            // Whatever `__setstate__` built is part of the model too, so it must not change later either.
            for (_, value) in self.heap.objects[object].assigned.clone() {
                self.make_persistent(&value)?;
            }
        }
        self.heap.objects[object].persistent = true;
        Ok(Value::Object(object))
    }

    fn make_persistent(&mut self, value: &Value) -> Result<()> {
        let children = match *value {
            Value::Tensor(tensor) => {
                self.tensors.make_stored(tensor);
                Vec::new()
            }
            Value::Tuple(container) | Value::List(container) | Value::Dict(container) => {
                self.heap.make_persistent(container);
                self.heap.copy_items(container)?
            }
            Value::Object(object) => {
                self.heap.objects[object].persistent = true;
                self.heap.objects[object].assigned.iter().map(|(_, value)| value.clone()).collect()
            }
            _ => Vec::new(),
        };
        children.iter().try_for_each(|child| self.nested(|this| this.make_persistent(child)))
    }
}
