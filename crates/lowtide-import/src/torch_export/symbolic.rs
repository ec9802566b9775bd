//! Evaluates the expressions over sizes that torch.export saves as text.
//!
//! Dimensions are written in SymPy's notation, as `Mul(Integer(2), Symbol('s0', integer=True))`. Guards are written in
//! Python's, as `L['x'].size()[1] % 2 == 0`. Both are Python expressions, so one recursive-descent evaluator serves.

use lowtide_ir::Scalar;

use crate::aten::number;

const MAX_NESTING: usize = 256;

/// The infix operators by precedence, lowest first. Within a level, `<=` comes before its prefix `<`, and so on.
const LEVELS: [&[(&str, &str)]; 6] = [
    &[("or ", "or_")],
    &[("and ", "and_")],
    &[("==", "eq"), ("!=", "ne"), ("<=", "le"), (">=", "ge"), ("<", "lt"), (">", "gt")],
    &[("+", "add"), ("-", "sub")],
    &[("*", "mul"), ("//", "floordiv"), ("/", "truediv"), ("%", "mod")],
    &[("**", "python_pow")],
];
const COMPARISON: usize = 2;

/// Evaluates `text`, where `lookup` gives the values of symbols and of the inputs' sizes. It returns `None` for
/// anything that it does not understand.
pub(super) fn evaluate(text: &str, lookup: &dyn Fn(&str) -> Option<i64>) -> Option<Scalar> {
    let mut evaluator = Evaluator { rest: text, lookup, nesting: 0 };
    evaluator.infix(0).filter(|_| evaluator.rest.trim().is_empty())
}

/// The first symbol in a dimension.
pub(super) fn symbol(text: &str) -> Option<&str> {
    text.split_once("Symbol('")?.1.split('\'').next()
}

fn apply(name: &str, operands: &[Scalar]) -> Option<Scalar> {
    number::find(name)?(operands)?.ok()
}

struct Evaluator<'a> {
    rest: &'a str,
    lookup: &'a dyn Fn(&str) -> Option<i64>,
    nesting: usize,
}

impl<'a> Evaluator<'a> {
    fn accept(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, mut keep: impl FnMut(char) -> bool) -> &'a str {
        let text = self.rest.trim_start();
        let taken;
        (taken, self.rest) = text.split_at(text.find(|letter| !keep(letter)).unwrap_or(text.len()));
        taken
    }

    fn infix(&mut self, level: usize) -> Option<Scalar> {
        let Some(operators) = LEVELS.get(level) else { return self.atom() };
        let (mut left, mut holds) = (self.infix(level + 1)?, None);
        while let Some((_, name)) = operators.iter().find(|(spelling, _)| self.accept(spelling)) {
            let right = self.infix(level + 1)?;
            let result = apply(name, &[left, right])?;
            // Comparisons chain: `2 <= n <= 8`.
            if level == COMPARISON {
                (left, holds) = (right, Some(holds.unwrap_or(true) && result.to_bool()));
            } else {
                left = result;
            }
        }
        Some(holds.map_or(left, Scalar::Bool))
    }

    fn nested(&mut self, level: usize) -> Option<Scalar> {
        self.nesting += LEVELS.len() / 2;
        let value = if self.nesting < MAX_NESTING { self.infix(level) } else { None };
        self.nesting -= LEVELS.len() / 2;
        value
    }

    fn atom(&mut self) -> Option<Scalar> {
        if self.accept("(") {
            return self.nested(0).filter(|_| self.accept(")"));
        }
        if self.accept("-") {
            return apply("neg", &[self.nested(LEVELS.len() - 1)?]);
        }
        if self.accept("not ") {
            return apply("__not__", &[self.nested(COMPARISON)?]);
        }
        if self.rest.trim_start().starts_with("L[") {
            return self.input_property();
        }
        let word = self.take_while(|letter| letter.is_ascii_alphanumeric() || letter == '_' || letter == '.');
        if !self.accept("(") {
            let number = word.parse().map(Scalar::Int).or(word.parse().map(Scalar::Float)).ok();
            return number.or_else(|| word.to_lowercase().parse().map(Scalar::Bool).ok());
        }
        if word == "Symbol" {
            let name = self.take_while(|letter| letter != ')').split('\'').nth(1)?;
            return (self.lookup)(name).map(Scalar::Int).filter(|_| self.accept(")"));
        }
        let mut operands = vec![self.nested(0)?];
        while self.accept(",") {
            operands.push(self.nested(0)?);
        }
        call(word, &operands).filter(|_| self.accept(")"))
    }

    /// Evaluates a reference to an input, such as `L['x'].size()[1]`.
    fn input_property(&mut self) -> Option<Scalar> {
        let (mut open, mut quoted) = (0, false);
        let path = self.take_while(|letter| {
            quoted ^= letter == '\'';
            let closes_outer = letter == ')' && open == 0;
            open += i32::from(letter == '(') - i32::from(letter == ')');
            quoted || (!closes_outer && (letter.is_ascii_alphanumeric() || "_.[]()'".contains(letter)))
        });
        (self.lookup)(path).map(Scalar::Int)
    }
}

fn call(function: &str, operands: &[Scalar]) -> Option<Scalar> {
    let name = match function.rsplit('.').next()? {
        "Integer" => "pos",
        "Add" => "add",
        "Mul" => "mul",
        "FloorDiv" => "floordiv",
        "Mod" | "PythonMod" => "mod",
        "int" => "Int",
        "float" => "Float",
        other => other,
    };
    match operands {
        [_] => apply(name, operands),
        _ => operands[1..].iter().try_fold(operands[0], |total, &next| apply(name, &[total, next])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_python() {
        let lookup = |name: &str| matches!(name, "s0" | "L['a b'][0].size()[1]").then_some(7);
        let cases = [
            ("Add(Mul(Integer(2), Symbol('s0', positive=True, integer=True)), Integer(-1))", Some(Scalar::Int(13))),
            ("(1 + (((-1) + L['a b'][0].size()[1]) // 2)) != 1", Some(Scalar::Bool(true))),
            ("2 <= L['a b'][0].size()[1] <= 6", Some(Scalar::Bool(false))),
            ("not 1 > 2 and 3*2**2 % 5 == 2 or False", Some(Scalar::Bool(true))),
            ("max(1, math.floor(-7 / 2), -2**2)", Some(Scalar::Int(1))),
            ("L['other'].size()[0] == 1", None),
            ("1 // 0", None),
            ("1 if 2 else 3", None),
        ];
        for (text, expected) in cases {
            assert_eq!(evaluate(text, &lookup), expected, "{text}");
        }
        assert_eq!(evaluate(&"(".repeat(100_000), &lookup), None);
    }
}
