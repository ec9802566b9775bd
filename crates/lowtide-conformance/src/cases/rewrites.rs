//! Cases for the compiler's rewrites, made of layers that are written out in primitive operators, as exporters write
//! them.
//!
//! The reference evaluator computes them as written, so a wrong rewrite shows as a wrong result. Some cases are near
//! misses, which the compiler must leave alone.

use std::f64::consts::{FRAC_1_SQRT_2, PI, SQRT_2};

use lowtide_error::Result;
use lowtide_ir::BinaryOp::{self, Add, Div, Max, Min, Mul, Pow};
use lowtide_ir::UnaryOp::{Erf, Erfc, Gelu, Neg, Not, Relu, Rsqrt, Sigmoid, Sqrt, Tanh};
use lowtide_ir::{Attention, DType, NodeId, PadMode, PoolKind, Real, ReduceOp, Scalar, Span};

use super::{Cases, cycled, window};
use crate::case::Net;
use crate::compare::Bound;

type Layer = fn(&mut Net, NodeId) -> Result<NodeId>;

const ACTIVATIONS: [(&str, Layer); 9] = [
    ("silu", |net, x| {
        let gate = net.unary(Sigmoid, x)?;
        net.mul(gate, x)
    }),
    ("gelu", |net, x| gelu(net, x, SQRT_2)),
    ("gelu_by_erfc", |net, x| {
        let inner = arithmetic(net, x, &[(Mul, -FRAC_1_SQRT_2)])?;
        let (erfc, half) = (net.unary(Erfc, inner)?, net.mul(x, 0.5)?);
        net.mul(half, erfc)
    }),
    ("gelu_tanh", |net, x| {
        let cube = arithmetic(net, x, &[(Pow, 3.0), (Mul, 0.044715)])?;
        let sum = net.add(x, cube)?;
        let inner = net.mul(sum, (2.0 / PI).sqrt())?;
        let tanh = net.unary(Tanh, inner)?;
        let gate = arithmetic(net, tanh, &[(Add, 1.0), (Mul, 0.5)])?;
        net.mul(x, gate)
    }),
    ("hard_sigmoid", |net, x| arithmetic(net, x, &[(Add, 3.0), (Max, 0.0), (Min, 6.0), (Div, 6.0)])),
    ("hard_swish", |net, x| {
        let gate = arithmetic(net, x, &[(Add, 3.0), (Max, 0.0), (Min, 6.0)])?;
        let product = net.mul(x, gate)?;
        net.div(product, 6.0)
    }),
    ("hard_sigmoid_with_epsilon", |net, x| {
        let guarded = arithmetic(net, x, &[(Mul, 1.0 / 6.0), (Add, 0.5), (Max, 1e-7), (Min, 1.0)])?;
        net.unary(Sqrt, guarded)
    }),
    ("almost_gelu", |net, x| gelu(net, x, 1.41)),
    ("almost_hard_sigmoid", |net, x| arithmetic(net, x, &[(Mul, 0.2), (Add, 0.5), (Max, 0.0), (Min, 1.0)])),
];

const NORMS: [(&str, Layer); 7] = [
    ("layer_norm_by_variance", |net, x| divided_by_variance(net, x, 0.0)),
    ("layer_norm_by_unbiased_variance", |net, x| divided_by_variance(net, x, 1.0)),
    ("layer_norm_scaled_early", |net, x| {
        let (_, deviation, variance) = moments(net, x, 2)?;
        let (inverse, scale) = (net.unary(Rsqrt, variance)?, net.per_channel(x, 2, 0.5, 1.5)?);
        let factor = net.mul(inverse, scale)?;
        let scaled = net.mul(deviation, factor)?;
        net.biased(scaled, 2)
    }),
    ("layer_norm", |net, x| {
        let (_, deviation, variance) = moments(net, x, 2)?;
        let spread = net.unary(Sqrt, variance)?;
        let normed = net.div(deviation, spread)?;
        net.batch_normed(normed, 2)
    }),
    ("layer_norm_distributed", |net, x| {
        let (mean, _, variance) = moments(net, x, 2)?;
        let (inverse, scale) = (net.unary(Rsqrt, variance)?, net.per_channel(x, 2, 0.5, 1.5)?);
        let (factor, negated) = (net.mul(inverse, scale)?, net.unary(Neg, mean)?);
        let (moved, scaled) = (net.mul(negated, factor)?, net.mul(x, factor)?);
        let bias = net.per_channel(x, 2, -1.0, 1.0)?;
        let shift = net.add(moved, bias)?;
        net.add(scaled, shift)
    }),
    ("rms_norm", |net, x| {
        let variance = mean_square(net, x, 2)?;
        let inverse = net.unary(Rsqrt, variance)?;
        net.mul(inverse, x)
    }),
    ("mean_over_another_axis", |net, x| {
        let (_, deviation, _) = moments(net, x, 1)?;
        let variance = mean_square(net, deviation, 2)?;
        let spread = net.unary(Sqrt, variance)?;
        net.div(deviation, spread)
    }),
];

