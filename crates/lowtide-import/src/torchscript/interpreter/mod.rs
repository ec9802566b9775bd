//! A tree-walking interpreter for TorchScript, which traces a model by running it on concrete shapes.
//!
//! Control flow and plain values are evaluated here, and tensor operators add nodes to the graph. This file has the
//! statements, expressions and calls. [`entry`] starts a run, [`attributes`] loads the stored model, [`dispatch`] runs
//! operators, and [`assertions`] handles branches that only raise errors.

mod assertions;
mod attributes;
mod dispatch;
mod entry;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use lowtide_error::{Error, Result, bail, ensure, error};
use lowtide_ir::Builder;

use super::heap::{Heap, Value};
use super::module::Module;
use super::pickle::ItemId;
use super::syntax::{Arguments, Callee, Definition, Expression, Function, Operator, Statement, Type};
use crate::aten::{self, Tensor, Tensors};

/// How deeply calls, blocks and brackets may nest. This keeps an optimised build under 512 KiB of native stack.
const MAX_DEPTH: usize = 300;

pub(super) type Keywords<'m> = Vec<(&'m str, Value)>;
/// A function's local variables by slot. One that has not been assigned is `None`.
pub(super) type Frame = [Option<Value>];

pub(super) struct Interpreter<'m, 'b> {
    module: &'m Module,
    tensors: Tensors<'b>,
    heap: Heap,
    /// The value of each stored item that has been loaded, so that it keeps one identity.
    loaded: HashMap<ItemId, Value>,
    /// The scalar tensors among the code's constants, which arithmetic treats as numbers.
    scalar_constants: HashSet<Tensor>,
    /// The path of the layer that is running. After a failure, this and `operator` stay set for the error's message.
    path: Arc<str>,
    operator: Option<&'m str>,
    depth: usize,
}

impl<'m, 'b> Interpreter<'m, 'b> {
    pub fn new(module: &'m Module, builder: &'b mut Builder) -> Self {
        let (heap, (loaded, scalar_constants, path)) = (Heap::new(builder.budget().clone()), Default::default());
        Self { module, tensors: Tensors::new(builder), heap, loaded, scalar_constants, path, operator: None, depth: 0 }
    }

    /// Prefixes `error` with the operator and layer that were running.
    fn locate(&self, error: Error) -> Error {
        let layer = self.module.location(&self.path);
        match self.operator {
            Some(operator) if operator != "prim::RaiseException" => error.at(format_args!("{operator} in {layer}")),
            _ => error.at(format_args!("in {layer}")),
        }
    }

    /// Runs `run` one level deeper. All recursion goes through here, so that its depth is limited.
    fn nested<T>(&mut self, run: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        ensure!(self.depth < MAX_DEPTH, Unsupported, "the model's code nests more than {MAX_DEPTH} levels deep");
        self.heap.budget.spend(8)?;
        self.depth += 1;
        let result = run(self);
        self.depth -= 1;
        result
    }

    fn call_method(
        &mut self,
        receiver: &Value,
        name: &str,
        mut positional: Vec<Value>,
        keywords: Keywords<'m>,
    ) -> Result<Value> {
        let &Value::Object(object) = receiver else {
            bail!(Model, "`{name}` is called on something that is not an object")
        };
        let (class, path) = (&self.heap.objects[object].class, self.heap.objects[object].path.clone());
        let Some(method) = self.module.class(class)?.methods.get(name) else {
            bail!(Model, "`{class}` has no method `{name}`")
        };
        positional.insert(0, receiver.clone());
        let caller = self.enter(path);
        let result = self.call(method, positional, keywords)?;
        self.enter(caller);
        Ok(result)
    }

    fn enter(&mut self, path: Arc<str>) -> Arc<str> {
        self.tensors.builder.set_origin(self.module.location(&path).clone());
        std::mem::replace(&mut self.path, path)
    }

    fn call(&mut self, function: &'m Function, positional: Vec<Value>, keywords: Keywords<'m>) -> Result<Value> {
        ensure!(positional.len() <= function.parameters.len(), Model, "a function is given too many arguments");
        self.heap.budget.spend(32 + function.slots + 4 * keywords.len() * function.parameters.len())?;
        let _lease = self.heap.budget.lease(size_of::<Option<Value>>() * function.slots)?;
        let mut frame = vec![None; function.slots];
        let mut positional = positional.into_iter();
        for (slot, parameter) in function.parameters.iter().enumerate() {
            let by_name = || keywords.iter().find(|(name, _)| *name == parameter.name).map(|(_, value)| value.clone());
            frame[slot] = Some(match (positional.next().or_else(by_name), &parameter.default) {
                (Some(value), _) => value,
                (None, Some(default)) => self.evaluate(default, &mut [])?,
                (None, None) => bail!(Model, "the argument `{}` is missing", parameter.name),
            });
        }
        Ok(self.run(&function.body, &mut frame)?.unwrap_or(Value::None))
    }

