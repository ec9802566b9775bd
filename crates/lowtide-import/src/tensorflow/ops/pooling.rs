//! Lowers TensorFlow's pooling, and its other sliding-window operators that have no filter.

use lowtide_error::{Result, bail};
use lowtide_ir::{NodeId, PadMode, PoolKind, Scalar, Span};

use super::call::{Call, to_size};
use super::movement::signed;
use super::window::{spatial, window};
use super::{Operator, one};

const AVERAGE: PoolKind = PoolKind::Average { count_padding: false };
/// `ExtractImagePatches` becomes one slice for each row and each column of a patch, so a patch's side is limited.
const MAX_PATCH_SIDE: usize = 1024;

pub(super) const OPERATORS: &[Operator] = &[
    one("MaxPool", |c| pool_by_attributes(c, PoolKind::Max)),
    one("MaxPool3D", |c| pool_by_attributes(c, PoolKind::Max)),
    one("MaxPoolV2", |c| pool(c, PoolKind::Max, &c.ints(1)?, &c.ints(2)?)).static_inputs(&[1, 2]),
    one("AvgPool", |c| pool_by_attributes(c, AVERAGE)),
    one("AvgPool3D", |c| pool_by_attributes(c, AVERAGE)),
    one("LRN", local_response_norm),
    one("ExtractImagePatches", patches),
];

fn taps(c: &Call, sizes: &[i64], axes: usize) -> Result<Vec<usize>> {
    spatial(c, "window sizes", sizes, axes, 1)?.iter().map(|&size| to_size(size)).collect()
}

fn pool_by_attributes(c: &mut Call, kind: PoolKind) -> Result<NodeId> {
    pool(c, kind, c.node.ints("ksize")?, c.node.ints("strides")?)
}

fn pool(c: &mut Call, kind: PoolKind, sizes: &[i64], strides: &[i64]) -> Result<NodeId> {
    c.with_channels_first(c.input(0)?, |c, x| {
        let shape = c.shape(x);
        let window = window(c, &shape[2..], &taps(c, sizes, shape.len() - 2)?, strides, &[])?;
        c.builder.pool(x, kind, &window, false)
    })
}

fn local_response_norm(c: &mut Call) -> Result<NodeId> {
    let radius = to_size(c.node.int_or("depth_radius", 5)?)?;
    let (bias, alpha, beta) =
        (c.node.float_or("bias", 1.0)?, c.node.float_or("alpha", 1.0)?, c.node.float_or("beta", 0.5)?);
    c.with_channels_first(c.input(0)?, |c, x| c.builder.local_response_norm(x, [radius; 2], bias, alpha, beta))
}

/// Each window's pixels, row by row, become the channels of one pixel.
fn patches(c: &mut Call) -> Result<NodeId> {
    let mut x = c.input(0)?;
    let [_, height, width, _] = c.shape(x)[..] else { bail!(Input, "it expects images, not {}", c.builder.ty(x)) };
    let taps = taps(c, c.node.ints("ksizes")?, 2)?;
    let window = window(c, &[height, width], &taps, c.node.ints("strides")?, c.node.ints("rates")?)?;
    let padding = signed(&[[0, 0], window[0].padding, window[1].padding, [0, 0]]);
    x = c.builder.pad(x, &padding, PadMode::Constant(Scalar::Int(0)))?;
    for (axis, size, window) in [(2, width, window[1]), (1, height, window[0])] {
        if window.size > MAX_PATCH_SIDE {
            bail!(Unsupported, "a patch of {} pixels is over the limit of {MAX_PATCH_SIDE}", window.size);
        }
        let (len, step) = (window.count(size, false)?, window.stride as isize);
        let seen =
            (0..window.size).map(|tap| c.builder.slice(x, axis, Span { start: tap * window.dilation, len, step }));
        let seen = seen.collect::<Result<Vec<_>>>()?;
        c.work += 4 * seen.len();
        x = c.builder.concat(&seen, 3)?;
    }
    Ok(x)
}
