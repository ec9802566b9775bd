//! Cases at the sizes where a GPU changes its method, so that every tile size of a product runs, as do sums that are
//! split among thread blocks.

use lowtide_ir::{DType, ReduceOp};

use super::epilogue::ACTIVATIONS;
use super::{Cases, window};

pub fn add(cases: &mut Cases) {
    // The rows, depth and columns of each product. None of them is a whole number of tiles.
    let sizes =
        [[3, 9000, 1020], [50, 2312, 100], [4100, 264, 30], [1000, 392, 508], [8200, 264, 124], [4100, 264, 508]];
    for [rows, depth, columns] in sizes {
        cases.one(format!("tiles/linear_{rows}x{depth}x{columns}"), move |net| {
            // The matrix is computed from two small inputs, so that it lies in the arena, where it is aligned.
            let (row, column) = (net.floats(&[depth]), net.floats(&[rows, 1]));
            let x = net.add(row, column)?;
            let y = net.linear(x, columns)?;
            let y = net.biased(y, 1)?;
            let residual = net.floats(&[rows, columns]);
            net.add(y, residual)
        });
    }
    for (name, activate) in ACTIVATIONS {
        cases.many(format!("tiles/aligned_{name}"), move |net| {
            let x = net.floats_with(&[2, 40, 9, 11], [(25, f64::NAN), (300, 100.0), (700, -100.0)]);
            let mut layer = || net.same_conv(x, 72, 1).and_then(|y| net.biased(y, 1));
            let [residual, before, after, alone] = [layer()?, layer()?, layer()?, layer()?];
            let (sum, active) = (net.add(before, residual)?, activate(net, after, 1)?);
            let picture = net.floats_with(&[1, 3, 9, 19], [(25, f64::NAN), (300, 100.0)]);
            let first = net.same_conv(picture, 24, 3).and_then(|y| net.biased(y, 1))?;
            Ok(vec![
                activate(net, sum, 1)?,
                net.add(residual, active)?,
                activate(net, alone, 1)?,
                activate(net, first, 1)?,
            ])
        });
    }
    for [side, inputs, outputs, size] in [[35, 64, 56, 3], [27, 56, 120, 3], [19, 520, 184, 1], [22, 520, 248, 1]] {
        cases.one(format!("tiles/aligned_{side}x{inputs}x{outputs}"), move |net| {
            let x = net.floats(&[2, inputs, side, side]);
            let (y, residual) = (net.same_conv(x, outputs, size)?, net.floats(&[2, outputs, side, side]));
            net.add(y, residual)
        });
    }
    for (name, activate) in ACTIVATIONS.into_iter().filter(|(name, _)| name.contains("relu")) {
        for [side, outputs] in [[11, 32], [45, 20]] {
            cases.one(format!("tiles/narrow_{side}x{outputs}_{name}"), move |net| {
                let x = net.floats(&[1, 40, side, side]);
                let (y, residual) = (net.same_conv(x, outputs, 3)?, net.same_conv(x, outputs, 1)?);
                let y = net.biased(y, 1).and_then(|y| net.add(y, residual))?;
                activate(net, y, 1)
            });
        }
    }
    for [inputs, outputs, size] in [[3, 42, 3], [8, 13, 2], [32, 2, 1], [12, 3, 3], [1, 16, 7]] {
        cases.one(format!("tiles/short_sums_{inputs}x{outputs}x{size}"), move |net| {
            let x = net.floats(&[2, inputs, 34, 37]);
            let x = net.add(x, 0.25)?;
            let y = net.conv_layer(x, outputs, &[window(size, 1, size / 2); 2], 1).and_then(|y| net.biased(y, 1))?;
            let shape = net.shape(y).to_vec();
            let residual = net.floats(&shape);
            net.add(y, residual)
        });
    }
    for (rows, length) in [(3, 64), (70, 132), (41, 768), (9, 1024)] {
        cases.many(format!("tiles/aligned_norm_of_{length}"), move |net| {
            let x = net.floats(&[rows, length]);
            let x = net.add(x, 3.0)?;
            let (centered, plain) = (net.normalize(x, 1, 1e-5, true)?, net.normalize(x, 1, 1e-5, false)?);
            let scaled = net.batch_normed(centered, 1)?;
            Ok(vec![net.linear(scaled, 8)?, net.linear(plain, 8)?])
        });
    }
    cases.one("tiles/infinity_in_a_picture", |net| {
        // The picture's last element is the last term of a sum. A kernel that pads the sum with zero weights could
        // multiply it by zero, and get NaN.
        let picture = net.floats_with(&[1, 3, 5, 5], [(74, f64::INFINITY)]);
        net.same_conv(picture, 16, 3)
    });
    cases.one("tiles/projections_side_by_side", |net| {
        let x = net.floats(&[2, 70, 128]);
        (0..2).try_fold(x, |x, _| {
            let x = net.normalize(x, 2, 1e-5, true)?;
            let [a, b, c] = [net.linear(x, 128)?, net.linear(x, 128)?, net.linear(x, 128)?];
            let product = net.mul(a, b)?;
            net.sub(product, c)
        })
    });
    cases.one("tiles/aligned_matmul", |net| {
        let (left, right) = (net.floats(&[2, 3, 37, 520]), net.floats(&[2, 3, 41, 520]));
        let (left, right) = (net.add(left, 0.25)?, net.add(right, 0.5)?);
        let right = net.transpose(right, 2, 3)?;
        net.matmul(left, right)
    });
    for (name, shape) in [("rows", [2, 70_001, 1]), ("columns", [1, 9001, 11])] {
        cases.many(format!("tiles/split_reduction_of_{name}"), move |net| {
            let (floats, integers) = (net.floats(&shape), net.typed(DType::I32, &shape));
            let reductions = [(ReduceOp::Mean, floats), (ReduceOp::Sum, integers), (ReduceOp::ArgMax, integers)];
            reductions.into_iter().map(|(op, x)| net.reduce(op, x, &[1], false)).collect()
        });
    }
}
