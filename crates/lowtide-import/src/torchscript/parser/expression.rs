//! Parses expressions. PyTorch prints all arithmetic as calls, so there is no operator precedence.

use lowtide_error::{Result, bail};

use super::{Parser, unexpected};
use crate::torchscript::lexer::{Token, unescape};
use crate::torchscript::syntax::{Arguments, Callee, Expression, Type};

impl Parser<'_> {
    /// Parses one expression, or several that form a tuple without brackets.
    pub(super) fn expression_list(&mut self) -> Result<Expression> {
        let first = self.expression()?;
        if self.peek(0) != Token::Symbol(b',') {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.accept(b',') && !matches!(self.peek(0), Token::Newline | Token::Symbol(b'=' | b')')) {
            items.push(self.expression()?);
        }
        items.shrink_to_fit();
        Ok(Expression::Tuple(items))
    }

    pub(super) fn expression(&mut self) -> Result<Expression> {
        self.nested(|parser| {
            let atom = parser.atom()?;
            parser.suffixes(atom)
        })
    }

    /// Parses the attributes, indices and calls after `base`. It recurses so that a long chain counts as nesting.
    fn suffixes(&mut self, base: Expression) -> Result<Expression> {
        let extended = if self.accept(b'.') {
            match (self.name()?, self.accept(b'(')) {
                ("tolist", true) => self.expect(b')').map(|()| self.operator_on("prim::tolist", vec![base]))?,
                (name, true) => Expression::Call(Callee::Method(Box::new(base), name.into()), self.arguments()?),
                (name, false) => Expression::Attribute(Box::new(base), name.into()),
            }
        } else if self.accept(b'[') {
            let index = self.expression()?;
            self.expect(b']')?;
            self.operator_on("aten::__getitem__", vec![base, index])
        } else if self.accept(b'(') {
            Expression::Call(Callee::Value(Box::new(base)), self.arguments()?)
        } else {
            return Ok(base);
        };
        self.nested(|parser| parser.suffixes(extended))
    }

    fn atom(&mut self) -> Result<Expression> {
        Ok(match self.advance() {
            Token::Number(digits) => self.number(digits, "")?,
            Token::Str(text) => Expression::Str(unescape(text).into()),
            Token::Symbol(b'-') => match self.advance() {
                Token::Number(digits) | Token::Name(digits @ ("inf" | "nan")) => self.number(digits, "-")?,
                other => return Err(unexpected(other)),
            },
            Token::Symbol(b'(') if self.accept(b')') => Expression::Tuple(Vec::new()),
            Token::Symbol(b'(') => {
                let inner = self.expression_list()?;
                self.expect(b')')?;
                inner
            }
            Token::Symbol(b'[') => Expression::List(self.separated(b']', Self::expression)?),
            Token::Symbol(b'{') => Expression::Dict(self.separated(b'}', |parser| {
                let key = parser.expression()?;
                parser.expect(b':')?;
                Ok((key, parser.expression()?))
            })?),
            Token::Name("None") => Expression::None,
            Token::Name("True") => Expression::Bool(true),
            Token::Name("False") => Expression::Bool(false),
            Token::Name(name) if self.locals.contains_key(name) => Expression::Local(self.slot(name)),
            Token::Name(name @ ("inf" | "nan")) => self.number(name, "")?,
            Token::Name(name @ ("torch" | "ops" | "CONSTANTS" | "__torch__"))
                if self.peek(0) == Token::Symbol(b'.') =>
            {
                let path = self.dotted(name)?;
                self.qualified(&path)?
            }
            Token::Name(name) if self.accept(b'(') => self.special_form(name)?,
            Token::Name(name) => Expression::Local(self.slot(name)),
            other => return Err(unexpected(other)),
        })
    }

    fn number(&mut self, digits: &str, sign: &str) -> Result<Expression> {
        if matches!(self.peek(0), Token::Symbol(b'+' | b'-')) {
            self.advance();
            self.advance();
            return Ok(self.operator_on("aten::complex", Vec::new()));
        }
        let text = format!("{sign}{digits}");
        let number = text.parse().map(Expression::Int).or_else(|_| text.parse().map(Expression::Float));
        number.map_err(|_| unexpected(Token::Number(digits)))
    }

    fn qualified(&mut self, path: &str) -> Result<Expression> {
        if let Some(index) = path.strip_prefix("CONSTANTS.c") {
            return index.parse().map(Expression::Constant).map_err(|_| unexpected(Token::Name(path)));
        }
        let name = match path.split_once('.') {
            Some(("torch", name)) => format!("aten::{name}"),
            Some(("ops", name)) => name.replacen('.', "::", 1),
            _ => return Ok(Expression::Global(path.into())),
        };
        self.expect(b'(')?;
        Ok(Expression::Call(self.operator(name), self.arguments()?))
    }

    /// Parses a call of one of Python's own functions, such as `getattr`, after its opening bracket.
    fn special_form(&mut self, name: &str) -> Result<Expression> {
        let form = match name {
            "annotate" | "unchecked_cast" => {
                let declared = self.declared_type()?;
                self.expect(b',')?;
                let value = self.expression()?;
                // This is how the implicit conversion of a tensor to a number is printed.
                match (name, declared.name.as_str()) {
                    ("annotate", "int") => self.operator_on("aten::Int", vec![value]),
                    ("annotate", "float") => self.operator_on("aten::Float", vec![value]),
                    ("annotate", "number") => self.operator_on("aten::ScalarImplicit", vec![value]),
                    _ => value,
                }
            }
            "uninitialized" => self.declared_type().map(|_| Expression::None)?,
            "getattr" => {
                let object = self.expression()?;
                self.expect(b',')?;
                Expression::Attribute(Box::new(object), self.string()?.into())
            }
            "isinstance" => {
                let value = self.expression()?;
                self.expect(b',')?;
                let types: Vec<Type> = if self.accept(b'(') {
                    self.separated(b')', Self::declared_type)?
                } else {
                    vec![self.declared_type()?]
                };
                Expression::IsInstance(Box::new(value), types)
            }
            // The forked function has already run, at its definition.
            "fork" => self.expression()?,
            _ => {
                let name = match name {
                    "int" => "aten::Int".to_owned(),
                    "float" => "aten::Float".to_owned(),
                    "bool" => "aten::Bool".to_owned(),
                    "print" => "prim::Print".to_owned(),
                    _ => format!("aten::{name}"),
                };
                return Ok(Expression::Call(self.operator(name), self.arguments()?));
            }
        };
        self.expect(b')').map(|()| form)
    }

    /// The arguments of a call, after its opening bracket.
    fn arguments(&mut self) -> Result<Arguments> {
        let mut arguments = Arguments::default();
        self.separated(b')', |parser| {
            if let (Token::Name(name), Token::Symbol(b'=')) = (parser.peek(0), parser.peek(1)) {
                parser.advance();
                parser.advance();
                arguments.keywords.push((name.into(), parser.expression()?));
            } else if arguments.keywords.is_empty() {
                arguments.positional.push(parser.expression()?);
            } else {
                bail!(Model, "a positional argument follows a keyword in the code");
            }
            Ok(())
        })?;
        arguments.positional.shrink_to_fit();
        arguments.keywords.shrink_to_fit();
        Ok(arguments)
    }

    fn operator(&mut self, name: String) -> Callee {
        Callee::Operator(self.shared.operators.find(name, self.budget))
    }

    fn operator_on(&mut self, name: &str, positional: Vec<Expression>) -> Expression {
        Expression::Call(self.operator(name.to_owned()), Arguments { positional, keywords: Vec::new() })
    }
}
