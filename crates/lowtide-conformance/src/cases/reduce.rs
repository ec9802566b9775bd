//! Cases for reductions, running sums, softmax and normalisation.

use lowtide_ir::{DType, ReduceOp, Scalar, ShapeText};

use super::{Cases, cycled};

const ORDERED: [ReduceOp; 4] = [ReduceOp::Max, ReduceOp::Min, ReduceOp::ArgMax, ReduceOp::ArgMin];

pub fn add(cases: &mut Cases) {
    cases.one("softmax/rows_masked_whole_beyond_f16", |net| {
        let (x, weights) = (net.floats(&[6, 16]), net.weights(&[16, 8], 16)?);
        let (scores, filler) = (net.matmul(x, weights)?, net.scalar(DType::F32, f64::from(f32::MIN)));
        let seen = net.tabulate(DType::Bool, &[6, 8], |at| Scalar::Bool(at / 8 < 4 && at % 8 < 5))?;
        let masked = net.select(seen, scores, filler)?;
        net.softmax(masked, 1, false)
    });
    add_reductions(cases);
    add_rows(cases);
}

fn add_reductions(cases: &mut Cases) {
    // Each shape is `[outer, count, inner]`, and its middle axis is reduced.
    for shape in [[1, 1, 1], [1, 20_011, 1], [37, 5, 1], [19, 1000, 1], [2, 49, 67], [1, 777, 16], [300, 2, 3]] {
        cases.many(format!("reduce/{}", ShapeText(&shape)), move |net| {
            let x = net.floats(&shape);
            let reduced =
                [ReduceOp::Sum, ReduceOp::Mean].iter().chain(&ORDERED).map(|&op| net.reduce(op, x, &[1], true));
            let reduced: Vec<_> = reduced.collect();
            reduced.into_iter().chain([net.cumsum(x, 1)]).collect()
        });
    }
    cases.many("reduce/several_axes", |net| {
        let x = net.floats(&[3, 17, 5, 6]);
        let axes: [&[usize]; 5] = [&[2, 3], &[0, 2], &[1, 3], &[0, 2, 3], &[0, 1, 2, 3]];
        axes.into_iter().map(|axes| net.reduce(ReduceOp::Mean, x, axes, false)).collect()
    });
    cases.many("reduce/after_convolution", |net| {
        let x = net.floats(&[2, 3, 7, 7]);
        let y = net.same_conv(x, 24, 3)?;
        Ok(vec![net.reduce(ReduceOp::Mean, y, &[2, 3], true)?, net.reduce(ReduceOp::Max, y, &[1], false)?])
    });
    for dtype in [DType::Bool, DType::U8, DType::I8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F64] {
        cases.many(format!("reduce/{dtype}"), move |net| {
            let x = net.typed(dtype, &[9, 3, 70]);
            let mut outputs = Vec::new();
            for axis in [1, 2] {
                outputs.extend(ORDERED.map(|op| net.reduce(op, x, &[axis], false)));
                if dtype != DType::Bool {
                    outputs.extend([net.reduce(ReduceOp::Sum, x, &[axis], false), net.cumsum(x, axis)]);
                }
            }
            outputs.into_iter().collect()
        });
    }
    cases.many("reduce/products", |net| {
        let factors = net.uniform(DType::F32, &[6, 40, 3], 0.7, 1.3);
        let (floats, integers) = (net.given(factors), net.typed(DType::I64, &[5, 20]));
        [floats, integers].into_iter().map(|x| net.reduce(ReduceOp::Product, x, &[1], false)).collect()
    });
    cases.many("reduce/ties_take_the_first", |net| {
        let x = net.given(cycled(DType::F32, &[300, 301], &[1.0, 3.0, -2.0, 3.0, -2.0, 0.0, 1.0, 1.0]));
        [0, 1].into_iter().flat_map(|axis| ORDERED.map(|op| net.reduce(op, x, &[axis], false))).collect()
    });
    cases.many("reduce/nan_and_infinity", |net| {
        let (nan, infinity) = (f64::NAN, f64::INFINITY);
        let planted = [(0, nan), (170, nan), (199, nan), (250, infinity), (310, -infinity), (399, infinity)];
        let x = net.floats_with(&[6, 100], planted.into_iter().chain((400..500).map(|at| (at, -infinity))));
        let ops = [ReduceOp::Sum].iter().chain(&ORDERED);
        ops.flat_map(|&op| [0, 1].map(|axis| net.reduce(op, x, &[axis], false))).collect()
    });
    cases.one("reduce/long_sum_keeps_its_accuracy", |net| {
        let values = net.uniform(DType::F32, &[200_000], 0.5, 1.0);
        let x = net.given(values);
        net.reduce(ReduceOp::Mean, x, &[0], false)
    });
    cases.one("reduce/f16_is_summed_in_f32", |net| {
        let x = net.given(cycled(DType::F16, &[5000, 2], &[1.0]));
        net.reduce(ReduceOp::Sum, x, &[0], false)
    });
}

fn add_rows(cases: &mut Cases) {
    for shape in [[3, 1], [70, 3], [9, 16], [5, 33], [7, 197], [4, 768], [2, 1001], [2, 12_345]] {
        cases.many(format!("softmax/{}", ShapeText(&shape)), move |net| {
            let x = net.floats(&shape);
            Ok(vec![net.softmax(x, 1, false)?, net.softmax(x, 1, true)?])
        });
        cases.many(format!("normalize/{}", ShapeText(&shape)), move |net| {
            let x = net.floats(&shape);
            let (layer, scale) = (net.normalize(x, 1, 1e-5, true)?, net.per_channel(x, 1, 0.5, 1.5)?);
            let (root, scaled) = (net.normalize(x, 1, 1e-2, false)?, net.mul(layer, scale)?);
            Ok(vec![net.biased(scaled, 1)?, net.mul(root, scale)?, net.normalize(x, 1, 0.5, true)?])
        });
    }
    cases.many("softmax/other_axes", |net| {
        let x = net.floats(&[3, 21, 4, 5]);
        (0..3).map(|axis| net.softmax(x, axis, axis == 2)).collect()
    });
    cases.many("softmax/extreme_values", |net| {
        let masked = (80..120).chain(130..160).map(|at| (at, f64::NEG_INFINITY));
        let low = (200..240).map(|at| (at, -1000.0 - (at % 3) as f64));
        let x =
            net.floats_with(&[6, 40], [(3, 500.0), (4, 499.0), (79, f64::NAN)].into_iter().chain(masked).chain(low));
        Ok(vec![net.softmax(x, 1, false)?, net.softmax(x, 1, true)?])
    });
    cases.one("normalize/far_from_zero", |net| {
        let values = net.uniform(DType::F32, &[4, 384], 28.0, 32.0);
        let x = net.given(values);
        net.normalize(x, 1, 1e-12, true)
    });
    cases.many("normalize/channels_and_groups", |net| {
        let x = net.floats(&[2, 5, 6, 7]);
        let y = net.same_conv(x, 24, 1)?;
        let (channels, groups) = (net.normalize_axis(y, 1, 1e-6, true)?, net.group_norm(y, 4, 1e-5)?);
        Ok(vec![net.batch_normed(channels, 1)?, net.biased(groups, 1)?, net.group_norm(y, 24, 1e-5)?])
    });
    cases.one("normalize/local_response", |net| {
        let x = net.floats(&[2, 9, 4, 5]);
        net.local_response_norm(x, [2, 2], 1.0, 0.1, 0.75)
    });
}
