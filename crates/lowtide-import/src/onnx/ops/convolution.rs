//! Lowers ONNX's convolutions, and reads the window attributes that they share with pooling.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Builder, NodeId, Span, Summation, UnaryOp, WindowAxis};

use crate::onnx::call::{Call, dims, size};
use crate::onnx::operator::{Operator, many, one};

pub const ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";

pub const OPERATORS: &[Operator] = &[
    one("Conv", |b, c| conv(b, c, c.input(0)?, c.input(1)?, Summation::Rounded).and_then(|y| add_bias(b, c, y)))
        .attributes(ATTRIBUTES)
        .widened(),
    one("ConvTranspose", conv_transpose)
        .attributes("auto_pad dilations group kernel_shape output_padding output_shape pads strides")
        .widened(),
    many("CausalConvWithState", causal_conv).attributes("activation dilation").widened(),
    one("Col2Im", col_to_im).attributes("dilations pads strides").static_inputs(&[1, 2]).widened(),
];

#[derive(Clone, Copy, PartialEq)]
pub enum AutoPad {
    Explicit,
    Valid,
    Same { extra_after: bool },
}

pub fn auto_pad(c: &Call) -> Result<AutoPad> {
    let options = [
        ("NOTSET", AutoPad::Explicit),
        ("VALID", AutoPad::Valid),
        ("SAME_UPPER", AutoPad::Same { extra_after: true }),
        ("SAME_LOWER", AutoPad::Same { extra_after: false }),
    ];
    c.choice("auto_pad", &options)
}

/// The spatial sizes of `x`, which follow the batch and the channels.
pub fn spatial(b: &Builder, x: NodeId) -> Result<Vec<usize>> {
    ensure!(b.rank(x) >= 3, Input, "it expects a batch, channels and further axes, but was given {}", b.ty(x));
    Ok(b.shape(x)[2..].to_vec())
}

/// A sliding window of size `kernel`, placed by the node's attributes. `SAME` padding is left at zero.
pub fn explicit_window(c: &Call, kernel: &[usize]) -> Result<Vec<WindowAxis>> {
    let axes = kernel.len();
    let (strides, dilations) = (c.sizes("strides", axes, 1)?, c.sizes("dilations", axes, 1)?);
    let pads = if auto_pad(c)? == AutoPad::Explicit { c.sizes("pads", 2 * axes, 0)? } else { vec![0; 2 * axes] };
    let axis = |i: usize| {
        let axis = WindowAxis {
            size: kernel[i],
            stride: strides[i],
            dilation: dilations[i],
            padding: [pads[i], pads[axes + i]],
        };
        // This call is only a check. It refuses sizes that would overflow later arithmetic.
        axis.with_same_padding(1, true).map(|_| axis)
    };
    (0..axes).map(axis).collect()
}

pub fn window(c: &Call, input: &[usize], kernel: &[usize]) -> Result<Vec<WindowAxis>> {
    ensure!(
        input.len() == kernel.len(),
        Input,
        "it slides over {} axes, but the input has {}",
        kernel.len(),
        input.len()
    );
    let window = explicit_window(c, kernel)?;
    let AutoPad::Same { extra_after } = auto_pad(c)? else { return Ok(window) };
    window.iter().zip(input).map(|(axis, &size)| axis.with_same_padding(size, extra_after)).collect()
}

fn kernel(b: &Builder, c: &Call, weights: NodeId) -> Result<Vec<usize>> {
    let kernel = spatial(b, weights)?;
    let agrees = c.attribute("kernel_shape").is_none() || c.sizes("kernel_shape", kernel.len(), 0)? == kernel;
    ensure!(agrees, Model, "`kernel_shape` disagrees with weights of type {}", b.ty(weights));
    Ok(kernel)
}

pub fn conv(b: &mut Builder, c: &Call, x: NodeId, weights: NodeId, summation: Summation) -> Result<NodeId> {
    let window = window(c, &spatial(b, x)?, &kernel(b, c, weights)?)?;
    b.conv_with(x, weights, &window, c.count("group", Some(1))?, summation)
}

fn add_bias(b: &mut Builder, c: &Call, y: NodeId) -> Result<NodeId> {
    c.optional(2)?.map_or(Ok(y), |bias| b.add_channel_bias(y, bias))
}

