//! Lowers `Dequantize`, and the `FakeQuant*` operators that quantisation-aware training leaves in a graph.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{DType, NodeId, Scalar, UnaryOp, resolve_axis};

use super::call::Call;
use super::{Operator, one};
use crate::selection::extremes;
use crate::tensorflow::proto::DataType;

pub(super) const OPERATORS: &[Operator] = &[
    one("Dequantize", dequantize).static_inputs(&[1, 2]),
    one("FakeQuantWithMinMaxVars", |c| fake_quantize(c, &ranges(c)?)).static_inputs(&[1, 2]),
    one("FakeQuantWithMinMaxVarsPerChannel", |c| fake_quantize(c, &ranges(c)?)).static_inputs(&[1, 2]),
    one("FakeQuantWithMinMaxArgs", |c| {
        fake_quantize(c, &[(c.node.float_or("min", -6.0)? as f32, c.node.float_or("max", 6.0)? as f32)])
    }),
];

/// The minimum and maximum of the whole tensor, or of each channel.
fn ranges(c: &Call) -> Result<Vec<(f32, f32)>> {
    let (low, high) = (c.known(1)?.to_f64s(), c.known(2)?.to_f64s());
    ensure!(low.len() == high.len(), Input, "it has {} minima and {} maxima", low.len(), high.len());
    Ok(low.into_iter().zip(high).map(|(low, high)| (low as f32, high as f32)).collect())
}

/// Turns `N` numbers for each channel into `N` tensors that broadcast along `axis` of `x`.
fn per_channel<const N: usize>(c: &mut Call, x: NodeId, axis: i64, channels: &[[f32; N]]) -> Result<[NodeId; N]> {
    let mut columns = [x; N];
    for (index, column) in columns.iter_mut().enumerate() {
        let vector =
            c.tabulate(DType::F32, &[channels.len()], |channel| Scalar::Float(channels[channel][index].into()))?;
        *column = match channels {
            [_] => c.builder.reshape(vector, &[])?,
            _ => c.builder.along_axis(vector, x, resolve_axis(axis, c.builder.rank(x))?)?,
        };
    }
    Ok(columns)
}

fn dequantize(c: &mut Call) -> Result<NodeId> {
    let (x, mode, is_narrow) = (c.input(0)?, c.node.text_or("mode", "MIN_COMBINED")?, c.node.flag("narrow_range")?);
    ensure!(c.builder.dtype(x).is_integer(), Input, "it expects integers, but was given {}", c.builder.dtype(x));
    let [lowest, highest] = extremes(c.builder.dtype(x)).map(|limit| limit.to_f64() as f32);
    let scale_and_shift = |(low, high): (f32, f32)| {
        let step = (high - low) / (highest - lowest);
        Ok(match mode {
            "MIN_FIRST" if step != 0.0 => [step, (low / step).round() * step - lowest * step],
            "MIN_COMBINED" | "MIN_FIRST" => [step, low - lowest * step],
            "SCALED" if lowest == 0.0 => [high / highest, 0.0],
            "SCALED" => [(low / (lowest + f32::from(is_narrow))).max(high / highest), 0.0],
            other => bail!(Unsupported, "mode {other} is not supported"),
        })
    };
    let channels = ranges(c)?.into_iter().map(scale_and_shift).collect::<Result<Vec<_>>>()?;
    let [scale, shift] = per_channel(c, x, c.node.int_or("axis", -1)?, &channels)?;
    let floats = c.builder.cast(x, DType::F32)?;
    let scaled = c.builder.mul(floats, scale)?;
    let shifted = c.builder.add(scaled, shift)?;
    c.builder.cast(shifted, c.dtype_or("dtype", DataType::FLOAT)?)
}

fn fake_quantize(c: &mut Call, ranges: &[(f32, f32)]) -> Result<NodeId> {
    let (x, bits) = (c.input(0)?, c.node.int_or("num_bits", 8)?);
    ensure!((2..=16).contains(&bits), Model, "{bits} bits are not valid");
    let (lowest, highest) = (f32::from(c.node.flag("narrow_range")?), ((1 << bits) - 1) as f32);
    // As in TensorFlow, the range is nudged so that zero falls exactly on a quantisation level.
    let nudge = |&(low, high): &(f32, f32)| {
        let step = (high - low) / (highest - lowest);
        let zero = (lowest - low / step).clamp(lowest, highest).round();
        if step == 0.0 {
            [0.0; 4]
        } else {
            [(lowest - zero) * step, (highest - zero) * step, step, (highest - lowest) / (high - low)]
        }
    };
    let [low, high, step, per_step] = per_channel(c, x, -1, &ranges.iter().map(nudge).collect::<Vec<_>>())?;
    let clamped = c.builder.clamp(x, low, high)?;
    let above_low = c.builder.sub(clamped, low)?;
    let steps = c.builder.mul(above_low, per_step)?;
    let halfway = c.builder.add(steps, 0.5)?;
    let level = c.builder.unary(UnaryOp::Floor, halfway)?;
    let rounded = c.builder.mul(level, step)?;
    c.builder.add(rounded, low)
}