/// Each function turns scores of shape `[4, 3, 9, 9]` into attention weights.
const ATTENTIONS: [(&str, Layer); 5] = [
    ("attention_filled_then_scaled", |net, scores| {
        let scores = filled(net, scores, -1e4)?;
        let scores = net.div(scores, 1e4)?;
        net.softmax(scores, 3, false)
    }),
    ("attention_filled", |net, scores| filled(net, scores, -1e9).and_then(|scores| net.softmax(scores, 3, false))),
    ("attention_guarded", |net, scores| {
        let scores = filled(net, scores, f64::NEG_INFINITY)?;
        let shares = net.softmax(scores, 3, false)?;
        let is_number = net.binary(BinaryOp::Equal, shares, shares)?;
        let (is_nan, zero) = (net.unary(Not, is_number)?, net.scalar(DType::F32, 0.0));
        net.select(is_nan, zero, shares)
    }),
    ("attention_in_windows", |net, scores| {
        let (positions, mask) = (net.parameters(&[3, 9, 9], -1.0, 1.0)?, net.parameters(&[2, 1, 9, 9], -3.0, 0.0)?);
        let scores = net.add(scores, positions)?;
        let windows = net.reshape(scores, &[2, 2, 3, 9, 9])?;
        let masked = net.add(windows, mask)?;
        let scores = net.reshape(masked, &[4, 3, 9, 9])?;
        net.softmax(scores, 3, false)
    }),
    ("softmax_over_queries", |net, scores| net.softmax(scores, 2, false)),
];

pub fn add(cases: &mut Cases) {
    for (name, activation) in ACTIVATIONS {
        cases.one(format!("rewrite/{name}"), move |net| {
            let x = net.floats(&[7, 24]);
            let x = net.linear(x, 40)?;
            activation(net, x)
        });
    }
    for (name, norm) in NORMS {
        cases.one(format!("rewrite/{name}"), move |net| {
            let x = net.floats(&[2, 5, 40]);
            norm(net, x)
        });
    }
    for (name, shares) in ATTENTIONS {
        cases.one(format!("rewrite/{name}"), move |net| {
            let [query, key, value] = [(); 3].map(|()| net.floats(&[4, 3, 9, 16]));
            let (query, keys) = (net.mul(query, 0.25)?, net.transpose(key, 2, 3)?);
            let scores = net.matmul(query, keys)?;
            let shares = shares(net, scores)?;
            net.matmul(shares, value)
        });
    }
    cases.one("rewrite/attention_hides_a_key_of_nan", |net| {
        let (query, value) = (net.floats(&[2, 9, 16]), net.floats(&[2, 5, 16]));
        let keys = net.floats_with(&[2, 16, 5], [(4, f64::NAN)]);
        let (scores, kept) = (net.matmul(query, keys)?, cycled(DType::Bool, &[9, 5], &[true, true, true, true, false]));
        let (kept, nothing) = (net.given(kept), net.scalar(DType::F32, f64::NEG_INFINITY));
        let scores = net.select(kept, scores, nothing)?;
        let shares = net.softmax(scores, 2, false)?;
        net.matmul(shares, value)
    });
    cases.one("rewrite/huge_transposed_matrix", |net| {
        let (x, matrix) = (net.floats(&[2, 6200]), net.weights(&[6200, 1020], 6200)?);
        let product = net.matmul(x, matrix)?;
        net.biased(product, 1)
    });
    for (name, causal, tokens) in [("first", false, &[0][..]), ("two", false, &[9, 11]), ("causal", true, &[11])] {
        cases.many(format!("rewrite/read_tokens_{name}"), move |net| {
            let x = encoder_layer(net, causal)?;
            tokens.iter().map(|&token| net.slice(x, 1, Span::new(token, 1))).collect()
        });
    }
    cases.one("rewrite/channels_last_stem", |net| stem(net, true));
    cases.one("rewrite/padded_maximum_of_negatives", |net| stem(net, false));
}

