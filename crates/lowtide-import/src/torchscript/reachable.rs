//! Finds the operators that an entry point may reach, without knowing any input.
//!
//! It follows stored modules and known flags, so that code for training alone is not reported as missing.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::Module;
use super::attributes::child_path;
use super::pickle::{Item, ItemId};
use super::syntax::{Arguments, Callee, Definition, Expression, Function, Statement};
use crate::OperatorUse;

const MAX_DEPTH: usize = 300;
const MAX_STEPS: usize = 1 << 24;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Known {
    Nothing,
    Flag(bool),
    Layer(ItemId, Arc<str>),
    Global(Arc<str>),
}

pub(super) struct Reachable<'m> {
    module: &'m Module,
    pub operators: BTreeMap<&'m str, OperatorUse>,
    /// Some reachable code asks a module that was saved in training mode whether it is training.
    pub reads_training: bool,
    visited: HashSet<(*const Function, Vec<Known>)>,
    path: Arc<str>,
    depth: usize,
    steps: usize,
}

impl<'m> Reachable<'m> {
    pub fn from_entry(module: &'m Module) -> Self {
        let (operators, visited, path) = Default::default();
        let mut this = Self { module, operators, reads_training: false, visited, path, depth: 0, steps: 0 };
        let [before, after] = module.hooks();
        for name in before.iter().chain([&module.entry]).chain(&after) {
            this.method(&Known::Layer(module.root, "".into()), name, Vec::new());
        }
        this
    }

    /// Stops quietly at the limits: tracing reports such code.
    fn nested<T>(&mut self, cost: usize, visit: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.steps += cost;
        (self.depth < MAX_DEPTH && self.steps < MAX_STEPS).then(|| {
            self.depth += 1;
            let result = visit(self);
            self.depth -= 1;
            result
        })
    }

    fn method(&mut self, receiver: &Known, name: &str, mut arguments: Vec<Known>) {
        let module = self.module;
        arguments.insert(0, receiver.clone());
        if let Known::Layer(object, path) = receiver {
            let caller = std::mem::replace(&mut self.path, path.clone());
            module
                .class_of(*object)
                .ok()
                .and_then(|class| class.methods.get(name))
                .inspect(|method| self.function(method, arguments));
            self.path = caller;
            return;
        }
        // Any class may be meant. In order of name, so that the reported locations do not vary.
        for definition in module.definitions.values() {
            self.steps += 1;
            if let Definition::Class(class) = definition
                && let Some(method) = class.methods.get(name)
            {
                self.function(method, vec![]);
            }
        }
    }

    fn function(&mut self, function: &'m Function, mut arguments: Vec<Known>) {
        self.nested(1 + function.slots, |this| {
            if this.visited.insert((function, arguments.clone())) {
                arguments.resize(function.slots, Known::Nothing);
                this.block(&function.body, &mut arguments);
            }
        });
    }

    fn block(&mut self, block: &'m [Statement], frame: &mut [Known]) {
        for statement in block {
            self.nested(1, |this| this.statement(statement, frame));
        }
    }

    fn statement(&mut self, statement: &'m Statement, frame: &mut [Known]) {
        match statement {
            Statement::Assign(Expression::Tuple(targets), Expression::Tuple(sources))
                if targets.len() == sources.len() =>
            {
                let values: Vec<Known> = sources.iter().map(|source| self.expression(source, frame)).collect();
                targets.iter().zip(values).for_each(|(target, value)| assign(target, value, frame));
            }
            Statement::Assign(target, source) => assign(target, self.expression(source, frame), frame),
            Statement::Evaluate(expression) | Statement::Return(expression) => _ = self.expression(expression, frame),
            Statement::If(condition, then, otherwise) => match self.expression(condition, frame) {
                Known::Flag(flag) => self.block(if flag { then } else { otherwise }, frame),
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

    fn either(&mut self, first: &'m [Statement], second: &'m [Statement], frame: &mut [Known]) {
        self.steps += frame.len() / 4;
        let mut other = frame.to_vec();
        self.block(first, frame);
        self.block(second, &mut other);
        frame.iter_mut().zip(other).filter(|(a, b)| **a != *b).for_each(|(known, _)| *known = Known::Nothing);
    }

    fn expression(&mut self, expression: &'m Expression, frame: &[Known]) -> Known {
        let known = self.nested(1, |this| match expression {
            Expression::Bool(flag) => Some(Known::Flag(*flag)),
            Expression::Local(slot) => frame.get(*slot).cloned(),
            Expression::Global(name) => Some(Known::Global(name.clone())),
            Expression::Attribute(owner, name) => match this.expression(owner, frame) {
                Known::Layer(object, path) => this.attribute(object, &path, name),
                _ => None,
            },
            Expression::Call(callee, arguments) => this.call(callee, arguments, frame),
            Expression::Tuple(items) | Expression::List(items) => this.visit(items, frame),
            Expression::Dict(entries) => this.visit(entries.iter().flat_map(|(key, value)| [key, value]), frame),
            Expression::IsInstance(value, _) => this.visit([&**value], frame),
            _ => None,
        });
        known.flatten().unwrap_or(Known::Nothing)
    }

    fn visit(&mut self, expressions: impl IntoIterator<Item = &'m Expression>, frame: &[Known]) -> Option<Known> {
        expressions.into_iter().for_each(|expression| _ = self.expression(expression, frame));
        None
    }

    fn attribute(&mut self, object: ItemId, path: &str, name: &str) -> Option<Known> {
        self.steps += (self.module.pickles.attributes(object).len() + path.len()) / 16;
        let item = self.module.pickles.attribute(object, name)?;
        match self.module.pickles.items[item] {
            Item::Bool(true) if name == "training" => {
                self.reads_training = true;
                Some(Known::Flag(false))
            }
            Item::Bool(flag) => Some(Known::Flag(flag)),
            Item::Object { .. } => Some(Known::Layer(item, child_path(path, name))),
            _ => None,
        }
    }

    fn call(&mut self, callee: &'m Callee, arguments: &'m Arguments, frame: &[Known]) -> Option<Known> {
        let positional: Vec<Known> =
            arguments.positional.iter().map(|argument| self.expression(argument, frame)).collect();
        self.visit(arguments.keywords.iter().map(|(_, argument)| argument), frame);
        match callee {
            Callee::Operator(operator) => {
                self.operators.entry(&operator.name).or_insert_with(|| OperatorUse {
                    name: operator.name.clone(),
                    supported: operator.builtin.is_some()
                        || operator.lowering.as_ref().is_some_and(|lowering| !lowering.needs_constants()),
                    location: self.module.location(&self.path).to_string(),
                });
                if let ("aten::__not__", [Known::Flag(flag)]) = (operator.name.as_str(), &positional[..]) {
                    return Some(Known::Flag(!flag));
                }
            }
            Callee::Method(receiver, name) => {
                let receiver = self.expression(receiver, frame);
                self.method(&receiver, name, positional);
            }
            Callee::Value(function) => {
                if let Known::Global(name) = self.expression(function, frame)
                    && let Some(Definition::Function(function)) = self.module.definitions.get(&*name)
                {
                    self.function(function, positional);
                }
            }
        }
        None
    }
}

fn assign(target: &Expression, value: Known, frame: &mut [Known]) {
    match target {
        Expression::Local(slot) => frame[*slot] = value,
        Expression::Tuple(targets) => targets.iter().for_each(|target| assign(target, Known::Nothing, frame)),
        _ => {}
    }
}
