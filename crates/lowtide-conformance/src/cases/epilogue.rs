//! Cases for epilogues: the bias, batch norm, residual and activation that follow a convolution or a linear layer, and
//! that the compiler may fuse into it.

use lowtide_error::Result;
use lowtide_ir::{BinaryOp, NodeId, PoolKind, ReduceOp, Span, UnaryOp};

use super::{Cases, window};
use crate::case::Net;

/// Adds an activation to a tensor, given the tensor's channel axis.
type Activation = fn(&mut Net, NodeId, usize) -> Result<NodeId>;

/// Every activation that an epilogue can apply, with its name.
pub const ACTIVATIONS: [(&str, Activation); 12] = [
    ("none", |_, x, _| Ok(x)),
    ("relu", |net, x, _| net.unary(UnaryOp::Relu, x)),
    ("clamp", |net, x, _| net.clamp(x, -0.5, 1.5)),
    ("leaky_relu", |net, x, _| net.binary(BinaryOp::PRelu, x, 0.1)),
    ("prelu", |net, x, axis| {
        let slopes = net.per_channel(x, axis, -0.5, 1.5)?;
        net.binary(BinaryOp::PRelu, x, slopes)
    }),
    ("sigmoid", |net, x, _| net.unary(UnaryOp::Sigmoid, x)),
    ("tanh", |net, x, _| net.unary(UnaryOp::Tanh, x)),
    ("silu", |net, x, _| net.unary(UnaryOp::Silu, x)),
    ("gelu", |net, x, _| net.unary(UnaryOp::Gelu, x)),
    ("gelu_tanh", |net, x, _| net.unary(UnaryOp::GeluTanh, x)),
    ("hard_sigmoid", |net, x, _| net.unary(UnaryOp::HardSigmoid, x)),
    ("hard_swish", |net, x, _| net.unary(UnaryOp::HardSwish, x)),
];

/// Adds a layer on a new input, and returns its result and its channel axis. Back ends have separate epilogue code for
/// each kind of layer below.
type Layer = fn(&mut Net) -> Result<(NodeId, usize)>;

const LAYERS: [(&str, Layer); 4] = [
    ("conv", |net| {
        let x = net.floats(&[2, 8, 5, 6]);
        Ok((net.same_conv(x, 35, 3)?, 1))
    }),
    ("depthwise", |net| {
        let x = net.floats(&[1, 24, 5, 6]);
        Ok((net.conv_layer(x, 24, &[window(3, 1, 1); 2], 24)?, 1))
    }),
    ("linear", |net| {
        let x = net.floats(&[2, 9, 32]);
        Ok((net.linear(x, 64)?, 2))
    }),
    ("one_long_row", |net| {
        let x = net.floats(&[1, 1024]);
        Ok((net.linear(x, 21)?, 1))
    }),
];

pub fn add(cases: &mut Cases) {
    for (name, activate) in ACTIVATIONS {
        for (layer_name, layer) in LAYERS {
            cases.many(format!("epilogue/{layer_name}_{name}"), move |net| {
                let (residual, axis) = layer(net)?;
                let (before, after) = (layer(net)?.0, layer(net)?.0);
                let (before, after) = (net.batch_normed(before, axis)?, net.biased(after, axis)?);
                let (sum, active) = (net.add(before, residual)?, activate(net, after, axis)?);
                Ok(vec![activate(net, sum, axis)?, net.add(residual, active)?])
            });
        }
        cases.one(format!("epilogue/{name}_passes_nan_and_large_values"), move |net| {
            let large = (40..60).map(|at| (at, if at % 2 == 0 { 100.0 } else { -100.0 }));
            let x = net.floats_with(&[9, 20], large.chain([(25, f64::NAN)]));
            let y = net.linear(x, 19)?;
            activate(net, y, 1)
        });
    }
    add_near_misses(cases);
    add_blocks(cases);
}

