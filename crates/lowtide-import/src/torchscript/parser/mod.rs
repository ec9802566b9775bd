//! A recursive-descent parser for the classes, functions and statements of one TorchScript source file.
//!
//! Variables are resolved to slots, and operators to their implementations, so that the interpreter need not look them
//! up by name. Expressions are parsed in [`expression`].

mod expression;

use std::collections::HashMap;
use std::sync::Arc;

use lowtide_error::{Error, Result, ensure, error};
use lowtide_ir::{Budget, fingerprint};

use super::lexer::{MAX_NAME_BYTES, Token, tokenize, unescape};
use super::syntax::{Class, Definition, Expression, Function, FunctionParameter, Operators, Slot, Statement, Type};

/// How deeply blocks and brackets may nest. This bounds the stack of every walk over the syntax tree.
const MAX_NESTING: usize = 150;

/// The state that is shared while all source files of one model are parsed.
pub(super) struct Shared {
    pub operators: Operators,
    /// The methods by a hash of their tokens, so that equal ones are stored once. PyTorch writes a class again for each
    /// layer that differs in a constant.
    methods: HashMap<u128, Arc<Function>>,
}

impl Shared {
    pub fn new() -> Self {
        Self { operators: Operators::new(), methods: HashMap::new() }
    }
}

/// Parses a source file, and returns its definitions by their unqualified names.
pub(super) fn parse(source: &str, shared: &mut Shared, budget: &Budget) -> Result<Vec<(String, Definition)>> {
    // This covers the names and strings that are copied out of the source.
    budget.hold(source.len())?;
    let (tokens, _lease) = tokenize(source, budget)?;
    let mut parser = Parser { tokens, at: 0, nesting: 0, locals: HashMap::new(), shared, budget };
    let mut definitions = Vec::new();
    loop {
        match parser.advance() {
            Token::End => return Ok(definitions),
            Token::Name("def") => definitions.push((parser.name()?.into(), Definition::Function(parser.function()?))),
            Token::Name("class") => definitions.push((parser.name()?.into(), Definition::Class(parser.class()?))),
            Token::Name("import" | "op_version_set") => parser.skip_line(),
            other => return Err(unexpected(other)),
        }
    }
}

