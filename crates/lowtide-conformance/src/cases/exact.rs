//! Cases for products of 8-bit integers, whose sums must be exact at every precision.
//!
//! Each sum either comes close to 2^24, where f32 stops being exact, or has terms of both signs that cancel.

use lowtide_error::Result;
use lowtide_ir::{DType, NodeId, PadMode, Scalar, Summation, WindowAxis};

use super::{Cases, window};
use crate::case::Net;

/// Each layer's name, input shape, filter shape and number of groups.
const LAYERS: [(&str, &[usize], &[usize], usize); 6] = [
    ("3x3", &[1, 28, 28, 28], &[32, 28, 3, 3], 1),
    ("pointwise", &[2, 256, 9, 9], &[64, 256, 1, 1], 1),
    ("picture", &[1, 3, 96, 96], &[4, 3, 3, 3], 1),
    ("stem", &[1, 3, 20, 20], &[16, 3, 7, 7], 1),
    ("depthwise", &[1, 24, 9, 9], &[24, 1, 5, 5], 24),
    ("3d", &[1, 9, 4, 6, 6], &[8, 9, 3, 3, 3], 1),
];

pub fn add(cases: &mut Cases) {
    for (range, low) in [("large", 250.0), ("mixed", -255.0)] {
        for (name, input, filter, groups) in LAYERS {
            cases.many(format!("exact/conv_{name}_{range}"), move |net| {
                let (x, axes) = (variable(net, input, low)?, vec![window(filter[2], 1, 0); filter.len() - 2]);
                let amounts: Vec<_> = (0..input.len()).map(|axis| [i64::from(axis >= 2); 2]).collect();
                let x = net.pad(x, &amounts, PadMode::Constant(Scalar::Float(0.0)))?;
                let filters = [constant(net, filter, low)?, variable(net, filter, low)?];
                filters.into_iter().map(|filter| convolve(net, x, filter, &axes, groups)).collect()
            });
        }
        cases.many(format!("exact/matmul_{range}"), move |net| {
            let depth = Summation::EXACT_TERMS;
            let lefts = [
                variable(net, &[70, depth], low)?,
                variable(net, &[1, depth], low)?,
                constant(net, &[40, depth], low)?,
            ];
            let rights = [constant(net, &[depth, 64], low)?, variable(net, &[2, depth, 33], low)?];
            let pairs = lefts.into_iter().flat_map(|left| rights.map(|right| (left, right)));
            let multiply =
                |(left, right)| net.matmul_with(left, right, Summation::Exact).and_then(|y| net.cast(y, DType::I32));
            pairs.map(multiply).collect()
        });
    }
}

fn convolve(net: &mut Net, x: NodeId, filter: NodeId, axes: &[WindowAxis], groups: usize) -> Result<NodeId> {
    let sums = net.conv_with(x, filter, axes, groups, Summation::Exact)?;
    net.cast(sums, DType::I32)
}

/// Adds an input of integers from `low` to 255, cast to f32.
fn variable(net: &mut Net, shape: &[usize], low: f64) -> Result<NodeId> {
    let values = net.uniform(DType::I16, shape, low, 256.0);
    let x = net.given(values);
    net.cast(x, DType::F32)
}

fn constant(net: &mut Net, shape: &[usize], low: f64) -> Result<NodeId> {
    let values = net.uniform(DType::I16, shape, low, 256.0);
    let x = net.stored(&values)?;
    net.cast(x, DType::F32)
}