fn conv_transpose(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let [x, weights] = c.first()?;
    let (input, mut window) = (spatial(b, x)?, explicit_window(c, &kernel(b, c, weights)?)?);
    let (mut extra, auto_pad) = (c.sizes("output_padding", window.len(), 0)?, auto_pad(c)?);
    // Some writers put the batch and the channels in `output_shape` too.
    let requested = c.ints("output_shape")?.filter(|shape| !shape.is_empty());
    let requested = requested.map(|shape| &shape[shape.len().saturating_sub(window.len())..]);
    for (index, (axis, &len)) in window.iter_mut().zip(&input).enumerate() {
        let stretched = len.saturating_mul(axis.stride);
        let wanted = match (requested.map(|shape| shape.get(index)), auto_pad) {
            (Some(Some(&wanted)), _) => size(wanted)?,
            (Some(None), _) => bail!(Model, "`output_shape` has too few entries"),
            (None, AutoPad::Same { .. }) => stretched,
            (None, _) => continue,
        };
        let full = stretched.saturating_sub(axis.stride).saturating_add(axis.reach() + extra[index]);
        ensure!(requested.is_some() || full >= wanted, Unsupported, "`auto_pad` with a stride wider than the kernel");
        let (less, total) = (full.saturating_sub(wanted) / 2, full.saturating_sub(wanted));
        let extra_after = auto_pad == AutoPad::Same { extra_after: true };
        axis.padding = if extra_after { [less, total - less] } else { [total - less, less] };
        extra[index] += wanted.saturating_sub(full);
    }
    let y = b.conv_transpose(x, weights, &window, &extra, c.count("group", Some(1))?)?;
    add_bias(b, c, y)
}

fn causal_conv(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let [x, weights] = c.first()?;
    let ([batch, channels, length], [_, _, taps]) = (dims(b, x)?, dims(b, weights)?);
    let window = WindowAxis { size: taps, dilation: c.count("dilation", Some(1))?, ..WindowAxis::POINT };
    let history = taps.saturating_sub(1).saturating_mul(window.dilation);
    let past = c.optional(3)?.map_or_else(|| b.full(b.dtype(x), &[batch, channels, history], 0.0), Ok)?;
    ensure!(dims::<3>(b, past)?[2] == history, Input, "its state needs {history} steps, but is {}", b.ty(past));
    let extended = b.concat(&[past, x], 2)?;
    let y = if length == 0 { x } else { b.conv(extended, weights, &[window], channels)? };
    let mut y = add_bias(b, c, y)?;
    if c.choice("activation", &[("none", false), ("silu", true), ("swish", true)])? {
        y = b.unary(UnaryOp::Silu, y)?;
    }
    Ok(vec![y, b.slice(extended, 2, Span::new(length, history))?])
}

/// Lowers `Col2Im` as a transposed convolution, in which each input channel feeds one tap.
fn col_to_im(b: &mut Builder, c: &Call) -> Result<NodeId> {
    let (x, image, block) = (c.input(0)?, c.known_sizes(b, 1)?, c.known_sizes(b, 2)?);
    let taps = lowtide_ir::TensorType::new(b.dtype(x), block.clone())?.elements();
    let (window, [batch, depth, _]) = (window(c, &image, &block)?, dims(b, x)?);
    let counts = window.iter().zip(&image).map(|(axis, &len)| axis.count(len, false)).collect::<Result<Vec<_>>>()?;
    let uncovered =
        |(axis, len): (&WindowAxis, &usize)| (len + axis.padding[0] + axis.padding[1] - axis.reach()) % axis.stride;
    let extra: Vec<usize> = window.iter().zip(&image).map(uncovered).collect();
    let x = b.reshape(x, &[&[batch, depth], &counts[..]].concat())?;
    let weights =
        b.tabulate(b.dtype(x), &[&[depth, 1], &block[..]].concat(), |n| (n / taps % taps == n % taps).into())?;
    ensure!(depth.is_multiple_of(taps), Input, "{depth} rows do not make blocks of {taps}");
    b.conv_transpose(x, weights, &window, &extra, depth / taps)
}
