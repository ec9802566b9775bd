//! Lowers TensorFlow's convolutions. Its filters have the shape `[taps.., input channels, output channels]`.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{NodeId, ShapeText, WindowAxis};

use super::call::Call;
use super::window::window;
use super::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Conv2D", |c| convolve(c, false)),
    one("Conv3D", |c| convolve(c, false)),
    one("DepthwiseConv2dNative", |c| convolve(c, true)),
    one("Conv2DBackpropInput", |c| convolve_transposed(c, false)).static_inputs(&[0]),
    one("Conv3DBackpropInputV2", |c| convolve_transposed(c, false)).static_inputs(&[0]),
    one("DepthwiseConv2dNativeBackpropInput", |c| convolve_transposed(c, true)).static_inputs(&[0]),
];

/// Rearranges the filter, input 1, to `[output channels, input channels of a group, taps..]`. Also returns the number
/// of groups for an input with `channels`. A depthwise filter is stored as `[taps.., channels, multiplier]`.
fn weights(c: &mut Call, channels: usize, is_depthwise: bool) -> Result<(NodeId, usize)> {
    let (mut filter, shape) = (c.input(1)?, c.shape(c.input(1)?));
    let [ref taps @ .., inputs @ (1..), outputs] = shape[..] else {
        bail!(Model, "{} is not a filter's shape", ShapeText(&shape))
    };
    let fits = if is_depthwise { channels == inputs } else { channels > 0 && channels.is_multiple_of(inputs) };
    ensure!(fits, Input, "it expects {inputs} channels, but was given {channels}");
    if is_depthwise {
        filter = c.builder.reshape(filter, &[taps, &[1, inputs * outputs]].concat())?;
    }
    let order: Vec<usize> = [taps.len() + 1, taps.len()].into_iter().chain(0..taps.len()).collect();
    Ok((c.builder.permute(filter, &order)?, if is_depthwise { channels } else { channels / inputs }))
}

fn filter_window(c: &Call, sizes: &[usize], weights: NodeId) -> Result<Vec<WindowAxis>> {
    window(c, sizes, &c.builder.shape(weights)[2..], c.node.ints("strides")?, c.node.ints("dilations")?)
}

fn convolve(c: &mut Call, is_depthwise: bool) -> Result<NodeId> {
    c.with_channels_first(c.input(0)?, |c, x| {
        let shape = c.shape(x);
        let (weights, groups) = weights(c, shape[1], is_depthwise)?;
        c.builder.conv(x, weights, &filter_window(c, &shape[2..], weights)?, groups)
    })
}

/// Lowers a transposed convolution. TensorFlow defines it as the gradient of a convolution, and input 0 is the shape of
/// that convolution's input.
fn convolve_transposed(c: &mut Call, is_depthwise: bool) -> Result<NodeId> {
    c.with_channels_first(c.input(2)?, |c, x| {
        let (given, mut shape) = (c.shape(x), c.sizes(0)?);
        if let ([height, width], [_, _, channels, _]) = (&shape[..], &c.shape(c.input(1)?)[..]) {
            shape = vec![given[0], *channels, *height, *width];
        } else if shape.len() == given.len() && !c.is_channels_first()? {
            shape[1..].rotate_right(1);
        }
        ensure!(shape.len() == given.len() && shape[0] == given[0], Input, "its sizes do not suit its input");
        let (weights, groups) = weights(c, shape[1], is_depthwise)?;
        let window = filter_window(c, &shape[2..], weights)?;
        let mut unreached = Vec::new();
        for ((axis, &size), &count) in window.iter().zip(&shape[2..]).zip(&given[2..]) {
            ensure!(axis.count(size, false)? == count, Input, "an axis of {count} cannot come from one of {size}");
            unreached.push((size + axis.padding[0] + axis.padding[1] - axis.reach()) % axis.stride);
        }
        c.builder.conv_transpose(x, weights, &window, &unreached, groups)
    })
}
