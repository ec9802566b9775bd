//! Runs the model's entry point: converts the caller's arguments to their declared types, and calls its hooks.

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{NodeId, Tree};

use super::Interpreter;
use crate::aten::number::to_value;
use crate::torchscript::heap::Value;
use crate::torchscript::syntax::Type;

impl Interpreter<'_, '_> {
    pub fn run_entry(&mut self, arguments: &[Option<Tree<NodeId>>]) -> Result<Tree<NodeId>> {
        let parameters = self.module.entry_function()?.parameters.get(1..).unwrap_or_default();
        ensure!(
            arguments.len() <= parameters.len(),
            Input,
            "the model takes {} arguments, not {}",
            parameters.len(),
            arguments.len()
        );
        let mut values = Vec::new();
        for (index, parameter) in parameters.iter().enumerate() {
            let name = &parameter.name;
            values.push(match (arguments.get(index).and_then(Option::as_ref), &parameter.default) {
                (Some(given), _) => {
                    let tree = self
                        .coerce(given, &parameter.declared, 0)
                        .map_err(|error| error.at(format_args!("the argument `{name}`")))?;
                    self.heap.import(&tree, &mut |&node| self.tensors.contiguous(node))?
                }
                (None, Some(default)) => self.evaluate(default, &mut [])?,
                (None, None) if parameter.declared.name == "Optional" => Value::None,
                (None, None) => bail!(Input, "the argument `{name}` is missing"),
            });
        }
        let result = self.call_with_hooks(values).and_then(|result| self.heap.export(&result));
        result
            .and_then(|tree| tree.try_map(&mut |&tensor| self.tensors.read(tensor)))
            .map_err(|error| self.locate(error))
    }

    /// Calls the entry point between its hooks. The saved code calls the hooks of inner modules, but not those of the
    /// root.
    fn call_with_hooks(&mut self, mut arguments: Vec<Value>) -> Result<Value> {
        let (module, [before, after]) = (self.module, self.module.hooks());
        let root = self.load(module.root, "", "")?;
        for hook in before {
            let packed = self.heap.tuple(arguments.clone())?;
            arguments = match self.call_method(&root, &hook, vec![packed], Vec::new())? {
                Value::None => arguments,
                Value::Tuple(items) => self.heap.copy_items(items)?,
                single => vec![single],
            };
        }
        let mut result = self.call_method(&root, &module.entry, arguments.clone(), Vec::new())?;
        for hook in after {
            let packed = self.heap.tuple(arguments.clone())?;
            let replacement = self.call_method(&root, &hook, vec![packed, result.clone()], Vec::new())?;
            result = if replacement == Value::None { result } else { replacement };
        }
        Ok(result)
    }

    /// Converts `given` to the declared type, as PyTorch does for a caller in Python.
    fn coerce(&self, given: &Tree<NodeId>, declared: &Type, depth: usize) -> Result<Tree<NodeId>> {
        let mismatch = || error!(Input, "expected {declared}, but was given {}", crate::aten::describe(given));
        ensure!(depth < 32, Input, "the value nests too deeply");
        let each = |items: &[Tree<NodeId>], types: &mut dyn Iterator<Item = &Type>| {
            items
                .iter()
                .zip(types)
                .map(|(item, declared)| self.coerce(item, declared, depth + 1))
                .collect::<Result<Vec<_>>>()
        };
        Ok(match (declared.name.as_str(), &declared.arguments[..], given) {
            ("Any", _, _) | ("Tensor" | "", _, Tree::Tensor(_)) | ("Optional" | "NoneType", _, Tree::None) => {
                given.clone()
            }
            ("bool", _, Tree::Bool(_))
            | ("int" | "number", _, Tree::Int(_))
            | ("float" | "number", _, Tree::Float(_)) => given.clone(),
            ("str", _, Tree::Str(_)) => given.clone(),
            ("Device", _, Tree::Str(_)) => Tree::Str("cpu".into()),
            ("float", _, Tree::Int(value)) => Tree::Float(*value as f64),
            ("int", _, Tree::Bool(value)) => Tree::Int((*value).into()),
            ("bool", _, Tree::Int(value @ (0 | 1))) => Tree::Bool(*value == 1),
            ("bool" | "int" | "float" | "number", _, Tree::Tensor(node))
                if self.tensors.builder.ty(*node).elements() == 1 =>
            {
                let number = self.tensors.builder.value(*node)?.ok_or_else(mismatch)?.get(0);
                self.coerce(&to_value(number), declared, depth + 1)?
            }
            ("Optional", [inner], _) => self.coerce(given, inner, depth + 1)?,
            ("Union", options, _) => {
                let fitting = options.iter().filter_map(|option| self.coerce(given, option, depth + 1).ok());
                fitting.min_by_key(|converted| converted != given).ok_or_else(mismatch)?
            }
            ("List", [item], Tree::List(items) | Tree::Tuple(items)) => {
                Tree::List(each(items, &mut std::iter::repeat(item))?)
            }
            ("Tuple", types, Tree::List(items) | Tree::Tuple(items)) if types.len() == items.len() => {
                Tree::Tuple(each(items, &mut types.iter())?)
            }
            ("Dict", [key_type, value_type], Tree::Dict(entries)) => {
                let entry = |(key, value): &(_, _)| {
                    Ok((self.coerce(key, key_type, depth + 1)?, self.coerce(value, value_type, depth + 1)?))
                };
                Tree::Dict(entries.iter().map(entry).collect::<Result<_>>()?)
            }
            (name, ..) => match (self.module.class(name), given) {
                (Ok(class), Tree::List(items) | Tree::Tuple(items))
                    if class.base == "NamedTuple" && class.fields.len() == items.len() =>
                {
                    Tree::Tuple(each(items, &mut class.fields.iter().map(|(_, declared)| declared))?)
                }
                (Ok(class), _) if class.base != "NamedTuple" => {
                    bail!(
                        Unsupported,
                        "it is an object of class `{name}`. Export a method that takes tensors, tuples, lists or dicts"
                    )
                }
                _ => return Err(mismatch()),
            },
        })
    }
}
