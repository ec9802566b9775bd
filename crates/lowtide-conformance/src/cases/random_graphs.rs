//! Seeded random graphs that mix all families of operators, to find faults in how fusion, layouts and memory planning
//! interact.
//!
//! Every tensor has four axes. Every step is a continuous function that keeps values near 1, so that one error bound
//! suits all the graphs.

use lowtide_error::Result;
use lowtide_ir::{Attention, BinaryOp, Coordinates, DType, Interpolation, Layout, NodeId, PadMode, PoolKind, Real};
use lowtide_ir::{ReduceOp, Scalar, Span, WindowAxis};

use super::epilogue::ACTIVATIONS;
use super::{Cases, window};
use crate::case::Net;
use crate::compare::Bound;

/// The number of graphs of each kind. Set `LOWTIDE_RANDOM_GRAPHS` to a larger number for a longer search.
const GRAPHS: usize = 80;

/// A result with more elements than this is discarded, which keeps the reference evaluator fast.
const MAX_ELEMENTS: usize = 6000;

/// Adds a random operation on the given tensor, which may also use the earlier tensors.
type Step = fn(&mut Net, NodeId, &[NodeId]) -> Result<NodeId>;

const STEPS: [Step; 14] = [
    convolve, convolve, convolve, linear, activate, activate, combine, combine, view, view, join, resize, rows, attend,
];

/// The steps that exercise narrowing, because a slice of their result can be pushed back to a matrix product.
const ROW_STEPS: [Step; 11] = [linear, linear, linear, activate, combine, combine, view, regroup, join, rows, attend];

pub fn add(cases: &mut Cases) {
    let graphs = std::env::var("LOWTIDE_RANDOM_GRAPHS").map_or(GRAPHS, |count| count.parse().expect("a number"));
    for number in 0..graphs {
        cases.many(format!("random/{number:03}"), |net| graph(net, &STEPS));
        cases.many(format!("random/sliced_{number:03}"), |net| {
            graph(net, &ROW_STEPS)?.into_iter().map(|output| few_rows(net, output)).collect()
        });
    }
}

fn few_rows(net: &mut Net, x: NodeId) -> Result<NodeId> {
    let axis = net.random.pick(&[1, 2, 2, 2, 2, 3]);
    let (size, len) = (net.shape(x)[axis], net.random.within(1..=2));
    let start = net.random.within(0..=size - len.min(size));
    net.slice(x, axis, Span::new(start, len.min(size)))
}

/// Adds a linear layer whose rows are merged with the leading axes by a reshape.
fn regroup(net: &mut Net, x: NodeId, _: &[NodeId]) -> Result<NodeId> {
    let shape = net.shape(x).to_vec();
    let rows = net.reshape(x, &[1, 1, shape[..3].iter().product(), shape[3]])?;
    let rows = net.linear(rows, shape[3])?;
    net.reshape(rows, &shape)
}

fn graph(net: &mut Net, steps: &[Step]) -> Result<Vec<NodeId>> {
    net.bound = Bound::Deep;
    let shape = [net.random.within(1..=2), channels(net), net.random.within(3..=8), net.random.within(3..=8)];
    let order = if net.random.coin() { vec![0, 1, 2, 3] } else { net.random.permutation(4) };
    let mut made = vec![net.laid_out(DType::F32, Layout::ordered(&shape, &order))];
    for _ in 0..net.random.within(6..=16) {
        let x = if net.random.within(0..=3) == 0 { net.random.pick(&made) } else { made[made.len() - 1] };
        let y = net.random.pick(steps)(net, x, &made)?;
        if net.ty(y).elements() <= MAX_ELEMENTS {
            made.push(y);
        }
    }
    let mut outputs = vec![made[made.len() - 1]];
    outputs.extend((0..net.random.within(0..=2)).map(|_| net.random.pick(&made)));
    Ok(outputs)
}

fn channels(net: &mut Net) -> usize {
    net.random.pick(&[1, 3, 4, 8, 16, 17, 32])
}

fn any_axis(net: &mut Net, x: NodeId) -> (usize, usize) {
    let axis = net.random.within(0..=3);
    (axis, net.shape(x)[axis])
}

/// Picks a window that is padded enough to fit an axis of any size.
fn any_window(net: &mut Net) -> WindowAxis {
    let size = net.random.pick(&[1, 2, 3, 3, 3, 5]);
    WindowAxis { padding: [(size - 1) / 2, size / 2], ..window(size, net.random.pick(&[1, 1, 1, 2]), 0) }
}

/// Picks an earlier tensor for which `fits(axis, size of x, its own size)` holds on every axis. If there is none, it
/// adds an input of `x`'s shape.
fn partner(net: &mut Net, x: NodeId, earlier: &[NodeId], fits: impl Fn(usize, usize, usize) -> bool) -> NodeId {
    let shape = net.shape(x).to_vec();
    let suits = |id: &NodeId| *id != x && (0..4).all(|axis| fits(axis, shape[axis], net.shape(*id)[axis]));
    let found: Vec<NodeId> = earlier.iter().copied().filter(suits).collect();
    if found.is_empty() { net.floats(&shape) } else { net.random.pick(&found) }
}