    /// Runs a block. It returns a value if the block executed a `return`.
    fn run(&mut self, block: &'m [Statement], frame: &mut Frame) -> Result<Option<Value>> {
        self.nested(|this| (0..block.len()).find_map(|at| this.execute(&block[at..], frame).transpose()).transpose())
    }

    /// Runs the first of `statements`. The others are passed so that an assertion can be recognised by looking ahead.
    fn execute(&mut self, statements: &'m [Statement], frame: &mut Frame) -> Result<Option<Value>> {
        match &statements[0] {
            Statement::Assign(target, source) => {
                let value = self.evaluate_condition(source, statements, frame)?;
                self.assign(target, value, frame)?;
            }
            Statement::Evaluate(expression) => _ = self.evaluate(expression, frame)?,
            Statement::Return(expression) => return self.evaluate(expression, frame).map(Some),
            Statement::If(condition, then, otherwise) => {
                let branch = if integer(&self.evaluate_condition(condition, statements, frame)?)? != 0 {
                    then
                } else {
                    otherwise
                };
                return self.run(branch, frame);
            }
            Statement::For(counter, count, body) => {
                for index in 0..integer(&self.evaluate(count, frame)?)? {
                    frame[*counter] = Some(Value::Int(index));
                    if let Some(result) = self.run(body, frame)? {
                        return Ok(Some(result));
                    }
                }
            }
            Statement::While(condition, body) => {
                while integer(&self.evaluate(condition, frame)?)? != 0 {
                    if let Some(result) = self.run(body, frame)? {
                        return Ok(Some(result));
                    }
                }
            }
            Statement::With(manager, name, body) => {
                let manager = self.evaluate(manager, frame)?;
                self.refuse_autocast(&manager)?;
                let entered = self.call_method(&manager, "__enter__", Vec::new(), Vec::new())?;
                if let Some(slot) = name {
                    frame[*slot] = Some(entered);
                }
                let result = self.run(body, frame)?;
                self.call_method(&manager, "__exit__", vec![Value::None; 3], Vec::new())?;
                return Ok(result);
            }
            Statement::Fork(slot, body) => frame[*slot] = self.run(body, frame)?,
        }
        Ok(None)
    }

    fn refuse_autocast(&mut self, manager: &Value) -> Result<()> {
        const CLASS: &str = "amp.autocast_mode.autocast";
        let is_autocast = matches!(manager, &Value::Object(object) if self.heap.objects[object].class.ends_with(CLASS));
        let mut has = |name, value| self.attribute(manager, name) == Ok(value);
        if is_autocast && has("_enabled", Value::Bool(true)) && has("device", Value::Str("cpu".into())) {
            Err(aten::uses_autocast())
        } else {
            Ok(())
        }
    }

    fn assign(&mut self, target: &'m Expression, value: Value, frame: &mut Frame) -> Result<()> {
        match (target, &value) {
            (Expression::Local(slot), _) => frame[*slot] = Some(value),
            (Expression::Attribute(object, name), _) => {
                let object = self.evaluate(object, frame)?;
                self.set_attribute(&object, name, value)?;
            }
            (Expression::Tuple(targets), &(Value::Tuple(items) | Value::List(items))) => {
                let items = self.heap.copy_items(items)?;
                let (wanted, given) = (targets.len(), items.len());
                ensure!(
                    wanted == given,
                    Input,
                    "the model unpacks {wanted} values, such as an input's sizes, but there are {given}"
                );
                targets.iter().zip(items).try_for_each(|(target, item)| self.assign(target, item, frame))?;
            }
            _ => bail!(Model, "the code assigns to something that cannot hold the value"),
        }
        Ok(())
    }

    fn evaluate(&mut self, expression: &'m Expression, frame: &mut Frame) -> Result<Value> {
        self.nested(|this| match expression {
            Expression::None => Ok(Value::None),
            Expression::Bool(value) => Ok(Value::Bool(*value)),
            Expression::Int(value) => Ok(Value::Int(*value)),
            Expression::Float(value) => Ok(Value::Float(*value)),
            Expression::Str(text) => Ok(Value::Str(text.clone())),
            Expression::Global(name) => Ok(Value::Global(name.clone())),
            Expression::Local(slot) => {
                frame.get(*slot).cloned().flatten().ok_or_else(|| error!(Model, "a variable is used before it is set"))
            }
            Expression::Constant(index) => this.constant(*index),
            Expression::Attribute(object, name) => {
                this.evaluate(object, frame).and_then(|object| this.attribute(&object, name))
            }
            Expression::Tuple(items) => this.evaluate_all(items, frame).and_then(|items| this.heap.tuple(items)),
            Expression::List(items) => this.evaluate_all(items, frame).and_then(|items| this.heap.list(items)),
            Expression::Dict(entries) => this.dict(entries, frame),
            Expression::IsInstance(value, types) => {
                let value = this.evaluate(value, frame)?;
                Ok(Value::Bool(types.iter().any(|declared| this.is_instance(&value, declared))))
            }
            Expression::Call(callee, arguments) => this.evaluate_call(callee, arguments, frame),
        })
    }

