//! Folds explicit padding into the window of the convolution or pooling after it, so that the padded tensor is never
//! stored.

use lowtide_error::Result;
use lowtide_ir::{Builder, NodeId, Op, PadMode, PoolKind, UnaryOp, WindowAxis};

/// Moves padding after a permute or an inserted axis, which brings it next to its convolution.
pub fn move_past_view(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    let node = builder.node(id).clone();
    let (&[padded], None) = (&node.operands[..], &node.constant) else { return Ok(None) };
    let Op::Pad { amounts, value } = builder.node(padded).op.clone() else { return Ok(None) };
    let (x, mut amounts) = (builder.node(padded).operands[0], amounts);
    let x = match (&node.op, builder.shape(padded)) {
        (Op::Permute(axes), _) => {
            amounts = axes.iter().map(|&axis| amounts[axis]).collect();
            builder.permute(x, axes)?
        }
        // This is the reshape by which a 1-D convolution becomes a 2-D one.
        (Op::Reshape, &[batch, channels, length]) if node.ty.shape == [batch, channels, 1, length] => {
            amounts.insert(2, [0, 0]);
            builder.unsqueeze(x, 2)?
        }
        _ => return Ok(None),
    };
    let amounts: Vec<_> = amounts.iter().map(|sides| sides.map(|side| side as i64)).collect();
    builder.pad(x, &amounts, PadMode::Constant(value)).map(Some)
}

/// Adds a `Pad` of the spatial axes to the padding of the window that reads it, where that gives the same result.
pub fn fold_into_window(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    let node = builder.node(id);
    let (Op::Conv { window, .. } | Op::Pool { window, .. }) = node.op else { return Ok(None) };
    let padded = builder.node(node.operands[0]);
    let Op::Pad { amounts, value } = &padded.op else { return Ok(None) };
    let (&[[0, 0], [0, 0], rows, columns], x, value) = (&amounts[..], padded.operands[0], value.to_f64()) else {
        return Ok(None);
    };
    let widen = |axis: WindowAxis, by: [usize; 2]| WindowAxis {
        padding: [0, 1].map(|side| axis.padding[side] + by[side]),
        ..axis
    };
    let window = [widen(window[0], rows), widen(window[1], columns)];
    let same_count = |axis: usize| window[axis].count(builder.shape(x)[axis + 2], false) == Ok(node.ty.shape[axis + 2]);
    // After a ReLU, padding with zeros cannot change a maximum, provided that every window also covers some of the
    // input.
    let covers_input =
        window.iter().all(|axis| axis.dilation == 1 && axis.padding.iter().all(|&side| side < axis.size));
    let is_rectified = || builder.behind_views(x).op == Op::Unary(UnaryOp::Relu);
    let never_largest = value == f64::NEG_INFINITY || (value == 0.0 && covers_input && is_rectified());
    match node.op {
        _ if !(same_count(0) && same_count(1)) => Ok(None),
        Op::Conv { groups, summation, .. } if value == 0.0 => {
            builder.conv_with(x, node.operands[1], &window, groups, summation).map(Some)
        }
        Op::Pool { kind: PoolKind::Max, .. } if never_largest => {
            builder.pool(x, PoolKind::Max, &window, false).map(Some)
        }
        _ => Ok(None),
    }
}
