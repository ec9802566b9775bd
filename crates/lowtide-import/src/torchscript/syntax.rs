//! The syntax tree of the Python subset that PyTorch prints into a TorchScript archive.

use std::collections::HashMap;
use std::sync::Arc;

use crate::aten::Binding;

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
    /// Declared attributes, in order.
    pub fields: Vec<(String, Type)>,
    /// `Final` attributes, enum members and lists of hooks.
    pub constants: HashMap<String, Expression>,
    pub methods: HashMap<String, Arc<Function>>,
}

pub(super) enum Definition {
    Function(Arc<Function>),
    Class(Arc<Class>),
}

/// Such as `Dict[str, Tensor]`.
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
    /// The body of a `torch.jit.fork`, run at once. The variable receives its result.
    Fork(Slot, Vec<Statement>),
}

pub(super) enum Expression {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(Arc<str>),
    Local(Slot),
    /// `CONSTANTS.c3`.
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

/// An operator, looked up once for each source file.
pub(super) struct Operator {
    /// Such as `aten::conv2d`.
    pub name: String,
    /// Its meaning for numbers, strings and containers, and for a tensor's shape.
    pub builtin: Option<super::builtins::Builtin>,
    /// Its meaning for tensors.
    pub lowering: Option<Binding>,
}

#[derive(Default)]
pub(super) struct Arguments {
    pub positional: Vec<Expression>,
    pub keywords: Vec<(Box<str>, Expression)>,
}
