//! Lowers the TensorFlow operators that read elements by index.

use lowtide_error::{Result, ensure};
use lowtide_ir::{BinaryOp, DType, NodeId, resolve_axis};

use super::call::Call;
use super::slices::unstack;
use super::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Gather", |c| gather(c, Some(0))),
    one("GatherV2", |c| gather(c, Some(c.axis(2, c.input(0)?)?))).static_inputs(&[2]),
    one("ResourceGather", |c| gather(c, None)),
    one("GatherNd", gather_points),
    one("ResourceGatherNd", gather_points),
    one("OneHot", one_hot).static_inputs(&[1]),
];

/// Gathers along `axis`, or by default along the first axis after the batch axes.
fn gather(c: &mut Call, axis: Option<usize>) -> Result<NodeId> {
    let [data, indices] = c.first()?;
    let (shape, index_shape) = (c.shape(data), c.shape(indices));
    let batch = match c.node.int_or("batch_dims", 0)? {
        0 => return c.builder.gather(data, indices, axis.unwrap_or(0), false),
        from_end @ ..0 => resolve_axis(from_end, index_shape.len())?,
        batch => batch as usize,
    };
    // `tf.gather` passes axis 0 when it was given none.
    let axis = axis.filter(|&axis| axis > 0).unwrap_or(batch);
    ensure!(
        (batch..shape.len()).contains(&axis) && index_shape.starts_with(&shape[..batch]),
        Input,
        "{} and {} do not share {batch} batch axes before axis {axis}",
        c.builder.ty(data),
        c.builder.ty(indices)
    );
    let spread = [&index_shape[..batch], &vec![1; axis - batch], &index_shape[batch..]].concat();
    let leading = (0..axis).map(|leading| c.positions(shape[leading], leading, spread.len()));
    let mut coordinates = leading.collect::<Result<Vec<_>>>()?;
    coordinates.push(c.builder.reshape(indices, &spread)?);
    c.builder.gather_points(data, &coordinates, false)
}

fn gather_points(c: &mut Call) -> Result<NodeId> {
    let policy = c.node.text_or("bad_indices_policy", "")?;
    ensure!(matches!(policy, "" | "DEFAULT" | "ERROR"), Unsupported, "bad_indices_policy {policy} is not supported");
    let [data, indices] = c.first()?;
    let last = resolve_axis(-1, c.builder.rank(indices))?;
    match &unstack(c, indices, last)?[..] {
        [] => c.builder.broadcast(data, &[&c.shape(indices)[..last], &c.shape(data)].concat()),
        coordinates => c.builder.gather_points(data, coordinates, false),
    }
}

fn one_hot(c: &mut Call) -> Result<NodeId> {
    let indices = c.builder.cast(c.input(0)?, DType::I64)?;
    let rank = c.builder.rank(indices) + 1;
    let axis = resolve_axis(c.node.int_or("axis", -1)?, rank)?;
    let (indices, classes) = (c.builder.unsqueeze(indices, axis)?, c.positions(c.size(1)?, axis, rank)?);
    let is_hot = c.builder.binary(BinaryOp::Equal, indices, classes)?;
    c.builder.select(is_hot, c.input(2)?, c.input(3)?)
}
