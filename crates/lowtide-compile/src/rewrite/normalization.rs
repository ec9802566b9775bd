//! Recognises layer, group, instance and RMS norms that an exporter wrote out in reductions, and replaces each by
//! [`Op::Normalize`].
//!
//! Each helper matches one part of the formula, from the division inwards to the mean of squares.

use lowtide_error::Result;
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, Op, ReduceOp, UnaryOp, inverse_permutation};

use super::{binary, either_way, number, operand_of};

/// A match for `sqrt(mean(deviation²) + epsilon)`, with the mean taken over `axes`.
struct Spread {
    deviation: NodeId,
    axes: Vec<usize>,
    epsilon: f64,
}

/// Replaces a norm that is written as `deviation / spread` or `deviation * (scale / spread)`.
pub fn recognise(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    let divided =
        binary(builder, id, BinaryOp::Div).and_then(|[x, divisor]| Some((x, (spread(builder, divisor)?, None))));
    let multiplied =
        either_way(builder, id, BinaryOp::Mul).filter_map(|[x, factor]| Some((x, over_spread(builder, factor)?)));
    match divided.into_iter().chain(multiplied).find(|(x, (spread, _))| *x == spread.deviation) {
        Some((x, (spread, scale))) if builder.shape(id) == builder.shape(x) => normalize(builder, &spread, scale, None),
        _ => Ok(None),
    }
}

/// Replaces a norm that is written as `x * factor + (bias - mean * factor)` with `factor = scale / spread`, as
/// TensorFlow does.
pub fn recognise_distributed(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    let candidates = either_way(builder, id, BinaryOp::Add).flat_map(|[product, shift]| {
        either_way(builder, product, BinaryOp::Mul).map(move |[x, factor]| (x, factor, shift))
    });
    let found = candidates.into_iter().find_map(|(x, factor, shift)| {
        let (spread, scale) = over_spread(builder, factor)?;
        let (_, mean) = centring(builder, spread.deviation, &spread.axes).filter(|(source, _)| *source == x)?;
        let negate = Op::Unary(UnaryOp::Neg);
        let is_moved_mean = |id| either_way(builder, id, BinaryOp::Mul).any(|pair| pair == [mean, factor]);
        let is_negated = |id| {
            operand_of(builder, id, &negate).is_some_and(is_moved_mean)
                || either_way(builder, id, BinaryOp::Mul)
                    .any(|[a, b]| b == factor && operand_of(builder, a, &negate) == Some(mean))
        };
        let subtracted = binary(builder, shift, BinaryOp::Sub).filter(|[_, term]| is_moved_mean(*term));
        let added = either_way(builder, shift, BinaryOp::Add).find(|[_, term]| is_negated(*term));
        let bias = subtracted.or(added).map(|[bias, _]| bias);
        (bias.is_some() || is_negated(shift)).then_some((spread, scale, bias))
    });
    found.map_or(Ok(None), |(spread, scale, bias)| normalize(builder, &spread, scale, bias))
}

fn normalize(
    builder: &mut Builder,
    spread: &Spread,
    scale: Option<NodeId>,
    bias: Option<NodeId>,
) -> Result<Option<NodeId>> {
    let (x, centered) =
        centring(builder, spread.deviation, &spread.axes).map_or((spread.deviation, false), |(x, _)| (x, true));
    if builder.dtype(x) != DType::F32 {
        return Ok(None);
    }
    let mut result = if let [axis] = spread.axes[..] {
        builder.normalize_axis(x, axis, spread.epsilon, centered)?
    } else {
        let kept = (0..builder.rank(x)).filter(|axis| !spread.axes.contains(axis));
        let order: Vec<usize> = kept.chain(spread.axes.iter().copied()).collect();
        let rows = builder.permute(x, &order)?;
        let rows = builder.normalize(rows, order.len() - spread.axes.len(), spread.epsilon, centered)?;
        builder.permute(rows, &inverse_permutation(&order))?
    };
    for (op, vector) in [(BinaryOp::Mul, scale), (BinaryOp::Add, bias)] {
        result = vector.map_or(Ok(result), |vector| builder.binary(op, result, vector))?;
    }
    Ok(Some(result))
}

