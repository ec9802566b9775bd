//! The syntax tree of the Python subset that PyTorch prints into a TorchScript archive.

use std::collections::HashMap;
use std::sync::Arc;

use lowtide_ir::Budget;

use super::builtins::Builtin;
use crate::aten::{Binding, Catalogue};
use crate::heap_size::{HeapSize, heap_size};

/// An index into a function's local variables.
pub(super) type Slot = usize;

pub(super) struct Function {
    pub parameters: Vec<FunctionParameter>,
    pub returns: Type,
    pub body: Vec<Statement>,
    /// How many variables there are. Parameters come first.
    pub slots: usize,
}

pub(super) struct FunctionParameter {
    pub name: String,
    pub declared: Type,
    pub default: Option<Expression>,
}

#[derive(Default)]
pub(super) struct Class {
    /// `Module`, `NamedTuple`, `Enum`, `ModuleInterface`, or nothing.
    pub base: String,
    /// The fields of a named tuple, in order.
    pub fields: Vec<(String, Type)>,
    /// `Final` attributes, enum members and lists of hooks.
    pub constants: HashMap<String, Expression>,
    pub methods: HashMap<String, Arc<Function>>,
}

pub(super) enum Definition {
    Function(Arc<Function>),
    Class(Arc<Class>),
}

/// A type annotation, such as `Dict[str, Tensor]`.
#[derive(Clone, Debug, Default)]
pub(super) struct Type {
    pub name: String,
    pub arguments: Vec<Type>,
}

impl std::fmt::Display for Type {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)?;
        if !self.arguments.is_empty() {
            write!(f, "[{}]", self.arguments.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))?;
        }
        Ok(())
    }
}

pub(super) enum Statement {
    /// `a = ...`, `a.b = ...` or, with a tuple as the target, `a, b = ...`.
    Assign(Expression, Expression),
    Evaluate(Expression),
    Return(Expression),
    If(Expression, Vec<Statement>, Vec<Statement>),
    /// `for i in range(count)`, the only form that PyTorch prints.
    For(Slot, Expression, Vec<Statement>),
    While(Expression, Vec<Statement>),
    With(Expression, Option<Slot>, Vec<Statement>),
    /// The body of a `torch.jit.fork`, which runs at once. The variable receives its result.
    Fork(Slot, Vec<Statement>),
}

pub(super) enum Expression {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(Arc<str>),
    Local(Slot),
    /// An item of `constants.pkl`, written as `CONSTANTS.c3`.
    Constant(usize),
    /// A class, function or enum member under `__torch__`.
    Global(Arc<str>),
    Attribute(Box<Expression>, Box<str>),
    Tuple(Vec<Expression>),
    List(Vec<Expression>),
    Dict(Vec<(Expression, Expression)>),
    IsInstance(Box<Expression>, Vec<Type>),
    Call(Callee, Arguments),
}

pub(super) enum Callee {
    Operator(Arc<Operator>),
    Method(Box<Expression>, Box<str>),
    /// A function or class, named directly or held in a variable.
    Value(Box<Expression>),
}

/// An operator, looked up once for each model.
pub(super) struct Operator {
    /// The qualified name, such as `aten::conv2d`.
    pub name: String,
    /// Its overloads for numbers, strings and containers.
    pub builtin: Option<Builtin>,
    /// Its overloads for tensors.
    pub lowering: Option<Binding>,
}

/// The operators that a model's code has named so far.
pub(super) struct Operators {
    catalogue: Catalogue,
    found: HashMap<String, Arc<Operator>>,
}

impl Operators {
    pub fn new() -> Self {
        Self { catalogue: Catalogue::new(), found: HashMap::new() }
    }

    pub fn find(&mut self, name: String, budget: &Budget) -> Arc<Operator> {
        let operator = self.found.entry(name).or_insert_with_key(|name| {
            budget.record(128, 384 + 2 * name.len());
            Arc::new(Operator { name: name.clone(), builtin: Builtin::find(name), lowering: self.catalogue.find(name) })
        });
        operator.clone()
    }
}

#[derive(Default)]
pub(super) struct Arguments {
    pub positional: Vec<Expression>,
    pub keywords: Vec<(Box<str>, Expression)>,
}

heap_size! {
    Function { parameters, returns, body }
    FunctionParameter { name, declared, default }
    Class { base, fields, constants, methods }
    Type { name, arguments }
    Operator { name, lowering }
    Arguments { positional, keywords }
}

impl HeapSize for Definition {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Function(function) => function.heap_bytes(),
            Self::Class(class) => class.heap_bytes(),
        }
    }
}

impl HeapSize for Statement {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Assign(target, value) => target.heap_bytes() + value.heap_bytes(),
            Self::Evaluate(value) | Self::Return(value) => value.heap_bytes(),
            Self::If(condition, then, otherwise) => condition.heap_bytes() + then.heap_bytes() + otherwise.heap_bytes(),
            Self::For(_, head, body) | Self::While(head, body) | Self::With(head, _, body) => {
                head.heap_bytes() + body.heap_bytes()
            }
            Self::Fork(_, body) => body.heap_bytes(),
        }
    }
}

impl HeapSize for Expression {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::None | Self::Bool(_) | Self::Int(_) | Self::Float(_) | Self::Local(_) | Self::Constant(_) => 0,
            Self::Str(text) | Self::Global(text) => text.heap_bytes(),
            Self::Attribute(owner, name) => owner.heap_bytes() + name.heap_bytes(),
            Self::Tuple(items) | Self::List(items) => items.heap_bytes(),
            Self::Dict(entries) => entries.heap_bytes(),
            Self::IsInstance(value, types) => value.heap_bytes() + types.heap_bytes(),
            Self::Call(callee, arguments) => callee.heap_bytes() + arguments.heap_bytes(),
        }
    }
}

impl HeapSize for Callee {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Operator(operator) => operator.heap_bytes(),
            Self::Method(owner, name) => owner.heap_bytes() + name.heap_bytes(),
            Self::Value(value) => value.heap_bytes(),
        }
    }
}
