//! Lowers TensorFlow's elementwise arithmetic, comparisons and activations.

use lowtide_error::{Result, ensure};
use lowtide_ir::{BinaryOp as B, DType, NodeId, UnaryOp as U, broadcast_shapes};

use super::call::Call;
use super::{Lowering, Operator, one, operator};
use crate::selection::extremes;
use crate::{formula, functions};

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
    unary("Sign", U::Sign),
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
    unary("Erfc", U::Erfc),
    unary("Sigmoid", U::Sigmoid),
    one("Cast", cast),
    one("Pow", power),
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
    one("Elu", |c| formula::map(c.builder, c.input(0)?, |x| functions::elu(x, 1.0, 1.0))),
    one("Selu", |c| formula::map(c.builder, c.input(0)?, functions::selu)),
    one("Softplus", |c| formula::map(c.builder, c.input(0)?, functions::softplus)),
    one("Softsign", |c| formula::map(c.builder, c.input(0)?, functions::softsign)),
    one("Tan", |c| formula::map(c.builder, c.input(0)?, functions::tan)),
    one("Asin", |c| formula::map(c.builder, c.input(0)?, functions::asin)),
    one("Acos", |c| formula::map(c.builder, c.input(0)?, functions::acos)),
    one("Sinh", |c| formula::map(c.builder, c.input(0)?, functions::sinh)),
    one("Cosh", |c| formula::map(c.builder, c.input(0)?, functions::cosh)),
    one("Atanh", |c| formula::map(c.builder, c.input(0)?, functions::atanh)),
    one("Atan", |c| c.builder.binary(B::Atan2, c.input(0)?, 1.0)),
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
    let mut x = functions::replace_out_of_range(c.builder, x, to)?;
    // From i32 to a narrower type, TensorFlow's vector code saturates where the other frameworks wrap.
    if from.is_float() && to.is_integer() && to.size() < 4 {
        let [lowest, highest] = extremes(to);
        x = c.builder.clamp(x, lowest, highest)?;
    }
    c.builder.cast(x, to)
}

fn power(c: &mut Call) -> Result<NodeId> {
    let [base, exponent] = c.first()?;
    if c.builder.dtype(exponent).is_integer() {
        let zero = c.number_like(exponent, 0.0);
        let is_natural = c.builder.binary(B::LessEqual, zero, exponent)?;
        c.check(is_natural, "an integer is raised to a negative power")?;
    }
    c.builder.binary(B::Pow, base, exponent)
}

/// Applies the rounding `op` to floats, and leaves integers unchanged.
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

/// Applies `op` to input 0 and `second`, but gives zero wherever input `guard` is zero. If the guard is input 0, its
/// zero keeps its sign.
fn zero_where_zero(c: &mut Call, guard: usize, op: B, second: NodeId) -> Result<NodeId> {
    let is_zero = c.builder.binary(B::Equal, c.input(guard)?, 0.0)?;
    let zero = if guard == 0 { c.input(0)? } else { c.number_like(second, 0.0) };
    let result = c.builder.binary(op, c.input(0)?, second)?;
    c.builder.select(is_zero, zero, result)
}

fn reciprocal(c: &mut Call) -> Result<NodeId> {
    let one = c.number_like(c.input(0)?, 1.0);
    c.builder.div(one, c.input(0)?)
}

fn equal(c: &mut Call) -> Result<NodeId> {
    let [a, b] = c.first()?;
    let fit = broadcast_shapes(c.builder.shape(a), c.builder.shape(b)).is_ok();
    if !fit && !c.node.flag_or("incompatible_shape_error", true)? {
        return Ok(c.builder.scalar(DType::Bool, false));
    }
    c.builder.binary(B::Equal, a, b)
}

/// Lowers the old `Select`, where a vector of conditions chooses along the first axis instead of broadcasting.
fn select_rows(c: &mut Call) -> Result<NodeId> {
    let [mut condition, if_true, if_false] = c.first()?;
    if c.builder.rank(condition) == 1 {
        condition = c.builder.along_axis(condition, if_true, 0)?;
    }
    c.builder.select(condition, if_true, if_false)
}
