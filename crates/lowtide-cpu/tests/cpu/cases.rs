//! Conformance cases for the paths that only this back end has: its block sizes, its packings and Winograd's method.

use std::sync::LazyLock;

use lowtide_conformance::{Case, Net};
use lowtide_error::Result;
use lowtide_ir::{Attention, BinaryOp, DType, NodeId, Real, ReduceOp, UnaryOp, WindowAxis};

const fn window(size: usize, stride: usize, padding: usize, dilation: usize) -> WindowAxis {
    WindowAxis { size, stride, dilation, padding: [padding; 2] }
}

const SAME: WindowAxis = window(3, 1, 1, 1);

/// Each entry has a name, an input shape, a number of output channels, the window for both axes, and a number of
/// groups.
const LAYERS: &[(&str, [usize; 4], usize, WindowAxis, usize)] = &[
    ("winograd_4x4_ragged", [2, 37, 19, 23], 70, SAME, 1),
    ("winograd_2x4", [1, 136, 10, 15], 80, SAME, 1),
    ("winograd_2x2", [9, 96, 2, 6], 64, SAME, 1),
    ("winograd_many_blocks", [1, 16, 44, 47], 32, SAME, 1),
    ("winograd_no_padding", [1, 32, 18, 21], 32, window(3, 1, 0, 1), 1),
    ("winograd_wide_padding", [1, 32, 12, 13], 32, window(3, 1, 4, 1), 1),
    ("winograd_dilated", [1, 48, 23, 22], 48, window(3, 1, 3, 3), 1),
    ("winograd_grouped", [2, 120, 14, 17], 135, SAME, 3),
    ("winograd_groups_of_two_blocks", [1, 160, 16, 16], 64, SAME, 2),
    ("taps_longer_than_a_block", [1, 700, 3, 9], 20, window(2, 1, 1, 1), 1),
    ("more_taps_than_segments", [1, 2, 14, 25], 9, window(11, 1, 5, 1), 1),
    ("unpadded_panels", [1, 2400, 2, 7], 66, window(1, 1, 0, 1), 2),
    ("streamed_blocks_and_bands", [1, 256, 17, 17], 328, window(1, 1, 0, 1), 1),
    ("narrowed_panels", [1, 33_000, 1, 1], 67, window(1, 1, 0, 1), 1),
    ("groups_of_2", [1, 22, 6, 16], 22, SAME, 11),
    ("groups_of_8", [1, 40, 9, 9], 40, window(3, 2, 1, 1), 5),
    ("groups_of_4", [2, 20, 5, 17], 20, SAME, 5),
    ("groups_of_4_halving", [1, 36, 8, 30], 36, window(3, 2, 1, 1), 9),
    ("groups_of_8_in_a_row", [1, 24, 4, 23], 24, SAME, 3),
    ("groups_of_8_dilated", [1, 24, 7, 12], 24, window(3, 1, 2, 2), 3),
    ("groups_of_16", [1, 48, 4, 16], 48, SAME, 3),
    ("groups_of_16_halving", [1, 32, 5, 31], 32, window(3, 2, 1, 1), 2),
    ("groups_of_16_dilated", [1, 32, 7, 12], 32, window(3, 1, 2, 2), 2),
    ("groups_of_3_to_4", [1, 21, 5, 9], 28, window(3, 1, 2, 2), 7),
    ("depthwise_long_rows", [1, 40, 6, 150], 40, window(5, 1, 2, 1), 40),
    ("depthwise_spaced", [2, 19, 6, 33], 19, window(5, 1, 4, 2), 19),
    ("depthwise_spaced_unevenly", [1, 16, 9, 47], 16, window(3, 1, 2, 3), 16),
    ("depthwise_spaced_in_units", [1, 250, 5, 45], 250, window(3, 1, 2, 2), 250),
    ("depthwise_spaced_4x4", [1, 11, 8, 23], 11, window(4, 1, 5, 2), 11),
    ("depthwise_9x9", [2, 21, 10, 25], 21, window(9, 1, 4, 1), 21),
    ("depthwise_7x7_halving", [1, 35, 9, 37], 35, window(7, 2, 3, 1), 35),
    ("depthwise_wider_than_a_mask", [1, 9, 3, 50], 9, window(39, 1, 19, 1), 9),
    ("groups_of_4_spaced", [1, 20, 5, 31], 20, window(3, 1, 3, 3), 5),
    ("groups_of_2_spaced_5x5", [1, 20, 5, 31], 20, window(5, 1, 3, 2), 10),
];