fn unexpected(token: Token<'_>) -> Error {
    match token {
        Token::Name(text) | Token::Number(text) | Token::Str(text) => error!(Model, "unexpected `{text}` in the code"),
        Token::Symbol(symbol) => error!(Model, "unexpected `{}` in the code", symbol.escape_ascii()),
        _ => error!(Model, "unexpected end of a line or block in the code"),
    }
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    at: usize,
    nesting: usize,
    /// The variables of the function being parsed.
    locals: HashMap<&'a str, Slot>,
    shared: &'a mut Shared,
    budget: &'a Budget,
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> Token<'a> {
        self.tokens.get(self.at + ahead).copied().unwrap_or(Token::End)
    }

    fn advance(&mut self) -> Token<'a> {
        let token = self.peek(0);
        self.at += 1;
        token
    }

    fn accept_token(&mut self, token: Token<'_>) -> bool {
        let found = self.peek(0) == token;
        self.at += usize::from(found);
        found
    }

    fn expect_token(&mut self, token: Token<'_>) -> Result<()> {
        if self.accept_token(token) { Ok(()) } else { Err(unexpected(self.peek(0))) }
    }

    fn accept(&mut self, symbol: u8) -> bool {
        self.accept_token(Token::Symbol(symbol))
    }

    fn expect(&mut self, symbol: u8) -> Result<()> {
        self.expect_token(Token::Symbol(symbol))
    }

    fn name(&mut self) -> Result<&'a str> {
        match self.advance() {
            Token::Name(name) => Ok(name),
            other => Err(unexpected(other)),
        }
    }

    fn string(&mut self) -> Result<String> {
        match self.advance() {
            Token::Str(text) => Ok(unescape(text)),
            other => Err(unexpected(other)),
        }
    }

    /// Parses the `.name` parts that follow `first`, and returns the whole dotted name.
    fn dotted(&mut self, first: &str) -> Result<String> {
        let mut path = first.to_owned();
        while self.accept(b'.') {
            path.push('.');
            path.push_str(self.name()?);
            ensure!(path.len() <= MAX_NAME_BYTES, Unsupported, "a name passes the limit of {MAX_NAME_BYTES} bytes");
        }
        Ok(path)
    }

    /// Parses items separated by commas, up to and including `close`.
    fn separated<T>(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(close) {
            items.push(item(self)?);
            if !self.accept(b',') {
                self.expect(close)?;
                break;
            }
        }
        items.shrink_to_fit();
        Ok(items)
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        ensure!(self.nesting < MAX_NESTING, Unsupported, "the code nests more than {MAX_NESTING} levels deep");
        // Every statement, expression and suffix comes through here.
        self.budget.charge(8, size_of::<Expression>() + 16)?;
        self.nesting += 1;
        let parsed = parse(self);
        self.nesting -= 1;
        parsed
    }

    fn slot(&mut self, name: &'a str) -> Slot {
        let next = self.locals.len();
        *self.locals.entry(name).or_insert(next)
    }

    fn declared_type(&mut self) -> Result<Type> {
        self.budget.charge(8, size_of::<Type>() + 48)?;
        if self.accept(b'(') {
            // The argument of `Tuple[()]`.
            return self.expect(b')').map(|()| Type::default());
        }
        let first = self.name()?;
        let name = self.dotted(first)?;
        let mut arguments = Vec::new();
        if self.accept(b'[') {
            arguments = self.nested(|parser| parser.separated(b']', Self::declared_type))?;
            arguments.retain(|argument| !argument.name.is_empty());
        }
        Ok(Type { name, arguments })
    }

    fn skip_line(&mut self) {
        while !matches!(self.advance(), Token::Newline | Token::End) {}
    }

    fn open_block(&mut self) -> Result<()> {
        self.expect(b':')?;
        self.expect_token(Token::Newline)?;
        self.expect_token(Token::Indent)
    }

    fn class(&mut self) -> Result<Arc<Class>> {
        self.budget.charge(64, 1024)?;
        let mut class = Class::default();
        if self.accept(b'(') {
            class.base = self.name()?.to_owned();
            self.expect(b')')?;
        }
        self.open_block()?;
        while !self.accept_token(Token::Dedent) {
            match self.name()? {
                "def" => _ = class.methods.insert(self.name()?.to_owned(), self.method()?),
                "pass" | "__annotations__" | "__parameters__" | "__buffers__" => self.skip_line(),
                name => {
                    if self.accept(b':') {
                        let before = self.budget.spent().bytes;
                        self.budget.charge(16, 128)?;
                        let declared = self.declared_type()?;
                        if class.base == "NamedTuple" {
                            class.fields.push((name.to_owned(), declared));
                        } else {
                            self.budget.release(self.budget.spent().bytes - before);
                        }
                    }
                    if self.accept(b'=') {
                        self.budget.charge(16, 160)?;
                        class.constants.insert(name.to_owned(), self.expression()?);
                    }
                    self.expect_token(Token::Newline)?;
                }
            }
        }
        Ok(Arc::new(class))
    }

    /// Parses a method. It is shared with any earlier one that differs only in the type of `self`, which nothing reads.
    fn method(&mut self) -> Result<Arc<Function>> {
        let (start, before) = (self.at, self.budget.spent().bytes);
        let method = self.function()?;
        let tokens = &self.tokens[start..self.at.min(self.tokens.len())];
        let is_in_type = |token: &&Token| matches!(token, Token::Name(_) | Token::Symbol(b'.' | b':'));
        let (receiver, rest) = tokens.split_at(2);
        self.budget.spend(4 * tokens.len())?;
        let key = fingerprint(&(receiver, &rest[rest.iter().take_while(is_in_type).count()..]));
        let shared = self.shared.methods.entry(key).or_insert_with(|| method.clone());
        if !Arc::ptr_eq(shared, &method) {
            self.budget.release(self.budget.spent().bytes - before);
        }
        Ok(shared.clone())
    }

    fn function(&mut self) -> Result<Arc<Function>> {
        self.budget.charge(64, 512)?;
        self.locals = HashMap::new();
        self.expect(b'(')?;
        let mut parameters = Vec::new();
        self.separated(b')', |parser| {
            if !parser.accept(b'*') {
                parser.budget.charge(32, 512)?;
                let name = parser.name()?;
                ensure!(parser.slot(name) == parameters.len(), Model, "the parameter `{name}` is declared twice");
                let declared = if parser.accept(b':') { parser.declared_type()? } else { Type::default() };
                let default = if parser.accept(b'=') { Some(parser.expression()?) } else { None };
                parameters.push(FunctionParameter { name: name.to_owned(), declared, default });
            }
            Ok(())
        })?;
        let returns = if self.accept(b'-') && self.accept(b'>') { self.declared_type()? } else { Type::default() };
        let body = self.block()?;
        parameters.shrink_to_fit();
        Ok(Arc::new(Function { parameters, returns, body, slots: self.locals.len() }))
    }

    fn block(&mut self) -> Result<Vec<Statement>> {
        self.open_block()?;
        let mut statements = Vec::new();
        while !self.accept_token(Token::Dedent) {
            statements.extend(self.nested(Self::statement)?);
        }
        statements.shrink_to_fit();
        Ok(statements)
    }

    fn statement(&mut self) -> Result<Option<Statement>> {
        let keyword = self.advance();
        Ok(Some(match keyword {
            Token::Name("pass") => return self.expect_token(Token::Newline).map(|()| None),
            Token::Name("if") => {
                let (condition, then) = (self.expression()?, self.block()?);
                let otherwise = if self.accept_token(Token::Name("else")) { self.block()? } else { Vec::new() };
                Statement::If(condition, then, otherwise)
            }
            Token::Name("while") => Statement::While(self.expression()?, self.block()?),
            Token::Name("for") => {
                let counter = self.name()?;
                self.expect_token(Token::Name("in"))?;
                self.expect_token(Token::Name("range"))?;
                Statement::For(self.slot(counter), self.expression()?, self.block()?)
            }
            Token::Name("with") => {
                let manager = self.expression()?;
                let name = if self.accept_token(Token::Name("as")) { Some(self.name()?) } else { None };
                Statement::With(manager, name.map(|name| self.slot(name)), self.block()?)
            }
            Token::Name("def") => {
                let name = self.name()?;
                self.expect(b'(')?;
                self.expect(b')')?;
                Statement::Fork(self.slot(name), self.block()?)
            }
            _ => {
                self.at -= usize::from(keyword != Token::Name("return"));
                let statement = match keyword {
                    Token::Name("return") => Statement::Return(self.expression_list()?),
                    _ => self.assignment()?,
                };
                self.expect_token(Token::Newline)?;
                statement
            }
        }))
    }

    fn assignment(&mut self) -> Result<Statement> {
        let first: Expression = self.expression_list()?;
        if self.accept(b':') {
            self.declared_type()?;
        }
        Ok(if self.accept(b'=') {
            Statement::Assign(first, self.expression_list()?)
        } else {
            Statement::Evaluate(first)
        })
    }
}