/// Builds a transformer layer over two sequences of twelve tokens, which its linear layers see as one matrix.
fn encoder_layer(net: &mut Net, causal: bool) -> Result<NodeId> {
    net.bound = Bound::Deep;
    let (x, mask) = (net.floats(&[24, 32]), net.floats(&[2, 1, 12, 12]));
    let mut heads = || {
        let projected = net.linear(x, 32)?;
        let split = net.reshape(projected, &[2, 12, 2, 16])?;
        net.transpose(split, 1, 2)
    };
    let operands = [heads()?, heads()?, heads()?];
    let mixed =
        net.attention(operands, Some(mask), Attention { scale: Real(0.25), causal, zero_masked_rows: false })?;
    let mixed = net.transpose(mixed, 1, 2)?;
    let mixed = net.reshape(mixed, &[24, 32])?;
    let x = net.linear(mixed, 32).and_then(|y| net.add(y, x))?;
    let y = net.normalize(x, 1, 1e-5, true).and_then(|y| net.linear(y, 64)).and_then(|y| net.unary(Gelu, y))?;
    let y = net.linear(y, 32).and_then(|y| net.biased(y, 1)).and_then(|y| net.add(y, x))?;
    net.reshape(y, &[2, 12, 32])
}

fn arithmetic(net: &mut Net, x: NodeId, steps: &[(BinaryOp, f64)]) -> Result<NodeId> {
    steps.iter().try_fold(x, |x, &(op, number)| net.binary(op, x, number))
}

fn gelu(net: &mut Net, x: NodeId, divisor: f64) -> Result<NodeId> {
    let inner = net.div(x, divisor)?;
    let erf = net.unary(Erf, inner)?;
    let gate = net.add(erf, 1.0)?;
    let product = net.mul(x, gate)?;
    net.mul(product, 0.5)
}

fn mean_square(net: &mut Net, x: NodeId, axis: usize) -> Result<NodeId> {
    let squares = net.binary(Pow, x, 2.0)?;
    let mean = net.reduce(ReduceOp::Mean, squares, &[axis], true)?;
    net.add(mean, 1e-5)
}

/// Returns the mean, the deviation from it, and the variance plus epsilon.
fn moments(net: &mut Net, x: NodeId, axis: usize) -> Result<(NodeId, NodeId, NodeId)> {
    let mean = net.reduce(ReduceOp::Mean, x, &[axis], true)?;
    let deviation = net.sub(x, mean)?;
    Ok((mean, deviation, mean_square(net, deviation, axis)?))
}

fn divided_by_variance(net: &mut Net, x: NodeId, correction: f64) -> Result<NodeId> {
    let (_, deviation, _) = moments(net, x, 2)?;
    let variance = net.variance(x, &[2], correction)?;
    let spread = net.add(variance, 1e-5).and_then(|variance| net.unary(Sqrt, variance))?;
    net.div(deviation, spread)
}

/// Replaces by `filler` some of the scores of every query, and all the scores of one query.
fn filled(net: &mut Net, scores: NodeId, filler: f64) -> Result<NodeId> {
    let hidden: Vec<bool> = (0..81).map(|at| at % 4 == 0 || at / 9 == 2).collect();
    let (hidden, filler) = (net.given(cycled(DType::Bool, &[9, 9], &hidden)), net.scalar(DType::F32, filler));
    net.select(hidden, filler, scores)
}

/// Builds the start of a ResNet as Keras exports it, with channels last and with padding as a separate operator.
fn stem(net: &mut Net, rectified: bool) -> Result<NodeId> {
    let padded_channels_first = |net: &mut Net, x: NodeId, by: i64| {
        let x = net.pad(x, &[[0, 0], [by, by], [by, by], [0, 0]], PadMode::Constant(Scalar::Float(0.0)))?;
        net.permute(x, &[0, 3, 1, 2])
    };
    let x = net.floats(&[1, 20, 20, 3]);
    let x = padded_channels_first(net, x, 3)?;
    let x = net.conv_layer(x, 24, &[window(7, 2, 0); 2], 1)?;
    let x = net.permute(x, &[0, 2, 3, 1])?;
    let x = net.biased(x, 3)?;
    let x = net.batch_normed(x, 3)?;
    let x = if rectified { net.unary(Relu, x)? } else { x };
    let x = padded_channels_first(net, x, 1)?;
    let x = net.pool(x, PoolKind::Max, &[window(3, 2, 0); 2], false)?;
    net.permute(x, &[0, 2, 3, 1])
}
