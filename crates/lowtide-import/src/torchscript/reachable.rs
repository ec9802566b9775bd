//! Finds the operators that an entry point may reach, without knowing any input.
//!
//! This is an abstract interpretation of the code. It tracks only which stored module or constant flag a variable
//! holds. That is enough to resolve method calls, and to skip code that runs only in training, whose operators would
//! otherwise be reported as missing.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use lowtide_error::Result;
use lowtide_ir::{Budget, Lease};

use super::module::{Module, child_path};
use super::pickle::{Item, ItemId};
use super::syntax::{Arguments, Callee, Definition, Expression, Function, Slot, Statement};
use crate::program::OperatorUse;

const MAX_DEPTH: usize = 300;

/// What is known about a value.
#[derive(Clone, PartialEq, Eq, Hash)]
enum AbstractValue {
    Unknown,
    Flag(bool),
    Layer(ItemId, Arc<str>),
    Global(Arc<str>),
}

/// A function's variables, with a log of changes so that a branch can be undone without copying them all.
struct Frame {
    values: Vec<AbstractValue>,
    overwritten: Vec<(Slot, AbstractValue)>,
}

impl Frame {
    fn set(&mut self, slot: Slot, value: AbstractValue) {
        if self.values[slot] != value {
            self.overwritten.push((slot, std::mem::replace(&mut self.values[slot], value)));
        }
    }

    /// Undoes all but the first `kept` changes, and returns the values that the undone changes had produced.
    fn undo(&mut self, kept: usize) -> BTreeMap<Slot, AbstractValue> {
        let mut reached = BTreeMap::new();
        for (slot, old) in self.overwritten.drain(kept..).rev() {
            let value = std::mem::replace(&mut self.values[slot], old);
            reached.entry(slot).or_insert(value);
        }
        reached
    }
}

pub(super) struct Reachable<'m> {
    module: &'m Module,
    pub operators: BTreeMap<&'m str, OperatorUse>,
    /// Whether reachable code reads the `training` flag of a module that was saved in training mode.
    pub reads_training: bool,
    visited: HashSet<(*const Function, Vec<AbstractValue>)>,
    path: Arc<str>,
    depth: usize,
    budget: Budget,
    lease: Lease,
}

impl<'m> Reachable<'m> {
    pub fn from_entry(module: &'m Module, budget: &Budget) -> Result<Self> {
        let (operators, visited, path) = Default::default();
        let mut this = Self {
            module,
            operators,
            reads_training: false,
            visited,
            path,
            depth: 0,
            budget: budget.clone(),
            lease: budget.lease(0)?,
        };
        let [before, after] = module.hooks();
        for name in before.iter().chain([&module.entry]).chain(&after) {
            this.method(&AbstractValue::Layer(module.root, "".into()), name, Vec::new());
        }
        budget.spend(0).map(|()| this)
    }

