//! Cases that check that each output of a convolution depends only on its own window.
//!
//! Winograd's method mixes neighbouring windows, so a huge value or a NaN could spoil outputs that do not cover it. The
//! layers are large enough for a back end to choose that method.

use lowtide_error::Result;
use lowtide_ir::{DType, NodeId, Scalar, UnaryOp, WindowAxis};

use super::{Cases, window};
use crate::case::Net;
use crate::compare::Bound;

/// A layer's name, input shape, number of output channels, dilation and number of groups.
type Layer = (&'static str, [usize; 4], usize, usize, usize);

const LAYERS: [Layer; 5] = [
    ("ragged", [2, 37, 19, 23], 40, 1, 1),
    ("deep", [1, 136, 10, 15], 32, 1, 1),
    ("low", [9, 96, 2, 6], 32, 1, 1),
    ("dilated", [1, 32, 23, 22], 32, 3, 1),
    ("grouped", [1, 64, 17, 18], 64, 1, 2),
];

pub fn add(cases: &mut Cases) {
    for layer @ (name, ..) in LAYERS {
        // The outliers (marks) fall on every position within a Winograd tile, in one channel or in all of them.
        cases.one(format!("locality/beside_marks_{name}"), move |net| {
            let marks = [-9999.0, 1e6, 1e20, f64::INFINITY, 3000.0, f64::NAN, 1e12];
            let is_marked = |pixel: usize| pixel % 53 == 5;
            let x = picture(net, layer, |pixel, channel, value| {
                match is_marked(pixel) && (channel == 3 || pixel % 2 == 0) {
                    true => marks[pixel / 53 % marks.len()],
                    false => value,
                }
            });
            let y = convolve(net, x, layer)?;
            away_from(net, y, layer, is_marked)
        });
        cases.one(format!("locality/over_marks_{name}"), move |net| {
            let x = picture(net, layer, |pixel, _, value| if pixel % 53 == 5 { 600.0 } else { value });
            let y = convolve(net, x, layer).and_then(|y| net.biased(y, 1))?;
            let (y, residual) = (net.unary(UnaryOp::Silu, y)?, net.shape(y).to_vec());
            let residual = net.floats(&residual);
            net.add(y, residual)
        });
        let is_lit = |pixel: usize| pixel % 41 < 2;
        cases.one(format!("locality/black_stays_black_{name}"), move |net| {
            net.bound = Bound::Pointwise(0.0);
            let x = picture(net, layer, |pixel, _, value| if is_lit(pixel) { value } else { 0.0 });
            let y = convolve(net, x, layer)?;
            away_from(net, y, layer, is_lit)
        });
        cases.one(format!("locality/sparse_{name}"), move |net| {
            let x = picture(net, layer, |pixel, _, value| if is_lit(pixel) { value } else { 0.0 });
            convolve(net, x, layer).and_then(|y| net.biased(y, 1))
        });
    }
    cases.one("locality/subnormal_weights", |net| {
        let (x, mut weights) = (net.floats(&[1, 32, 12, 12]), net.uniform(DType::F32, &[32, 32, 3, 3], -0.1, 0.1));
        (0..32 * 32 * 9).step_by(5).for_each(|at| weights.set(at, 1e-40.into()));
        let weights = net.stored(&weights)?;
        net.conv(x, weights, &[window(3, 1, 1); 2], 1)
    });
    cases.one("locality/batch_norm_with_no_variance_and_no_epsilon", |net| {
        let (x, weights) = (net.floats(&[1, 8, 5, 5]), net.parameters(&[24, 8, 1, 1], 0.1, 0.3)?);
        let x = net.unary(UnaryOp::Abs, x)?;
        let y = net.conv(x, weights, &[window(1, 1, 0); 2], 1)?;
        let variance = net.stored(&super::cycled(DType::F32, &[24], &[1.0, 0.0, 2.0]))?;
        let mean = net.parameters(&[24], -1.0, -0.5)?;
        net.batch_norm(y, 1, [mean, variance], [None; 2], 0.0)
    });
}

/// Adds an input whose elements `change` computes from the pixel's index, the channel and a random value.
fn picture(net: &mut Net, (_, shape, ..): Layer, change: impl Fn(usize, usize, f64) -> f64) -> NodeId {
    let (mut values, plane) = (net.uniform(DType::F32, &shape, -2.0, 2.0), shape[2] * shape[3]);
    for at in 0..values.ty().elements() {
        let pixel = at / (shape[1] * plane) * plane + at % plane;
        values.set(at, change(pixel, at / plane % shape[1], values.get(at).to_f64()).into());
    }
    net.given(values)
}

fn convolve(net: &mut Net, x: NodeId, (_, _, outputs, dilation, groups): Layer) -> Result<NodeId> {
    net.conv_layer(x, outputs, &[WindowAxis { dilation, ..window(3, 1, dilation) }; 2], groups)
}

/// Zeroes the outputs of `y` whose window contains an excluded pixel, so that only the other outputs are compared.
fn away_from(net: &mut Net, y: NodeId, layer: Layer, is_excluded: impl Fn(usize) -> bool) -> Result<NodeId> {
    let (_, [images, _, height, width], _, dilation, _) = layer;
    let taps =
        |at: usize, len: usize| [at.wrapping_sub(dilation), at, at + dilation].into_iter().filter(move |&at| at < len);
    let sees_one = net.tabulate(DType::Bool, &[images, 1, height, width], |at| {
        let is_in_row =
            |y: usize| taps(at % width, width).any(|x| is_excluded((at / (height * width) * height + y) * width + x));
        Scalar::Bool(taps(at / width % height, height).any(is_in_row))
    })?;
    let zero = net.scalar(DType::F32, 0.0);
    net.select(sees_one, zero, y)
}
