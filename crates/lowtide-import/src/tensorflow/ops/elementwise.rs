//! Arithmetic, comparisons and activations.

use lowtide_ir::{BinaryOp as B, DType, NodeId, Op, Result, UnaryOp as U, broadcast_shapes, ensure};

use super::{Call, Lowering, Operator, one, operator};

const fn unary(name: &'static str, op: U) -> Operator {
    operator(name, Lowering::Unary(op))
}

const fn binary(name: &'static str, op: B) -> Operator {
    operator(name, Lowering::Binary(op))
}

pub(super) const OPERATORS: &[Operator] = &[
    binary("AddV2", B::Add),
    binary("Add", B::Add),
    binary("Sub", B::Sub),
    binary("Mul", B::Mul),
    binary("RealDiv", B::Div),
    binary("Div", B::Div),
    binary("Mod", B::Rem),
    binary("TruncateMod", B::Rem),
    binary("Pow", B::Pow),
    binary("Atan2", B::Atan2),
    binary("Minimum", B::Min),
    binary("Maximum", B::Max),
    binary("Less", B::Less),
    binary("LessEqual", B::LessEqual),
    binary("LogicalAnd", B::And),
    binary("LogicalOr", B::Or),
    binary("BitwiseAnd", B::And),
    binary("BitwiseOr", B::Or),
    binary("BitwiseXor", B::Xor),
    unary("Neg", U::Neg),
    unary("Abs", U::Abs),
    unary("Relu", U::Relu),
    unary("LogicalNot", U::Not),
    unary("Invert", U::Not),
    unary("Floor", U::Floor),
    unary("Ceil", U::Ceil),
    unary("Rint", U::Round),
    unary("Sqrt", U::Sqrt),
    unary("Rsqrt", U::Rsqrt),
    unary("Exp", U::Exp),
    unary("Expm1", U::Expm1),
    unary("Log", U::Log),
    unary("Log1p", U::Log1p),
    unary("Sin", U::Sin),
    unary("Cos", U::Cos),
    unary("Tanh", U::Tanh),
    unary("Erf", U::Erf),
    unary("Sigmoid", U::Sigmoid),
    one("Cast", cast),
    one("Round", |c| rounded(c, U::Round, c.input(0)?)),
    one("TruncateDiv", |c| c.builder.div(c.input(0)?, c.input(1)?).and_then(|x| rounded(c, U::Trunc, x))),
    one("FloorDiv", floor_div),
    one("FloorMod", |c| c.builder.floor_rem(c.input(0)?, c.input(1)?)),
    one("DivNoNan", |c| zero_where_zero(c, 1, B::Div, c.input(1)?)),
    one("MulNoNan", |c| zero_where_zero(c, 1, B::Mul, c.input(1)?)),
    one("Xdivy", |c| zero_where_zero(c, 0, B::Div, c.input(1)?)),
    one("Xlogy", |c| c.builder.unary(U::Log, c.input(1)?).and_then(|y| zero_where_zero(c, 0, B::Mul, y))),
    one("Xlog1py", |c| c.builder.unary(U::Log1p, c.input(1)?).and_then(|y| zero_where_zero(c, 0, B::Mul, y))),
    one("AddN", |c| c.all()?[1..].iter().try_fold(c.input(0)?, |sum, &x| c.builder.add(sum, x))),
    one("Square", |c| c.builder.mul(c.input(0)?, c.input(0)?)),
    one("SquaredDifference", |c| c.builder.sub(c.input(0)?, c.input(1)?).and_then(|x| c.builder.mul(x, x))),
    one("Reciprocal", reciprocal),
    one("Inv", reciprocal),
    one("Sign", sign),
    one("Greater", |c| c.builder.binary(B::Less, c.input(1)?, c.input(0)?)),
    one("GreaterEqual", |c| c.builder.binary(B::LessEqual, c.input(1)?, c.input(0)?)),
    one("Equal", equal),
    one("NotEqual", |c| equal(c).and_then(|x| c.builder.unary(U::Not, x))),
    one("IsNan", |c| c.builder.binary(B::Equal, c.input(0)?, c.input(0)?).and_then(|x| c.builder.unary(U::Not, x))),
    one("IsInf", |c| c.builder.unary(U::Abs, c.input(0)?).and_then(|x| c.builder.binary(B::Equal, x, f64::INFINITY))),
    one("IsFinite", |c| c.builder.unary(U::Abs, c.input(0)?).and_then(|x| c.builder.binary(B::Less, x, f64::INFINITY))),
    one("Select", select_rows),
    one("SelectV2", |c| c.builder.select(c.input(0)?, c.input(1)?, c.input(2)?)),
    one("ClipByValue", |c| {
        let lowered = c.builder.binary(B::Min, c.input(0)?, c.input(2)?)?;
        c.builder.binary(B::Max, lowered, c.input(1)?)
    }),
    one("Relu6", |c| c.builder.clamp(c.input(0)?, 0.0, 6.0)),
    one("LeakyRelu", |c| c.builder.binary(B::PRelu, c.input(0)?, c.node.float_or("alpha", 0.2)?)),
    one("Elu", |c| elu(c, 1.0)),
    one("Selu", |c| elu(c, 1.673_263_242_354_377).and_then(|x| c.builder.mul(x, 1.050_700_987_355_48))),
    one("Softplus", softplus),
    one("Softsign", |c| {
        let magnitude = c.builder.unary(U::Abs, c.input(0)?)?;
        let divisor = c.builder.add(magnitude, 1.0)?;
        c.builder.div(c.input(0)?, divisor)
    }),
    one("Erfc", erfc),
    one("Tan", |c| {
        let (sine, cosine) = (c.builder.unary(U::Sin, c.input(0)?)?, c.builder.unary(U::Cos, c.input(0)?)?);
        c.builder.div(sine, cosine)
    }),
    one("Atan", |c| c.builder.binary(B::Atan2, c.input(0)?, 1.0)),
    one("Asin", |c| other_side(c).and_then(|side| c.builder.binary(B::Atan2, c.input(0)?, side))),
    one("Acos", |c| other_side(c).and_then(|side| c.builder.binary(B::Atan2, side, c.input(0)?))),
    one("Sinh", |c| half_of_both_signs(c, U::Expm1, B::Sub)),
    one("Cosh", |c| half_of_both_signs(c, U::Exp, B::Add)),
    one("Atanh", |c| half_of_both_signs(c, U::Log1p, B::Sub)),
];