fn convolve(net: &mut Net, x: NodeId, _: &[NodeId]) -> Result<NodeId> {
    let (inputs, outputs, axes) = (net.shape(x)[1], channels(net), [any_window(net), any_window(net)]);
    match net.random.within(0..=5) {
        0 => net.conv_layer(x, inputs, &axes, inputs),
        1 => {
            let weights = net.weights(&[inputs, outputs, 3, 2], 2 * inputs)?;
            net.conv_transpose(x, weights, &[window(3, 2, 1), window(2, 2, 0)], &[0, 0], 1)
        }
        2 | 3 => net.same_conv(x, inputs, 3),
        _ => net.conv_layer(x, outputs, &axes, 1),
    }
}

fn linear(net: &mut Net, x: NodeId, _: &[NodeId]) -> Result<NodeId> {
    let outputs = channels(net);
    let y = net.linear(x, outputs)?;
    net.biased(y, 3)
}

fn activate(net: &mut Net, mut x: NodeId, _: &[NodeId]) -> Result<NodeId> {
    let axis = net.random.pick(&[1, 1, 1, 3]);
    if net.random.coin() {
        x = net.batch_normed(x, axis)?;
    }
    net.random.pick(&ACTIVATIONS).1(net, x, axis)
}

fn combine(net: &mut Net, x: NodeId, earlier: &[NodeId]) -> Result<NodeId> {
    let other = partner(net, x, earlier, |_, size, other| size == other || other == 1);
    match net.random.pick(&[BinaryOp::Add, BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul, BinaryOp::Max]) {
        BinaryOp::Mul => net.clamp(other, -1.0, 1.0).and_then(|gate| net.mul(gate, x)),
        op => net.binary(op, x, other),
    }
}

fn view(net: &mut Net, x: NodeId, _: &[NodeId]) -> Result<NodeId> {
    let ((axis, size), order) = (any_axis(net, x), net.random.permutation(4));
    match net.random.within(0..=4) {
        0 => net.permute(x, &order),
        1 => net.permute(x, &[0, 2, 3, 1]),
        2 => {
            let shape: Vec<usize> = order.iter().map(|&axis| net.shape(x)[axis]).collect();
            net.reshape(x, &shape)
        }
        3 => net.flip(x, axis),
        _ => {
            let (start, step) = (net.random.within(0..=size / 2), net.random.pick(&[1, 2]));
            net.slice(x, axis, Span::python(size, Some(start as i64), None, step)?)
        }
    }
}

fn join(net: &mut Net, x: NodeId, earlier: &[NodeId]) -> Result<NodeId> {
    let (axis, size) = any_axis(net, x);
    match net.random.within(0..=4) {
        0 => net.pad(x, &[[0, 0], [0, 0], [1, 0], [1, 2]], PadMode::Constant(Scalar::Float(0.0))),
        1 => net.pad(x, &[[0, 0], [0, 0], [1, 1], [1, 1]], PadMode::Reflect),
        2 => {
            let mut spans: Vec<Span> = net.shape(x).iter().map(|&size| Span::new(0, size)).collect();
            spans[axis] = Span::new(size - 1, 1);
            let first = net.slice(x, axis, Span::new(0, 1))?;
            net.update(x, &spans, first)
        }
        _ => {
            let other = partner(net, x, earlier, |at, size, other| at == axis || size == other);
            net.concat(&[other, x], axis)
        }
    }
}

fn resize(net: &mut Net, x: NodeId, _: &[NodeId]) -> Result<NodeId> {
    let (axes, (axis, size)) = ([any_window(net), any_window(net)], any_axis(net, x));
    match net.random.within(0..=2) {
        0 => net.pool(x, PoolKind::Max, &axes, false),
        1 => net.pool(x, PoolKind::Average { count_padding: false }, &axes, false),
        _ => {
            let coordinates = Coordinates::align_corners(size, size + 3);
            net.resize_axis(x, axis, size + 3, coordinates, Interpolation::Linear, false, false)
        }
    }
}

fn rows(net: &mut Net, x: NodeId, _: &[NodeId]) -> Result<NodeId> {
    let (axis, _) = any_axis(net, x);
    let y = match net.random.within(0..=3) {
        0 => net.softmax(x, axis, true)?,
        1 => net.reduce(ReduceOp::Mean, x, &[2, 3], true)?,
        2 => net.reduce(ReduceOp::Max, x, &[axis], true)?,
        _ => return net.normalize_axis(x, axis, 0.25, true).and_then(|y| net.batch_normed(y, axis)),
    };
    net.sub(x, y)
}

fn attend(net: &mut Net, x: NodeId, _: &[NodeId]) -> Result<NodeId> {
    let (scale, key) = (1.0 / net.shape(x)[3] as f32, net.clamp(x, -1.0, 1.0)?);
    if net.random.coin() {
        let options = Attention { scale: Real(scale), causal: net.random.coin(), zero_masked_rows: false };
        return net.attention([x, key, x], None, options);
    }
    let key = net.transpose(key, 2, 3)?;
    let scores = net.matmul(x, key)?;
    net.mul(scores, f64::from(scale))
}