    /// Runs `visit` one level deeper. It skips it without an error past the depth limit, which tracing reports, and
    /// when the budget is exhausted, which [`Self::from_entry`] reports.
    fn nested<T>(&mut self, work: usize, visit: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.depth < MAX_DEPTH && self.budget.spend(work).is_ok()).then(|| {
            self.depth += 1;
            let result = visit(self);
            self.depth -= 1;
            result
        })
    }

    fn method(&mut self, receiver: &AbstractValue, name: &str, mut arguments: Vec<AbstractValue>) {
        let module = self.module;
        arguments.insert(0, receiver.clone());
        if let AbstractValue::Layer(object, path) = receiver {
            let caller = std::mem::replace(&mut self.path, path.clone());
            module
                .class_of(*object)
                .ok()
                .and_then(|class| class.methods.get(name))
                .inspect(|method| self.function(method, arguments));
            self.path = caller;
            return;
        }
        // The receiver is unknown, so every class with such a method is visited. They are sorted by name, which keeps
        // the reported locations stable.
        if self.budget.spend(4 * module.definitions.len()).is_err() {
            return;
        }
        for definition in module.definitions.values() {
            if let Definition::Class(class) = definition
                && let Some(method) = class.methods.get(name)
            {
                self.function(method, vec![]);
            }
        }
    }

    fn function(&mut self, function: &'m Function, mut arguments: Vec<AbstractValue>) {
        self.nested(32 + function.slots + 8 * arguments.len(), |this| {
            // One stored module can be reached by any number of paths. It is visited once, under the first of them.
            let pathless = |known: &AbstractValue| match known {
                AbstractValue::Layer(object, _) => AbstractValue::Layer(*object, Arc::default()),
                other => other.clone(),
            };
            if this.visited.insert((function, arguments.iter().map(pathless).collect()))
                && this.lease.grow(128 + size_of::<AbstractValue>() * arguments.len()).is_ok()
                && let Ok(_lease) = this.budget.lease(size_of::<AbstractValue>() * function.slots)
            {
                arguments.resize(function.slots, AbstractValue::Unknown);
                this.block(&function.body, &mut Frame { values: arguments, overwritten: Vec::new() });
            }
        });
    }

    fn block(&mut self, block: &'m [Statement], frame: &mut Frame) {
        for statement in block {
            self.nested(4, |this| this.statement(statement, frame));
        }
    }

    fn statement(&mut self, statement: &'m Statement, frame: &mut Frame) {
        match statement {
            Statement::Assign(Expression::Tuple(targets), Expression::Tuple(sources))
                if targets.len() == sources.len() =>
            {
                let values: Vec<AbstractValue> = sources.iter().map(|source| self.expression(source, frame)).collect();
                targets.iter().zip(values).for_each(|(target, value)| assign(target, value, frame));
            }
            Statement::Assign(target, source) => assign(target, self.expression(source, frame), frame),
            Statement::Evaluate(expression) | Statement::Return(expression) => _ = self.expression(expression, frame),
            Statement::If(condition, then, otherwise) => match self.expression(condition, frame) {
                AbstractValue::Flag(flag) => self.block(if flag { then } else { otherwise }, frame),
                _ => self.either(then, otherwise, frame),
            },
            Statement::For(_, head, body) | Statement::While(head, body) => {
                self.expression(head, frame);
                // The second pass sees what the first changed.
                (0..2).for_each(|_| self.either(body, &[], frame));
            }
            Statement::With(manager, _, body) => {
                self.expression(manager, frame);
                self.block(body, frame);
            }
            Statement::Fork(_, body) => self.block(body, frame),
        }
    }

    /// Visits both sides of a branch. Afterwards a variable is known only if both sides agree on it.
    fn either(&mut self, first: &'m [Statement], second: &'m [Statement], frame: &mut Frame) {
        let kept = frame.overwritten.len();
        let [first, second] = [first, second].map(|branch| {
            self.block(branch, frame);
            frame.undo(kept)
        });
        self.budget.record(16 * (1 + first.len() + second.len()), 0);
        for &slot in first.keys().chain(second.keys().filter(|slot| !first.contains_key(slot))) {
            let [a, b] = [&first, &second].map(|reached| reached.get(&slot).unwrap_or(&frame.values[slot]));
            frame.set(slot, if a == b { a.clone() } else { AbstractValue::Unknown });
        }
    }

    fn expression(&mut self, expression: &'m Expression, frame: &Frame) -> AbstractValue {
        let known = self.nested(4, |this| match expression {
            Expression::Bool(flag) => Some(AbstractValue::Flag(*flag)),
            Expression::Local(slot) => frame.values.get(*slot).cloned(),
            Expression::Global(name) => Some(AbstractValue::Global(name.clone())),
            Expression::Attribute(owner, name) => match this.expression(owner, frame) {
                AbstractValue::Layer(object, path) => this.attribute(object, &path, name),
                _ => None,
            },
            Expression::Call(callee, arguments) => this.call(callee, arguments, frame),
            Expression::Tuple(items) | Expression::List(items) => this.visit(items, frame),
            Expression::Dict(entries) => this.visit(entries.iter().flat_map(|(key, value)| [key, value]), frame),
            Expression::IsInstance(value, _) => this.visit([&**value], frame),
            _ => None,
        });
        known.flatten().unwrap_or(AbstractValue::Unknown)
    }

    fn visit(&mut self, expressions: impl IntoIterator<Item = &'m Expression>, frame: &Frame) -> Option<AbstractValue> {
        expressions.into_iter().for_each(|expression| _ = self.expression(expression, frame));
        None
    }

    fn attribute(&mut self, object: ItemId, path: &str, name: &str) -> Option<AbstractValue> {
        self.budget.record(16 + path.len() / 16, 0);
        let item = self.module.pickles.attribute(object, name)?;
        match self.module.pickles.items[item] {
            Item::Bool(true) if name == "training" => {
                self.reads_training = true;
                Some(AbstractValue::Flag(false))
            }
            Item::Bool(flag) => Some(AbstractValue::Flag(flag)),
            Item::Object { .. } => self
                .lease
                .grow(32 + path.len() + name.len())
                .ok()
                .map(|()| AbstractValue::Layer(item, child_path(path, name))),
            _ => None,
        }
    }

    fn call(&mut self, callee: &'m Callee, arguments: &'m Arguments, frame: &Frame) -> Option<AbstractValue> {
        let positional: Vec<AbstractValue> =
            arguments.positional.iter().map(|argument| self.expression(argument, frame)).collect();
        self.visit(arguments.keywords.iter().map(|(_, argument)| argument), frame);
        match callee {
            Callee::Operator(operator) => {
                if !self.operators.contains_key(&*operator.name) {
                    self.budget.record(0, self.path.len());
                }
                self.operators.entry(&operator.name).or_insert_with(|| OperatorUse {
                    name: operator.name.clone(),
                    supported: operator.builtin.is_some()
                        || operator.lowering.as_ref().is_some_and(|lowering| !lowering.needs_constants()),
                    location: self.module.location(&self.path).to_string(),
                });
                if let ("aten::__not__", [AbstractValue::Flag(flag)]) = (operator.name.as_str(), &positional[..]) {
                    return Some(AbstractValue::Flag(!flag));
                }
            }
            Callee::Method(receiver, name) => {
                let receiver = self.expression(receiver, frame);
                self.method(&receiver, name, positional);
            }
            Callee::Value(function) => {
                if let AbstractValue::Global(name) = self.expression(function, frame)
                    && let Some(Definition::Function(function)) = self.module.definitions.get(&*name)
                {
                    self.function(function, positional);
                }
            }
        }
        None
    }
}

fn assign(target: &Expression, value: AbstractValue, frame: &mut Frame) {
    match target {
        Expression::Local(slot) => frame.set(*slot, value),
        Expression::Tuple(targets) => targets.iter().for_each(|target| assign(target, AbstractValue::Unknown, frame)),
        _ => {}
    }
}