/// Each entry has a name, an input shape, the number of channels after expansion, and the second layer's window and
/// groups.
pub const EXPANSIONS: &[(&str, [usize; 4], usize, WindowAxis, usize)] = &[
    ("expanded_3x3", [2, 5, 23, 33], 45, SAME, 45),
    ("expanded_3x3_halving", [1, 8, 49, 50], 32, window(3, 2, 1, 1), 32),
    ("expanded_5x5", [3, 3, 26, 25], 72, window(5, 1, 2, 1), 72),
    ("expanded_5x5_halving", [2, 6, 30, 29], 40, window(5, 2, 2, 1), 40),
    ("expanded_with_skipped_rows", [1, 4, 47, 40], 40, window(2, 3, 0, 1), 40),
    ("expanded_with_wide_padding", [2, 4, 30, 31], 40, window(3, 1, 4, 1), 40),
    ("expanded_long_rows", [1, 2, 34, 130], 28, SAME, 28),
    ("expanded_short_rows", [90, 2, 9, 9], 80, SAME, 80),
    ("expanded_groups_of_2", [2, 4, 30, 31], 44, SAME, 22),
];

pub fn cases() -> &'static [Case] {
    static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
        let layers = LAYERS.iter().map(|&(name, shape, outputs, axis, groups)| {
            Case::new(format!("cpu/{name}"), move |net| {
                let x = net.floats(&shape);
                let y = conv(net, x, outputs, axis, groups)?;
                let (bias, residual) = (net.parameters(&[outputs], -1.0, 1.0)?, net.shape(y).to_vec());
                let (y, residual) = (net.add_channel_bias(y, bias)?, net.floats(&residual));
                let y = net.unary(UnaryOp::Silu, y)?;
                Ok(vec![net.add(y, residual)?])
            })
        });
        let expansions = EXPANSIONS.iter().map(|&(name, shape, channels, axis, groups)| {
            Case::new(format!("cpu/{name}"), move |net| {
                let (x, bias) = (net.floats(&shape), net.parameters(&[channels], -1.0, 1.0)?);
                let wide = conv(net, x, channels, window(1, 1, 0, 1), 1)?;
                let wide = net.add_channel_bias(wide, bias)?;
                let wide = net.unary(if axis.size == 3 { UnaryOp::Silu } else { UnaryOp::HardSwish }, wide)?;
                let y = conv(net, wide, channels, axis, groups)?;
                Ok(vec![net.unary(UnaryOp::Tanh, y)?])
            })
        });
        layers.chain(expansions).chain(others()).collect()
    });
    &CASES
}

fn conv(net: &mut Net, x: NodeId, outputs: usize, axis: WindowAxis, groups: usize) -> Result<NodeId> {
    let inputs = net.shape(x)[1] / groups;
    let weights = net.weights(&[outputs, inputs, axis.size, axis.size], inputs * axis.size * axis.size)?;
    net.conv(x, weights, &[axis; 2], groups)
}

