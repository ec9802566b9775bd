//! Lowers ONNX's window functions and Fourier transforms.
//!
//! The IR has no FFT, so a transform is a matrix product with a constant table of sines and cosines.

use std::f64::consts::TAU;

use lowtide_error::{Result, ensure};
use lowtide_ir::{Builder, DType, NodeId, PadMode, Scalar, resolve_axis};

use crate::onnx::call::{Call, dims, missing, single, size};
use crate::onnx::operator::{Operator, one};

/// The longest transform. The table's size grows with the square of the length.
const MAX_LENGTH: usize = 2048;

pub const OPERATORS: &[Operator] = &[
    one("HannWindow", |b, c| window(b, c, [0.5, 0.5, 0.0])).attributes("output_datatype periodic").static_inputs(&[0]),
    one("BlackmanWindow", |b, c| window(b, c, [0.42, 0.5, 0.08]))
        .attributes("output_datatype periodic")
        .static_inputs(&[0]),
    one("HammingWindow", hamming_window).attributes("alpha beta output_datatype periodic").static_inputs(&[0]),
    one("DFT", dft).attributes("axis inverse onesided").static_inputs(&[1, 2]).widened(),
    one("STFT", stft).attributes("onesided").static_inputs(&[1, 3]).widened(),
];

fn window(b: &mut Builder, c: &Call, [level, first, second]: [f64; 3]) -> Result<NodeId> {
    let length = size(single(&c.known(b, 0)?)?.to_i64())?;
    let period = length as f64 - if c.int("periodic", 1)? != 0 { 0.0 } else { 1.0 };
    b.tabulate(c.dtype("output_datatype")?.unwrap_or(DType::F32), &[length], |n| {
        let angle = TAU * n as f64 / period;
        Scalar::Float(level - first * angle.cos() + second * (2.0 * angle).cos())
    })
}

fn hamming_window(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (alpha, beta) = if c.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    window(b, c, [c.float("alpha", alpha)?, c.float("beta", beta)?, 0.0])
}

fn known_size(b: &Builder, c: &Call, index: usize) -> Result<Option<usize>> {
    c.known_scalar(b, index)?.map(|value| size(value.to_i64())).transpose()
}

/// Transforms `[.., length, 1 or 2]`, real or complex, to `[.., bins, 2]`.
fn transform(b: &mut Builder, x: NodeId, inverse: bool, one_sided: bool) -> Result<NodeId> {
    let shape = b.shape(x).to_vec();
    let (batch, length, parts) = (&shape[..shape.len() - 2], shape[shape.len() - 2], shape[shape.len() - 1]);
    ensure!(length > 0 && matches!(parts, 1 | 2), Input, "{} is not a real or complex signal", b.ty(x));
    ensure!(length <= MAX_LENGTH, Unsupported, "it transforms {length} samples; the limit is {MAX_LENGTH}");
    let bins = if one_sided { length / 2 + 1 } else { length };
    let (sign, scale) = if inverse { (1.0, 1.0 / length as f64) } else { (-1.0, 1.0) };
    let turns: Vec<_> = (0..length).map(|step| (sign * TAU * step as f64 / length as f64).sin_cos()).collect();
    let table = b.tabulate(b.dtype(x), &[length * parts, bins * 2], |n| {
        let (row, column) = (n / (bins * 2), n % (bins * 2));
        let (sine, cosine) = turns[row / parts * (column / 2) % length];
        Scalar::Float(scale * [[cosine, sine], [-sine, cosine]][row % parts][column % 2])
    })?;
    let rows = b.reshape(x, &[batch.iter().product(), length * parts])?;
    let spectra = b.matmul(rows, table)?;
    b.reshape(spectra, &[batch, &[bins, 2]].concat())
}

fn dft(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, inverse, one_sided) = (c.input(0)?, c.flag("inverse")?, c.flag("onesided")?);
    ensure!(!(inverse && one_sided), Unsupported, "lowtide lacks the inverse of a one-sided transform");
    let axis = if c.opset < 20 { c.int("axis", 1)? } else { c.known_scalar(b, 2)?.map_or(-2, Scalar::to_i64) };
    let (axis, rank) = (resolve_axis(axis, b.rank(x))?, b.rank(x));
    ensure!(axis + 1 < rank, Input, "the last axis holds the parts of a number, and cannot be transformed");
    let mut amounts = vec![[0, 0]; rank];
    amounts[axis][1] = known_size(b, c, 1)?.map_or(0, |length| length as i64 - b.shape(x)[axis] as i64);
    let x = b.pad(x, &amounts, PadMode::Constant(Scalar::Int(0)))?;
    let x = b.transpose(x, axis, rank - 2)?;
    let spectra = transform(b, x, inverse, one_sided)?;
    b.transpose(spectra, axis, rank - 2)
}

fn stft(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, window) = (c.input(0)?, c.optional(2)?);
    // PyTorch leaves out the last axis of a real signal.
    let x = if b.rank(x) == 2 { b.unsqueeze(x, 2)? } else { x };
    let ([_, samples, _], step) = (dims(b, x)?, known_size(b, c, 1)?.ok_or_else(|| missing("frame_step"))?);
    let length = known_size(b, c, 3)?.or(window.map(|window| b.ty(window).elements())).unwrap_or(samples);
    ensure!(step > 0 && length <= samples, Input, "{samples} samples do not make frames of {length}, {step} apart");
    let shape = [(samples - length) / step + 1, length];
    let indices = b.tabulate(DType::I32, &shape, |n| Scalar::Int((n / length * step + n % length) as i64))?;
    let mut frames = b.gather(x, indices, 1, false)?;
    if let Some(window) = window {
        let window = b.reshape(window, &[length, 1])?;
        frames = b.mul(frames, window)?;
    }
    transform(b, frames, false, c.int("onesided", 1)? != 0)
}