fn cast(c: &mut Call) -> Result<NodeId> {
    let (x, to) = (c.input(0)?, c.node.data_type("DstT")?.dtype()?);
    let from = c.builder.dtype(x);
    let drops_bits = from.is_float() && to.is_float() && from != to && to.size() <= from.size();
    ensure!(
        !(drops_bits && c.node.flag("Truncate")?),
        Unsupported,
        "a cast that truncates {from} to {to} is not supported"
    );
    c.builder.cast(x, to)
}

/// Integers are already round.
fn rounded(c: &mut Call, op: U, x: NodeId) -> Result<NodeId> {
    if c.builder.dtype(x).is_float() { c.builder.unary(op, x) } else { Ok(x) }
}

/// Unlike Python, TensorFlow rounds a quotient of floats before it takes the floor.
fn floor_div(c: &mut Call) -> Result<NodeId> {
    let [a, b] = c.first()?;
    if !c.builder.dtype(a).is_float() {
        return c.builder.floor_div(a, b);
    }
    let quotient = c.builder.div(a, b)?;
    c.builder.unary(U::Floor, quotient)
}

/// `op` on input 0 and `second`, but zero wherever input `guard` is.
fn zero_where_zero(c: &mut Call, guard: usize, op: B, second: NodeId) -> Result<NodeId> {
    let is_zero = c.builder.binary(B::Equal, c.input(guard)?, 0.0)?;
    let (zero, result) = (c.number_like(second, 0.0), c.builder.binary(op, c.input(0)?, second)?);
    c.builder.select(is_zero, zero, result)
}