fn others() -> Vec<Case> {
    vec![
        Case::new("cpu/winograd_keeps_infinity_and_nan_in_place", |net| {
            let mut values = net.uniform(DType::F32, &[1, 32, 20, 20], -2.0, 2.0);
            values.set(45, f64::INFINITY.into());
            values.set(5 * 400 + 270, f64::NAN.into());
            let x = net.given(values);
            Ok(vec![conv(net, x, 32, SAME, 1)?])
        }),
        Case::new("cpu/winograd_with_residual_into_a_concat", |net| {
            let x = net.floats(&[1, 32, 18, 20]);
            let x = net.unary(UnaryOp::Abs, x)?;
            let y = conv(net, x, 32, SAME, 1)?;
            let y = net.add(y, x)?;
            let y = net.unary(UnaryOp::Relu, y)?;
            let both = net.concat(&[x, y], 1)?;
            Ok(vec![conv(net, both, 8, window(1, 1, 0, 1), 1)?])
        }),
        Case::new("cpu/matmul_of_transposed_blocks", |net| {
            let (left, right) = (net.floats(&[270, 200]), net.floats(&[261, 270]));
            let (left, right) = (net.transpose(left, 0, 1)?, net.transpose(right, 0, 1)?);
            Ok(vec![net.matmul(left, right)?])
        }),
        Case::new("cpu/causal_attention_in_blocks", |net| {
            let operands = [8, 8, 70].map(|width| net.floats(&[1, 1, 530, width]));
            let options = Attention { scale: Real(0.4), causal: true, zero_masked_rows: false };
            Ok(vec![net.attention(operands, None, options)?])
        }),
        Case::new("cpu/broadcasts_kept_between_blocks", |net| {
            let (x, across, down) = (net.floats(&[5, 301, 24]), net.floats(&[5, 1, 24]), net.floats(&[301, 1]));
            let y = net.mul(x, across)?;
            let y = net.binary(BinaryOp::Pow, y, 3.0)?;
            let y = net.add(y, down)?;
            Ok(vec![net.binary(BinaryOp::Pow, y, 2.0)?])
        }),
        Case::new("cpu/two_rows_through_a_streamed_filter", |net| {
            let (mut state, weights) = (net.floats(&[2, 600]), net.weights(&[600, 600], 600)?);
            for _ in 0..3 {
                let sums = net.matmul(state, weights)?;
                state = net.unary(UnaryOp::Tanh, sums)?;
            }
            Ok(vec![state])
        }),
        Case::new("cpu/short_rows", |net| {
            let mut results = Vec::new();
            for len in [1, 2, 5, 12, 19, 48] {
                let x = net.floats(&[3001, len]);
                let [scale, bias] = [net.parameters(&[len], 0.5, 2.0)?, net.parameters(&[len], -1.0, 1.0)?];
                let normal = net.normalize_axis(x, 1, 1e-2, len != 5)?;
                let scaled = net.mul(normal, scale)?;
                results.extend([net.add(scaled, bias)?, net.softmax(x, 1, false)?, net.softmax(x, 1, true)?]);
            }
            Ok(results)
        }),
        Case::new("cpu/short_flat_rows", |net| {
            let levels = net.floats(&[70, 1]);
            let x = net.broadcast(levels, &[70, 12])?;
            Ok(vec![net.normalize_axis(x, 1, 1e-12, true)?])
        }),
        Case::new("cpu/short_rows_with_ties_and_infinities", |net| {
            let choices = [f64::NEG_INFINITY, f64::INFINITY, f64::NAN, 0.0, -20.0];
            let mut values = net.uniform(DType::F32, &[125, 3], 0.0, 1.0);
            (0..375).for_each(|at| values.set(at, choices[at / 3 / 5usize.pow(at as u32 % 3) % 5].into()));
            let x = net.given(values);
            Ok(vec![net.softmax(x, 1, false)?, net.softmax(x, 1, true)?])
        }),
        Case::new("cpu/long_sums", |net| {
            let x = net.floats(&[700, 70]);
            let x = net.unary(UnaryOp::Abs, x)?;
            [&[0][..], &[0, 1]].into_iter().map(|axes| net.reduce(ReduceOp::Mean, x, axes, false)).collect()
        }),
    ]
}
