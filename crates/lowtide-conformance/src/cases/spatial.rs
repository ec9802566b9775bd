//! Cases for pooling, resizing and image preprocessing.

use lowtide_ir::{ChannelOrder, Coordinates, DType, Image, ImageLayout, Interpolation, Layout, PoolKind, Rounding};
use lowtide_ir::{PadMode, ShapeText, UnaryOp, WindowAxis};

use super::{Cases, window};

const KINDS: [PoolKind; 3] =
    [PoolKind::Max, PoolKind::Average { count_padding: true }, PoolKind::Average { count_padding: false }];

/// Each case's name, input shape and window, and whether the last window may extend past the padding.
const POOLS: &[(&str, &[usize], &[WindowAxis], bool)] = &[
    ("2x2", &[2, 16, 8, 10], &[window(2, 2, 0); 2], false),
    ("3x3_stride_2", &[1, 64, 23, 22], &[window(3, 2, 1); 2], false),
    ("3x3_same", &[1, 33, 6, 7], &[window(3, 1, 1); 2], false),
    ("one_channel", &[3, 1, 9, 9], &[window(3, 2, 0); 2], false),
    ("overhanging", &[1, 5, 8, 9], &[window(3, 2, 0), window(4, 3, 1)], true),
    ("dilated", &[1, 3, 11, 11], &[WindowAxis { dilation: 2, ..window(3, 2, 1) }; 2], true),
    ("uneven_padding", &[1, 17, 6, 6], &[WindowAxis { padding: [0, 1], ..window(3, 2, 0) }; 2], false),
    ("larger_than_the_input", &[1, 8, 5, 5], &[window(13, 1, 6); 2], false),
    ("whole_input", &[2, 70, 7, 7], &[window(7, 1, 0); 2], false),
    ("1d", &[2, 6, 41], &[window(5, 3, 2)], true),
    ("3d", &[1, 3, 5, 6, 7], &[window(3, 2, 1); 3], false),
];

pub fn add(cases: &mut Cases) {
    add_pools(cases);
    add_resizes(cases);
    add_pictures(cases);
}

fn add_pools(cases: &mut Cases) {
    for &(name, shape, axes, ceil) in POOLS {
        cases.many(format!("pool/{name}"), move |net| {
            let x = net.floats(shape);
            KINDS.into_iter().map(|kind| net.pool(x, kind, axes, ceil)).collect()
        });
    }
    for sizes in [[1, 1], [3, 5], [4, 7], [11, 12]] {
        cases.many(format!("pool/adaptive_to_{}", ShapeText(&sizes)), move |net| {
            let x = net.floats(&[2, 5, 9, 10]);
            KINDS[..2].iter().map(|&kind| net.adaptive_pool(x, kind, &sizes)).collect()
        });
    }
    cases.many("pool/nan_and_infinity", |net| {
        let planted = [(0, f64::NAN), (50, f64::NAN), (100, f64::INFINITY), (719, f64::NAN)];
        let x =
            net.floats_with(&[1, 20, 6, 6], planted.into_iter().chain((180..216).map(|at| (at, f64::NEG_INFINITY))));
        KINDS.into_iter().map(|kind| net.pool(x, kind, &[window(3, 2, 1); 2], false)).collect()
    });
    cases.one("pool/bytes", |net| {
        let x = net.typed(DType::U8, &[1, 3, 8, 8]);
        net.pool(x, PoolKind::Max, &[window(2, 2, 0); 2], false)
    });
}