fn reciprocal(c: &mut Call) -> Result<NodeId> {
    let one = c.number_like(c.input(0)?, 1.0);
    c.builder.div(one, c.input(0)?)
}

/// The sign of NaN is NaN.
fn sign(c: &mut Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let (is_number, sign) = (c.builder.binary(B::Equal, x, x)?, c.builder.unary(U::Sign, x)?);
    c.builder.select(is_number, sign, x)
}

fn equal(c: &mut Call) -> Result<NodeId> {
    let [a, b] = c.first()?;
    let fit = broadcast_shapes(c.builder.shape(a), c.builder.shape(b)).is_ok();
    if !fit && !c.node.flag_or("incompatible_shape_error", true)? {
        return Ok(c.builder.scalar(DType::Bool, false));
    }
    c.builder.binary(B::Equal, a, b)
}

/// A vector of conditions chooses along the first axis.
fn select_rows(c: &mut Call) -> Result<NodeId> {
    let [mut condition, if_true, if_false] = c.first()?;
    if c.builder.rank(condition) == 1 {
        condition = c.builder.along_axis(condition, if_true, 0)?;
    }
    c.builder.select(condition, if_true, if_false)
}

fn elu(c: &mut Call, alpha: f64) -> Result<NodeId> {
    let x = c.input(0)?;
    let (is_negative, curve) = (c.builder.binary(B::Less, x, 0.0)?, c.builder.unary(U::Expm1, x)?);
    let curve = c.builder.mul(curve, alpha)?;
    c.builder.select(is_negative, curve, x)
}

/// `relu(x) + log1p(exp(-|x|))`, which cannot overflow.
fn softplus(c: &mut Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let bend = [U::Abs, U::Neg, U::Exp, U::Log1p].into_iter().try_fold(x, |x, op| c.builder.unary(op, x))?;
    let ramp = c.builder.unary(U::Relu, x)?;
    c.builder.add(ramp, bend)
}

/// `1 + erf(-x)`. GELU is exported as `erfc(-y * c)`; cancelling the signs leaves its usual spelling.
fn erfc(c: &mut Call) -> Result<NodeId> {
    let x = c.input(0)?;
    let node = c.builder.node(x).clone();
    let negated = node.operands.first().map(|&first| c.builder.node(first));
    let opposite = match (&node.op, negated) {
        (Op::Binary(op @ (B::Mul | B::Div)), Some(negated)) if negated.op == Op::Unary(U::Neg) => {
            c.builder.binary(*op, negated.operands[0], node.operands[1])?
        }
        _ => c.builder.unary(U::Neg, x)?,
    };
    let erf = c.builder.unary(U::Erf, opposite)?;
    c.builder.add(erf, 1.0)
}

/// `sqrt(1 - x²)`, factored so that it stays accurate near ±1.
fn other_side(c: &mut Call) -> Result<NodeId> {
    let (x, one) = (c.input(0)?, c.number_like(c.input(0)?, 1.0));
    let (below, above) = (c.builder.sub(one, x)?, c.builder.add(one, x)?);
    let product = c.builder.mul(below, above)?;
    c.builder.unary(U::Sqrt, product)
}

/// `(f(x) ∘ f(-x)) / 2`.
fn half_of_both_signs(c: &mut Call, f: U, combine: B) -> Result<NodeId> {
    let (x, opposite) = (c.input(0)?, c.builder.unary(U::Neg, c.input(0)?)?);
    let (first, second) = (c.builder.unary(f, x)?, c.builder.unary(f, opposite)?);
    let both = c.builder.binary(combine, first, second)?;
    c.builder.mul(both, 0.5)
}