    fn evaluate_all(&mut self, expressions: &'m [Expression], frame: &mut Frame) -> Result<Vec<Value>> {
        let _lease = self.heap.budget.lease(size_of::<Value>() * expressions.len())?;
        let mut values = Vec::with_capacity(expressions.len());
        for expression in expressions {
            values.push(self.evaluate(expression, frame)?);
        }
        Ok(values)
    }

    fn dict(&mut self, entries: &'m [(Expression, Expression)], frame: &mut Frame) -> Result<Value> {
        let dict = self.heap.container(Vec::new(), false)?;
        for (key, value) in entries {
            let (key, value) = (self.evaluate(key, frame)?, self.evaluate(value, frame)?);
            self.heap.set_entry(dict, key, value)?;
        }
        Ok(Value::Dict(dict))
    }

    fn evaluate_call(&mut self, callee: &'m Callee, arguments: &'m Arguments, frame: &mut Frame) -> Result<Value> {
        let target = match callee {
            Callee::Method(target, _) | Callee::Value(target) => self.evaluate(target, frame)?,
            Callee::Operator(_) => Value::None,
        };
        let positional = self.evaluate_all(&arguments.positional, frame)?;
        let mut keywords = Vec::new();
        for (name, expression) in &arguments.keywords {
            keywords.push((&**name, self.evaluate(expression, frame)?));
        }
        match (callee, target) {
            (Callee::Operator(operator), _) => self.call_operator(operator, &positional, &keywords),
            (Callee::Method(_, name), receiver) => self.call_method(&receiver, name, positional, keywords),
            (_, Value::Global(name)) => match (self.module.definitions.get(&*name), name.strip_suffix(".__new__")) {
                (Some(Definition::Function(function)), _) => self.call(function, positional, keywords),
                (Some(Definition::Class(class)), _) if class.base == "NamedTuple" && keywords.is_empty() => {
                    self.heap.tuple(positional)
                }
                (_, Some(class)) => self.heap.object(class.into(), self.path.clone(), None).map(Value::Object),
                _ => bail!(Model, "the code calls `{name}`, which the file does not define"),
            },
            _ => bail!(Model, "the code calls something that is not a function"),
        }
    }

    fn call_operator(&mut self, operator: &'m Operator, positional: &[Value], keywords: &Keywords) -> Result<Value> {
        self.operator = Some(&operator.name);
        self.apply(operator, positional, keywords).inspect(|_| self.operator = None)
    }

    /// Evaluates `isinstance`. An empty container matches any element type.
    fn is_instance(&self, value: &Value, declared: &Type) -> bool {
        // Once the budget is exhausted the answer does not matter, because the next step fails.
        if self.heap.budget.spend(8).is_err() {
            return false;
        }
        let first_items_match = |container: usize| {
            self.heap
                .items(container)
                .iter()
                .zip(&declared.arguments)
                .all(|(item, declared)| self.is_instance(item, declared))
        };
        match (declared.name.as_str(), value) {
            ("Optional" | "NoneType", Value::None) | ("Any", _) | ("Tensor", Value::Tensor(_)) => true,
            ("Optional" | "Union", _) => declared.arguments.iter().any(|option| self.is_instance(value, option)),
            ("bool", Value::Bool(_)) | ("int" | "number", Value::Int(_)) | ("float" | "number", Value::Float(_)) => {
                true
            }
            ("str" | "Device", Value::Str(_)) | ("tuple", Value::Tuple(_)) => true,
            ("List" | "list", Value::List(items)) | ("Dict" | "dict", Value::Dict(items)) => first_items_match(*items),
            ("Tuple", Value::Tuple(items)) => {
                self.heap.items(*items).len() == declared.arguments.len() && first_items_match(*items)
            }
            (class, Value::Object(object)) => *self.heap.objects[*object].class == *class,
            (class, Value::Tuple(items)) => self
                .module
                .class(class)
                .is_ok_and(|class| class.base == "NamedTuple" && class.fields.len() == self.heap.items(*items).len()),
            (class, Value::Global(member)) => member.rsplit_once('.').is_some_and(|(owner, _)| owner == class),
            _ => false,
        }
    }
}

fn integer(value: &Value) -> Result<i64> {
    value.number().map(|number| number.to_i64()).ok_or_else(|| error!(Model, "a condition or count is not a number"))
}