/// Adds patterns that resemble an epilogue, but would give wrong results if they were fused naively.
fn add_near_misses(cases: &mut Cases) {
    cases.many("epilogue/residual_from_an_input", |net| {
        let (x, other) = (net.floats(&[2, 16, 6, 6]), net.floats(&[2, 6, 6, 16]));
        let (first, second) = (net.same_conv(x, 16, 3)?, net.same_conv(x, 16, 1)?);
        let other = net.permute(other, &[0, 3, 1, 2])?;
        Ok(vec![net.add(first, x)?, net.add(other, second)?])
    });
    cases.many("epilogue/residuals_that_broadcast_or_are_reversed", |net| {
        let x = net.floats(&[2, 8, 4, 4]);
        let residuals = [net.floats(&[2, 8, 1, 1]), net.floats(&[4]), net.parameters(&[8, 4, 4], -1.0, 1.0)?];
        let reversed = net.flip(x, 3)?;
        let add = |residual| net.same_conv(x, 8, 3).and_then(|y| net.add(y, residual));
        residuals.into_iter().chain([reversed]).map(add).collect()
    });
    cases.many("epilogue/vectors_along_other_axes", |net| {
        let x = net.floats(&[6, 6, 6, 6]);
        [0, 2, 3].into_iter().map(|axis| net.same_conv(x, 6, 3).and_then(|y| net.batch_normed(y, axis))).collect()
    });
    cases.many("epilogue/steps_out_of_order", |net| {
        let x = net.floats(&[1, 8, 5, 5]);
        let [a, b, c] = [net.same_conv(x, 8, 3)?, net.same_conv(x, 8, 3)?, net.same_conv(x, 8, 3)?];
        let (active, sum, bias) = (net.unary(UnaryOp::Relu, a)?, net.add(b, x)?, net.per_channel(c, 1, -1.0, 1.0)?);
        Ok(vec![net.batch_normed(active, 1)?, net.batch_normed(sum, 1)?, net.sub(bias, c)?])
    });
    cases.many("epilogue/result_used_twice", |net| {
        let x = net.floats(&[1, 8, 5, 5]);
        let (a, b) = (net.same_conv(x, 8, 3)?, net.same_conv(x, 8, 3)?);
        let gate = net.unary(UnaryOp::Sigmoid, a)?;
        Ok(vec![net.mul(a, gate)?, net.add(b, b)?])
    });
    cases.one("epilogue/batch_norm_before_padding", |net| {
        let x = net.floats(&[1, 8, 6, 6]);
        let x = net.batch_normed(x, 1)?;
        net.same_conv(x, 16, 3)
    });
    cases.many("epilogue/concat_of_convolutions", |net| {
        let x = net.floats(&[2, 8, 6, 6]);
        let mut branches = vec![x];
        for (outputs, size) in [(5, 1), (16, 3), (3, 5)] {
            let branch = net.same_conv(x, outputs, size)?;
            branches.push(net.unary(UnaryOp::Relu, branch)?);
        }
        branches.push(net.pool(x, PoolKind::Max, &[window(3, 1, 1); 2], false)?);
        let (joined, rows) = (net.concat(&branches, 1)?, net.concat(&[branches[4], x], 2)?);
        Ok(vec![net.same_conv(joined, 9, 3)?, net.same_conv(branches[2], 4, 3)?, rows])
    });
}

/// Adds the building blocks of well-known networks.
fn add_blocks(cases: &mut Cases) {
    cases.one("block/dense", |net| {
        let x = net.floats(&[1, 8, 6, 6]);
        (0..3).try_fold(x, |x, _| {
            let normed = net.batch_normed(x, 1)?;
            let grown = net.same_conv(normed, 12, 3)?;
            net.concat(&[x, grown], 1)
        })
    });
    cases.one("block/squeeze_and_excite", |net| {
        let x = net.floats(&[2, 8, 7, 7]);
        let wide = net.same_conv(x, 40, 1)?;
        let mean = net.reduce(ReduceOp::Mean, wide, &[2, 3], true)?;
        let narrow = net.same_conv(mean, 10, 1)?;
        let gate = net.same_conv(narrow, 40, 1)?;
        let gate = net.unary(UnaryOp::HardSigmoid, gate)?;
        let gated = net.mul(gate, wide)?;
        let y = net.same_conv(gated, 8, 1)?;
        net.add(y, x)
    });
    cases.one("block/channels_last_through_permutes", |net| {
        let x = net.floats(&[2, 24, 7, 7]);
        let mixed = net.conv_layer(x, 24, &[window(7, 1, 3); 2], 24)?;
        let pixels = net.permute(mixed, &[0, 2, 3, 1])?;
        let pixels = net.biased(pixels, 3)?;
        let normed = net.normalize(pixels, 3, 1e-6, true)?;
        let wide = net.linear(normed, 96)?;
        let wide = net.unary(UnaryOp::Gelu, wide)?;
        let narrow = net.linear(wide, 24)?;
        let planes = net.permute(narrow, &[0, 3, 1, 2])?;
        let scaled = net.batch_normed(planes, 1)?;
        net.add(x, scaled)
    });
    cases.one("block/flatten_into_linear", |net| {
        let x = net.floats(&[3, 4, 7, 7]);
        let y = net.same_conv(x, 32, 3)?;
        let flat = net.reshape(y, &[3, 32 * 49])?;
        let features = net.linear(flat, 40)?;
        net.batch_normed(features, 1)
    });
    cases.one("block/gated_recurrence", |net| {
        let (steps, state) = (net.floats(&[4, 2, 12]), net.floats(&[1, 2, 16]));
        let (projected, weights) = (net.linear(steps, 32)?, net.weights(&[16, 32], 16)?);
        let mut states = vec![state];
        for step in 0..4 {
            let (input, carried) = (net.slice(projected, 0, Span::new(step, 1))?, net.matmul(states[step], weights)?);
            let gates = net.add(input, carried)?;
            let (gate, value) = (net.slice(gates, 2, Span::new(0, 16))?, net.slice(gates, 2, Span::new(16, 16))?);
            let (gate, value) = (net.unary(UnaryOp::Sigmoid, gate)?, net.unary(UnaryOp::Tanh, value)?);
            states.push(net.mul(gate, value)?);
        }
        net.concat(&states[1..], 0)
    });
}
