//! Lowers ONNX's classification losses.

use lowtide_error::Result;
use lowtide_ir::{Builder, DType, NodeId, ReduceOp, UnaryOp};

use super::common::{full_like, keep_where, not_equal};
use crate::onnx::call::Call;
use crate::onnx::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", |b, c| likelihood_loss(b, c, c.input(0)?))
        .attributes("ignore_index reduction")
        .widened(),
    many("SoftmaxCrossEntropyLoss", cross_entropy_loss).attributes("ignore_index reduction").widened(),
];

fn cross_entropy_loss(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let log_probabilities = b.softmax(c.input(0)?, 1, true)?;
    Ok(vec![likelihood_loss(b, c, log_probabilities)?, log_probabilities])
}

fn likelihood_loss(b: &mut Builder, c: &Call, log_probabilities: NodeId) -> Result<NodeId> {
    let labels = b.cast(c.input(1)?, DType::I64)?;
    let counts = match c.maybe_int("ignore_index")? {
        Some(ignored) => not_equal(b, labels, ignored)?,
        None => full_like(b, labels, DType::Bool, true)?,
    };
    let labels = keep_where(b, counts, labels, 0i64)?;
    let indices = b.unsqueeze(labels, 1)?;
    let picked = b.gather_elements(log_probabilities, indices, 1, false)?;
    let picked = b.squeeze(picked, &[1])?;
    let weights = match c.optional(2)? {
        Some(weights) => b.gather(weights, labels, 0, false)?,
        None => b.scalar(b.dtype(picked), 1.0),
    };
    let weighted = b.mul(picked, weights)?;
    let losses = b.unary(UnaryOp::Neg, weighted)?;
    let mut total = |terms: NodeId, reduces: bool| {
        let counted = keep_where(b, counts, terms, 0.0)?;
        b.reduce(ReduceOp::Sum, counted, &(0..b.rank(counted)).filter(|_| reduces).collect::<Vec<_>>(), false)
    };
    let (reduces, averages) =
        c.choice("reduction", &[("mean", (true, true)), ("sum", (true, false)), ("none", (false, false))])?;
    let (loss, weight) = (total(losses, reduces)?, total(weights, reduces)?);
    if averages { b.div(loss, weight) } else { Ok(loss) }
}
