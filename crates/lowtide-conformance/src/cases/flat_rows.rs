//! Cases for normalisation and statistics on ill-conditioned rows.
//!
//! In a constant or nearly constant row, the rounding error of the mean is as large as the deviations. In a row with
//! one outlier, that element dominates the variance.

use lowtide_error::Result;
use lowtide_ir::{Array, DType, NodeId, ReduceOp, Scalar, TensorType, UnaryOp};

use super::Cases;
use crate::case::Net;
use crate::compare::Bound;

/// The number of rows and their length. They cover many short rows, the lengths at which a back end changes how many
/// registers or threads share a row, and rows too long to be summed in one block.
const SHAPES: [[usize; 2]; 7] = [[70, 3], [70, 12], [14, 49], [14, 200], [14, 768], [7, 1027], [7, 20_012]];

const LEVELS: [f32; 7] = [3.3, 114.3, -1234.567, 0.1, 7.7e-12, 16_777_215.0, -9.87e11];

pub fn add(cases: &mut Cases) {
    for shape @ [_, len] in SHAPES {
        cases.many(format!("flat/equal_{len}"), move |net| {
            net.bound = Bound::Pointwise(0.0);
            let x = rows(net, shape, |row, _| if row == 6 { f32::MAX } else { LEVELS[row % 7] })?;
            statistics(net, x)
        });
        // Some elements are one unit in the last place above the rest. Depending on the row, that is a single element,
        // a seventh of them or half of them.
        cases.many(format!("flat/one_step_apart_{len}"), move |net| {
            net.bound = Bound::Pointwise(0.1);
            let level =
                |row: usize, at| f32::from_bits(LEVELS[row % 7].to_bits() + u32::from(at % [len, 2, 7][row % 3] == 0));
            let x = rows(net, shape, level)?;
            statistics(net, x)
        });
        cases.many(format!("flat/outlier_{len}"), move |net| {
            net.bound = Bound::Pointwise(1e-2);
            let level = |row: usize, at: usize| match at == [0, len / 2, len - 1][row % 3] {
                true => [-9999.0, 1e6, 1e15, 77.0][row % 4],
                false => (at * 37 % 101) as f32 / 50.0 - 1.0,
            };
            let x = rows(net, shape, level)?;
            statistics(net, x)
        });
    }
    cases.one("flat/deviations_whose_squares_are_beyond_f32", |net| {
        net.bound = Bound::Pointwise(0.0);
        let x = rows(net, [3, 40], |row, at| [1e30, 1e-30, 4.0][row] * (at % 3) as f32)?;
        net.standard_deviation(x, &[1], 0.0)
    });
    cases.one("flat/distributed_instance_norm_with_channels_last", |net| {
        net.bound = Bound::Pointwise(0.0);
        let x = rows(net, [2 * 9 * 11, 7], |_, channel| LEVELS[channel])?;
        let x = net.reshape(x, &[2, 9, 11, 7])?;
        let mean = net.reduce(ReduceOp::Mean, x, &[1, 2], true)?;
        let deviation = net.sub(x, mean)?;
        let squares = net.mul(deviation, deviation)?;
        let variance = net.reduce(ReduceOp::Mean, squares, &[1, 2], true).and_then(|it| net.add(it, 1e-12))?;
        let (factor, negated) = (net.unary(UnaryOp::Rsqrt, variance)?, net.unary(UnaryOp::Neg, mean)?);
        let (scaled, shift) = (net.mul(x, factor)?, net.mul(negated, factor)?);
        net.add(scaled, shift)
    });
    cases.many("flat/sums_and_squares_beyond_f16", |net| {
        let (x, weights) = (net.floats(&[1, 8, 20, 20]), net.parameters(&[8, 8, 1, 1], 50.0, 100.0)?);
        let x = net.unary(UnaryOp::Abs, x)?;
        let y = net.conv(x, weights, &[super::window(1, 1, 0); 2], 1)?;
        Ok(vec![net.local_response_norm(y, [2, 2], 1.0, 1e-4, 0.75)?, net.reduce(ReduceOp::Sum, y, &[2, 3], false)?])
    });
}

/// Adds a matrix that is computed by a negation, so that it lies in the arena, where a back end may rely on its
/// alignment.
fn rows(net: &mut Net, shape: [usize; 2], element: impl Fn(usize, usize) -> f32) -> Result<NodeId> {
    let negated = |at: usize| Scalar::Float((-element(at / shape[1], at % shape[1])).into());
    let x = net.given(Array::from_fn(TensorType::new(DType::F32, shape)?, negated));
    net.unary(UnaryOp::Neg, x)
}

/// Adds the statistics along the rows of `x`, and along the columns of a transposed copy.
fn statistics(net: &mut Net, x: NodeId) -> Result<Vec<NodeId>> {
    let (normal, [count, len]) = (net.normalize(x, 1, 1e-12, true)?, [net.shape(x)[0], net.shape(x)[1]]);
    let columns = net.transpose(x, 0, 1)?;
    let columns = net.reshape(columns, &[count * len])?;
    let columns = net.unary(UnaryOp::Neg, columns)?;
    let columns = net.reshape(columns, &[len, count])?;
    let mut results = vec![net.unary(UnaryOp::Neg, normal)?, net.normalize_axis(columns, 0, 1e-5, true)?];
    for (x, axis) in [(x, 1), (columns, 0)] {
        let (deviation, spread) = (net.deviation(x, &[axis])?, net.standard_deviation(x, &[axis], 1.0)?);
        let divisor = net.add(spread, 1e-9)?;
        results.extend([net.div(deviation, divisor)?, net.variance(x, &[axis], 0.0)?]);
    }
    Ok(results)
}