/// Matches `scale / spread` or `1 / spread`, and returns the spread and any scale.
fn over_spread(builder: &Builder, id: NodeId) -> Option<(Spread, Option<NodeId>)> {
    let scaled = either_way(builder, id, BinaryOp::Mul).map(|[inverse, scale]| (inverse, Some(scale)));
    scaled.chain([(id, None)]).find_map(|(inverse, scale)| Some((inverse_spread(builder, inverse)?, scale)))
}

/// Returns `(x, mean)` if `deviation` is `x - mean(x)` over `axes`.
fn centring(builder: &Builder, deviation: NodeId, axes: &[usize]) -> Option<(NodeId, NodeId)> {
    let [x, mean] = binary(builder, deviation, BinaryOp::Sub)?;
    (operand_of(builder, mean, &Op::Reduce { op: ReduceOp::Mean, axes: axes.to_vec() })? == x).then_some((x, mean))
}

fn spread(builder: &Builder, id: NodeId) -> Option<Spread> {
    under_root(builder, operand_of(builder, id, &Op::Unary(UnaryOp::Sqrt)).or_else(|| base_of_power(builder, id, 0.5))?)
}

fn inverse_spread(builder: &Builder, id: NodeId) -> Option<Spread> {
    if let Some([one, divisor]) = binary(builder, id, BinaryOp::Div) {
        return spread(builder, divisor).filter(|_| number(builder, one) == Some(1.0));
    }
    under_root(
        builder,
        operand_of(builder, id, &Op::Unary(UnaryOp::Rsqrt)).or_else(|| base_of_power(builder, id, -0.5))?,
    )
}

fn base_of_power(builder: &Builder, id: NodeId, exponent: f64) -> Option<NodeId> {
    binary(builder, id, BinaryOp::Pow)
        .filter(|[_, power]| number(builder, *power) == Some(exponent))
        .map(|[base, _]| base)
}

/// Matches `mean(deviation²) + epsilon`.
fn under_root(builder: &Builder, id: NodeId) -> Option<Spread> {
    either_way(builder, id, BinaryOp::Add).find_map(|[variance, epsilon]| {
        let (deviation, axes) = mean_square(builder, variance).or_else(|| scaled_variance(builder, variance))?;
        let epsilon = number(builder, epsilon).filter(|_| builder.shape(id) == builder.shape(variance))?;
        Some(Spread { deviation, axes: axes.to_vec(), epsilon })
    })
}

/// Returns `(x, axes)` if `id` is `mean(x²)` over those axes.
fn mean_square(builder: &Builder, id: NodeId) -> Option<(NodeId, &[usize])> {
    let Op::Reduce { op: ReduceOp::Mean, axes } = &builder.node(id).op else { return None };
    let [x, again] = binary(builder, builder.node(id).operands[0], BinaryOp::Mul)?;
    (x == again).then_some((x, axes))
}

/// Like [`mean_square`], but matches what [`Builder::variance`] builds for a deviation `x`, which is
/// `mean(((x - mean(x)) / unit)²) * unit * unit`.
fn scaled_variance(builder: &Builder, id: NodeId) -> Option<(NodeId, &[usize])> {
    let [halfway, unit] = binary(builder, id, BinaryOp::Mul)?;
    let [variance, again] = binary(builder, halfway, BinaryOp::Mul)?;
    let (scaled, axes) = mean_square(builder, variance)?;
    let [corrected, divisor] = binary(builder, scaled, BinaryOp::Div)?;
    let (deviation, _) = centring(builder, corrected, axes)?;
    let cancels = [again, divisor] == [unit; 2] && builder.shape(unit) == builder.shape(variance);
    (cancels && centring(builder, deviation, axes).is_some()).then_some((deviation, axes))
}
