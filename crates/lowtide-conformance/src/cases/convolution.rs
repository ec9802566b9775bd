//! Cases for ordinary and transposed convolutions, over many combinations of size, stride, dilation, padding and
//! groups.

use lowtide_error::Result;
use lowtide_ir::{DType, NodeId, WindowAxis};

use super::{Cases, window};
use crate::case::Net;

const fn dilated(size: usize, stride: usize, padding: usize, dilation: usize) -> WindowAxis {
    WindowAxis { dilation, ..window(size, stride, padding) }
}

const fn uneven(size: usize, stride: usize, before: usize, after: usize) -> WindowAxis {
    WindowAxis { padding: [before, after], ..window(size, stride, 0) }
}

/// A layer's name, input shape, number of output channels, window and number of groups.
type Layer = (&'static str, &'static [usize], usize, &'static [WindowAxis], usize);

const LAYERS: &[Layer] = &[
    ("stride_2", &[2, 16, 13, 14], 32, &[window(3, 2, 1); 2], 1),
    ("strides_differ", &[1, 5, 12, 17], 7, &[window(3, 1, 0), window(2, 3, 1)], 1),
    ("pointwise_stride_2", &[2, 32, 9, 10], 48, &[window(1, 2, 0); 2], 1),
    ("pointwise_padded", &[1, 8, 4, 5], 8, &[window(1, 1, 2); 2], 1),
    ("stride_over_size", &[1, 4, 15, 15], 6, &[window(2, 4, 0); 2], 1),
    ("no_padding", &[1, 16, 9, 20], 16, &[window(3, 1, 0); 2], 1),
    ("dilated", &[1, 17, 11, 12], 9, &[dilated(3, 1, 2, 2); 2], 1),
    ("dilated_past_the_input", &[1, 32, 7, 7], 32, &[dilated(3, 1, 12, 12); 2], 1),
    ("dilated_and_strided", &[2, 3, 16, 15], 5, &[dilated(3, 2, 1, 3), dilated(2, 3, 0, 2)], 1),
    ("same_padding_stride_2", &[1, 8, 10, 10], 16, &[uneven(3, 2, 0, 1); 2], 1),
    ("uneven_padding", &[1, 3, 6, 7], 4, &[uneven(4, 1, 3, 0), uneven(2, 1, 0, 5)], 1),
    ("aligned_axes_differ", &[3, 16, 16, 15], 24, &[dilated(3, 2, 1, 3), dilated(2, 3, 0, 2)], 1),
    ("aligned_uneven_padding", &[3, 72, 6, 7], 40, &[uneven(4, 1, 3, 0), uneven(2, 1, 0, 5)], 1),
    ("aligned_patches", &[2, 8, 9, 11], 16, &[window(2, 2, 1), window(3, 3, 0)], 1),
    ("thin_axes_differ", &[2, 3, 27, 41], 40, &[dilated(3, 2, 1, 3), dilated(2, 1, 4, 2)], 1),
    ("thin_and_wide", &[3, 7, 9, 35], 72, &[uneven(5, 1, 3, 0), uneven(7, 2, 0, 5)], 1),
    ("1x7", &[1, 24, 8, 9], 24, &[window(1, 1, 0), window(7, 1, 3)], 1),
    ("7x1", &[1, 24, 8, 9], 24, &[window(7, 1, 3), window(1, 1, 0)], 1),
    ("5x5", &[3, 6, 7, 6], 10, &[window(5, 1, 2); 2], 1),
    ("one_pixel", &[3, 40, 1, 1], 24, &[window(3, 1, 1); 2], 1),
    ("one_column", &[1, 8, 37, 1], 8, &[window(3, 1, 1); 2], 1),
    ("whole_input", &[2, 16, 7, 7], 33, &[window(7, 1, 0); 2], 1),
    ("wide_rows", &[1, 8, 3, 301], 16, &[window(3, 1, 1); 2], 1),
    ("large_batch", &[33, 8, 4, 4], 16, &[window(3, 1, 1); 2], 1),
    ("grouped_odd", &[2, 15, 7, 8], 21, &[window(3, 1, 1); 2], 3),
    ("grouped_by_4", &[1, 128, 7, 7], 128, &[window(3, 2, 1); 2], 32),
    ("grouped_by_24", &[1, 48, 6, 9], 48, &[window(3, 1, 1); 2], 2),
    ("grouped_pointwise", &[1, 64, 5, 5], 128, &[window(1, 1, 0); 2], 2),
    ("grouped_to_one", &[1, 12, 6, 6], 4, &[window(3, 1, 1); 2], 4),
    ("depthwise_3", &[1, 3, 9, 9], 3, &[window(3, 1, 1); 2], 3),
    ("depthwise_33", &[2, 33, 9, 21], 33, &[window(3, 1, 1); 2], 33),
    ("depthwise_stride_2", &[1, 64, 15, 14], 64, &[uneven(3, 2, 0, 1); 2], 64),
    ("depthwise_5x5", &[2, 72, 11, 11], 72, &[window(5, 2, 2); 2], 72),
    ("depthwise_7x7", &[1, 96, 7, 14], 96, &[window(7, 1, 3); 2], 96),
    ("depthwise_stride_3", &[2, 24, 9, 23], 24, &[window(2, 1, 0), window(4, 3, 1)], 24),
    ("depthwise_dilated", &[1, 20, 10, 10], 20, &[dilated(3, 1, 4, 4); 2], 20),
    ("depthwise_pointwise", &[1, 18, 4, 4], 18, &[window(1, 1, 0); 2], 18),
    ("depthwise_multiplier_2", &[1, 16, 8, 8], 32, &[window(3, 1, 1); 2], 16),
    ("depthwise_multiplier_3", &[2, 5, 8, 7], 15, &[window(3, 2, 1); 2], 5),
    ("1d", &[2, 5, 50], 17, &[window(3, 1, 1)], 1),
    ("1d_audio", &[1, 1, 1600], 32, &[window(10, 5, 0)], 1),
    ("1d_long_grouped", &[1, 32, 40], 32, &[window(128, 1, 64)], 4),
    ("1d_causal_depthwise", &[1, 24, 31], 24, &[uneven(4, 1, 3, 0)], 24),
    ("3d", &[2, 3, 5, 6, 7], 8, &[window(3, 1, 1); 3], 1),
    ("3d_strided_grouped", &[1, 4, 7, 6, 6], 6, &[dilated(2, 2, 1, 2), window(3, 2, 1), window(1, 1, 0)], 2),
    ("layer_stem", &[1, 3, 56, 56], 64, &[window(7, 2, 3); 2], 1),
    ("layer_patches", &[1, 3, 64, 48], 192, &[window(16, 16, 0); 2], 1),
    ("layer_early", &[1, 64, 28, 28], 64, &[window(3, 1, 1); 2], 1),
    ("layer_middle", &[2, 128, 14, 14], 72, &[window(3, 1, 1); 2], 1),
    ("layer_late", &[1, 512, 7, 7], 136, &[window(3, 1, 1); 2], 1),
    ("layer_squeeze", &[1, 2048, 7, 7], 128, &[window(1, 1, 0); 2], 1),
    ("layer_expand", &[4, 64, 24, 24], 256, &[window(1, 1, 0); 2], 1),
];

/// The transposed convolutions, each with its output padding.
const TRANSPOSED: &[(Layer, usize)] = &[
    (("2x2", &[1, 32, 6, 7], 16, &[window(2, 2, 0); 2], 1), 0),
    (("aligned", &[3, 16, 5, 6], 72, &[window(3, 2, 1); 2], 1), 0),
    (("3x3", &[2, 5, 5, 6], 7, &[window(3, 2, 1); 2], 1), 1),
    (("4x4", &[1, 16, 7, 7], 3, &[window(4, 2, 1); 2], 1), 0),
    (("stride_1", &[1, 4, 5, 5], 6, &[window(3, 1, 0); 2], 1), 0),
    (("stride_over_size", &[1, 3, 4, 4], 5, &[window(2, 3, 0); 2], 1), 2),
    (("dilated", &[1, 4, 5, 4], 4, &[dilated(3, 2, 1, 2), dilated(3, 3, 2, 2)], 1), 1),
    (("cropped", &[1, 3, 8, 8], 4, &[uneven(3, 2, 4, 1), uneven(5, 1, 0, 6)], 1), 0),
    (("one_pixel", &[2, 20, 1, 1], 8, &[window(4, 1, 0); 2], 1), 0),
    (("grouped", &[1, 6, 4, 5], 9, &[window(3, 2, 1); 2], 3), 0),
    (("depthwise", &[1, 17, 4, 5], 17, &[window(4, 2, 1); 2], 17), 0),
    (("1d", &[2, 8, 11], 4, &[window(16, 8, 4)], 1), 0),
    (("3d", &[1, 4, 3, 3, 4], 3, &[window(3, 2, 1); 3], 1), 1),
];

pub fn add(cases: &mut Cases) {
    for inputs in [1, 3, 5, 16, 17, 33, 64] {
        for size in [1, 3] {
            cases.many(format!("conv/{size}x{size}_from_{inputs}_channels"), move |net| {
                let x = net.floats(&[1, inputs, 7, 9]);
                [1, 3, 8, 17, 32, 33, 65].into_iter().map(|outputs| net.same_conv(x, outputs, size)).collect()
            });
        }
    }
    for &(name, shape, outputs, axes, groups) in LAYERS {
        cases.one(format!("conv/{name}"), move |net| {
            let x = net.floats(shape);
            let y = net.conv_layer(x, outputs, axes, groups)?;
            net.biased(y, 1)
        });
    }
    for &(layer, output_padding) in TRANSPOSED {
        cases.one(format!("conv/transposed_{}", layer.0), move |net| transposed(net, layer, output_padding));
    }
    for (channels, groups) in [(1, 1), (3, 1), (64, 1), (16, 16)] {
        cases.one(format!("conv/transposed_gaps_see_no_nan_{channels}_in_{groups}"), move |net| {
            let x = net.floats_with(&[1, channels, 5, 19], [(0, f64::NAN), (47, f64::INFINITY)]);
            let weights = net.weights(&[channels, channels / groups, 1, 2], channels)?;
            let y = net.conv_transpose(x, weights, &[window(1, 2, 0), window(2, 3, 0)], &[1, 0], groups)?;
            net.biased(y, 1)
        });
    }
    for (name, groups) in [("plain", 1), ("depthwise", 6)] {
        cases.many(format!("conv/weights_from_an_input_{name}"), move |net| {
            let (x, weights) = (net.floats(&[2, 6, 7, 8]), net.floats(&[6, 6 / groups, 3, 2]));
            let axes = [window(3, 2, 1), dilated(2, 1, 1, 2)];
            Ok(vec![net.conv(x, weights, &axes, groups)?, net.conv_transpose(x, weights, &axes, &[1, 0], groups)?])
        });
    }
    cases.many("conv/shared_weights", |net| {
        let (x, weights) = (net.floats(&[1, 8, 9, 9]), net.weights(&[8, 8, 3, 3], 72)?);
        let first = net.conv(x, weights, &[window(3, 1, 1); 2], 1)?;
        let second = net.conv(first, weights, &[window(3, 2, 0); 2], 1)?;
        Ok(vec![net.batch_normed(second, 1)?, weights])
    });
    for dtype in [DType::F16, DType::BF16] {
        cases.one(format!("conv/{dtype}_model"), move |net| {
            let (x, weights) = (net.typed(dtype, &[1, 8, 6, 6]), net.uniform(dtype, &[16, 8, 3, 3], -0.2, 0.2));
            let weights = net.stored(&weights)?;
            net.conv(x, weights, &[window(3, 1, 1); 2], 1)
        });
    }
}

fn transposed(net: &mut Net, (_, shape, outputs, axes, groups): Layer, output_padding: usize) -> Result<NodeId> {
    let mut filter = vec![shape[1], outputs / groups];
    filter.extend(axes.iter().map(|axis| axis.size));
    let (x, weights) = (net.floats(shape), net.weights(&filter, shape[1] / groups)?);
    let y = net.conv_transpose(x, weights, axes, &vec![output_padding; axes.len()], groups)?;
    let y = net.batch_normed(y, 1)?;
    net.clamp(y, -1.0, 6.0)
}