fn add_resizes(cases: &mut Cases) {
    cases.one("resize/between_instance_norm_and_conv", |net| {
        let x = net.floats(&[2, 12, 5, 7]);
        let x = net.group_norm(x, 12, 1e-5)?;
        let mut x = net.unary(UnaryOp::Relu, x)?;
        for (axis, size) in [(2, 10), (3, 14)] {
            let nearest = Interpolation::Nearest(Rounding::HalfUp);
            x = net.resize_axis(x, axis, size, Coordinates::HalfPixel { scale: 0.5 }, nearest, false, false)?;
        }
        let x = net.pad(x, &[[0, 0], [0, 0], [1, 1], [1, 1]], PadMode::Reflect)?;
        net.same_conv(x, 8, 3)
    });
    let methods = [
        ("nearest", Interpolation::Nearest(Rounding::HalfUp), false),
        ("linear", Interpolation::Linear, false),
        ("linear_antialiased", Interpolation::Linear, true),
        ("cubic", Interpolation::Cubic(-0.75), false),
        ("cubic_antialiased", Interpolation::Cubic(-0.5), true),
    ];
    for (name, method, antialias) in methods {
        cases.many(format!("resize/{name}"), move |net| {
            let planes = net.floats(&[2, 3, 9, 14]);
            let pixels = net.same_conv(planes, 21, 1)?;
            let mut outputs = Vec::new();
            for (mut x, sizes, align) in [(planes, [18, 28], false), (pixels, [20, 17], true), (pixels, [4, 3], false)]
            {
                for (axis, size) in [2, 3].into_iter().zip(sizes) {
                    let input = net.shape(x)[axis];
                    let half_pixel = Coordinates::HalfPixel { scale: input as f64 / size as f64 };
                    let coordinates = if align { Coordinates::align_corners(input, size) } else { half_pixel };
                    x = net.resize_axis(x, axis, size, coordinates, method, antialias, antialias)?;
                }
                outputs.push(x);
            }
            Ok(outputs)
        });
    }
    cases.one("resize/zero_weights_skip_nan", |net| {
        let x = net.floats_with(&[4, 19], (0..19).map(|at| (at, f64::NAN)));
        net.resample(x, 0, 3, 2, |row| vec![(0, 0.0), (row + 1, 0.5)])
    });
    cases.one("resize/one_pixel_into_a_concat", |net| {
        let (x, skip) = (net.floats(&[1, 8, 1, 1]), net.floats(&[1, 5, 6, 6]));
        let coordinates = Coordinates::HalfPixel { scale: 1.0 / 6.0 };
        let spread = [2, 3]
            .into_iter()
            .try_fold(x, |x, axis| net.resize_axis(x, axis, 6, coordinates, Interpolation::Linear, false, false))?;
        let joined = net.concat(&[skip, spread], 1)?;
        net.same_conv(joined, 4, 3)
    });
}

fn add_pictures(cases: &mut Cases) {
    let normalised = Image { mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], ..Image::default() };
    let resized = Image { size: Some((16, 20)), ..normalised.clone() };
    let packed = Layout::contiguous(&[45, 61, 3]);
    let nearest = Interpolation::Nearest(Rounding::HalfUp);
    let pictures = [
        ("as_it_is", DType::U8, packed.clone(), normalised),
        ("shrunk", DType::U8, packed.clone(), resized.clone()),
        ("enlarged", DType::U8, Layout::contiguous(&[2, 7, 9, 3]), resized.clone()),
        ("cropped", DType::U8, packed.clone(), Image { shorter_side: Some(23), ..resized.clone() }),
        ("nearest", DType::U8, packed.clone(), Image { interpolation: nearest, ..resized.clone() }),
        ("cubic", DType::U8, packed.clone(), Image { interpolation: Interpolation::Cubic(-0.5), ..resized.clone() }),
        ("bgr", DType::U8, packed.clone(), Image { channels: ChannelOrder::Bgr, antialias: false, ..resized.clone() }),
        ("to_grey", DType::U8, packed.clone(), Image { channels: ChannelOrder::Gray, ..resized.clone() }),
        ("from_grey", DType::U8, Layout::contiguous(&[30, 31, 1]), resized.clone()),
        ("pitched_rgba", DType::U8, Layout { strides: vec![256, 4, 1], ..packed.clone() }, resized.clone()),
        ("reversed_channels", DType::U8, Layout { strides: vec![183, 3, -1], ..packed.clone() }, resized.clone()),
        ("16_bit", DType::U16, packed.clone(), resized.clone()),
        ("floats", DType::F32, packed, Image { layout: ImageLayout::Nhwc, scale: 1.0, ..resized.clone() }),
    ];
    for (name, dtype, layout, image) in pictures {
        cases.one(format!("image/{name}"), move |net| {
            let pixels = net.laid_out(dtype, layout.clone());
            net.prepare_image(pixels, ChannelOrder::Rgb, &image)
        });
    }
    cases.one("image/into_a_convolution", move |net| {
        let pixels = net.typed(DType::U8, &[90, 160, 3]);
        let x = net.prepare_image(pixels, ChannelOrder::Rgb, &resized)?;
        net.same_conv(x, 16, 3)
    });
}
