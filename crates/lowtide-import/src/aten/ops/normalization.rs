//! Lowers batch, layer, group, instance and weight normalisation.

use lowtide_error::{Result, ensure};
use lowtide_ir::UnaryOp::{Rsqrt, Sqrt};
use lowtide_ir::{Builder, DType, NodeId, ReduceOp, ShapeText};

use crate::aten::call::Call;
use crate::aten::entry::{Entry, contiguous, general, out_of_place, pointwise};
use crate::aten::refusal::EXPORT_IN_EVAL_MODE;
use crate::aten::tensors::Value;
use crate::formula::widened;

pub(super) const OPERATORS: &[Entry] = &[
    out_of_place(
        "batch_norm",
        "input weight bias running_mean running_var training momentum eps cudnn_enabled",
        batch_norm,
    ),
    general(
        "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional",
        "input weight bias running_mean running_var training momentum eps",
        native_batch_norm,
    ),
    general("_native_batch_norm_legit", "input weight bias training momentum eps", native_batch_norm),
    general(
        "_native_batch_norm_legit_no_training",
        "input weight bias running_mean running_var momentum eps",
        native_batch_norm,
    ),
    out_of_place(
        "instance_norm",
        "input weight bias running_mean running_var training momentum eps cudnn_enabled",
        |c| {
            if !uses_input_statistics(c)? {
                return batch_norm(c);
            }
            let x = c.node("input")?;
            let channels = c.shape(x).get(1).copied().unwrap_or(0);
            group_norm(c, channels)
        },
    ),
    out_of_place("group_norm", "input num_groups weight=None bias=None eps=1e-5 cudnn_enabled=True", |c| {
        c.size("num_groups").and_then(|groups| group_norm(c, groups))
    }),
    general("native_group_norm", "input weight bias N C HxW group eps", |c| {
        let (x, groups) = (c.node("input")?, c.size("group")?);
        let y = group_norm(c, groups)?;
        let (batch, size) = (c.shape(x)[0], c.shape(x)[1..].iter().product::<usize>() / groups);
        let rows = c.builder().reshape(x, &[batch, groups, size])?;
        with_statistics(c, y, rows, &[2], false)
    }),
    contiguous("layer_norm", "input normalized_shape weight=None bias=None eps=1e-5 cudnn_enable=True", |c| {
        layer_norm(c, true)
    }),
    general("native_layer_norm", "input normalized_shape weight bias eps", |c| {
        let (x, y) = (c.node("input")?, layer_norm(c, true)?);
        let axes: Vec<usize> = (c.rank(x) - c.items("normalized_shape").len()..c.rank(x)).collect();
        with_statistics(c, y, x, &axes, true)
    }),
    out_of_place("rms_norm", "input normalized_shape weight=None eps=None", |c| layer_norm(c, false)),
    pointwise("_weight_norm", "v g dim=0", |c| {
        let (rank, kept) = (c.tensors.shape(c.tensor("v")?).len(), c.int("dim")?);
        let axes: Vec<usize> = (0..rank).filter(|&axis| axis as i64 != kept).collect();
        c.formula_of(c.promoted(&["v"]), ["v", "g"], |[v, g]| {
            v * (g / (v * v).reduce(ReduceOp::Sum, &axes).apply(Sqrt))
        })
    }),
];

/// Whether the layer normalises by its input's own statistics. That is refused if it also updates running statistics,
/// because a call must not change the model.
fn uses_input_statistics(c: &mut Call) -> Result<bool> {
    let training = c.flag("training")?;
    ensure!(
        !training || !c.has("running_mean"),
        Unsupported,
        "the model was saved in training mode, so it updates its statistics with every call. {EXPORT_IN_EVAL_MODE}"
    );
    Ok(training)
}

fn batch_norm(c: &mut Call) -> Result<NodeId> {
    let (x, epsilon) = (c.node("input")?, c.float("eps")?);
    if uses_input_statistics(c)? {
        let b = c.builder();
        let by_channel = b.transpose(x, 0, 1)?;
        let normal = b.normalize(by_channel, 1, epsilon, true)?;
        let normal = b.transpose(normal, 0, 1)?;
        return scale_and_shift(c, normal, |b, vector| b.along_axis(vector, x, 1));
    }
    let statistics = [c.node("running_mean")?, c.node("running_var")?];
    let affine = [c.optional("weight", Call::node)?, c.optional("bias", Call::node)?];
    c.builder().batch_norm(x, 1, statistics, affine, epsilon)
}

fn native_batch_norm(c: &mut Call) -> Result<Value> {
    let (x, y) = (c.node("input")?, batch_norm(c)?);
    if c.flag("training")? {
        let axes: Vec<usize> = (0..c.rank(x)).filter(|&axis| axis != 1).collect();
        return with_statistics(c, y, x, &axes, false);
    }
    let dtype = c.dtype(x);
    let nothing = c.builder().full(dtype, &[0], 0.0)?;
    Ok(c.tuple_result(&[y, nothing, nothing]))
}

fn group_norm(c: &mut Call, groups: usize) -> Result<NodeId> {
    let (x, epsilon) = (c.node("input")?, c.float("eps")?);
    let normal = c.builder().group_norm(x, groups, epsilon)?;
    scale_and_shift(c, normal, |b, vector| b.along_axis(vector, x, 1))
}

fn layer_norm(c: &mut Call, centered: bool) -> Result<NodeId> {
    let (x, trailing) = (c.node("input")?, c.sizes("normalized_shape")?);
    let shape = c.shape(x);
    ensure!(
        shape.ends_with(&trailing),
        Input,
        "the layer expects a shape that ends in {}, but was given {}",
        ShapeText(&trailing),
        ShapeText(&shape)
    );
    let machine_epsilon = if c.dtype(x) == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let epsilon = c.optional("eps", Call::float)?.unwrap_or(machine_epsilon);
    let normal = c.builder().normalize(x, shape.len() - trailing.len(), epsilon, centered)?;
    scale_and_shift(c, normal, |_, parameter| Ok(parameter))
}

/// Multiplies by the `weight` argument and adds `bias`. `align` reshapes each to broadcast against `x`.
fn scale_and_shift(c: &mut Call, x: NodeId, align: impl Fn(&mut Builder, NodeId) -> Result<NodeId>) -> Result<NodeId> {
    let dtype = c.dtype(x);
    let mut y = c.builder().cast(x, widened(dtype))?;
    for (name, op) in [("weight", lowtide_ir::BinaryOp::Mul), ("bias", lowtide_ir::BinaryOp::Add)] {
        if c.has(name) {
            let parameter = c.operand(name, widened(dtype))?;
            let parameter = align(c.builder(), parameter)?;
            y = c.builder().binary(op, y, parameter)?;
        }
    }
    c.builder().cast(y, dtype)
}

/// Returns `y` together with the mean and the reciprocal standard deviation of `x` over `axes`, as the `native_`
/// operators do.
fn with_statistics(c: &mut Call, y: NodeId, x: NodeId, axes: &[usize], keep_axes: bool) -> Result<Value> {
    let epsilon = c.float("eps")?;
    let mean = c.builder().reduce(ReduceOp::Mean, x, axes, true)?;
    let scale = c.formula(c.dtype(x), [x], |[x]| (x.then(|b, x| b.variance(x, axes, 0.0)) + epsilon).apply(Rsqrt))?;
    let dropped = if keep_axes { &[] } else { axes };
    let (mean, scale) = (c.builder().squeeze(mean, dropped)?, c.builder().squeeze(scale, dropped)?);
    Ok(c.tuple_result(&[y, mean, scale]))
}
