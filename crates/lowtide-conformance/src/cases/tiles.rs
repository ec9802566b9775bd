//! Sizes at which a GPU changes its method: each tile of a product, and sums that are split among blocks.

use lowtide_ir::{DType, ReduceOp};

use super::Cases;

pub fn add(cases: &mut Cases) {
    // Rows, depth and columns, none of them a whole number of tiles.
    let sizes =
        [[3, 9000, 1020], [50, 2312, 100], [4100, 264, 30], [1000, 392, 508], [8200, 264, 124], [4100, 264, 508]];
    for [rows, depth, columns] in sizes {
        cases.one(format!("tiles/linear_{rows}x{depth}x{columns}"), move |net| {
            // Made from few inputs, and in the arena, where it is aligned.
            let (row, column) = (net.floats(&[depth]), net.floats(&[rows, 1]));
            let x = net.add(row, column)?;
            let y = net.linear(x, columns)?;
            let y = net.biased(y, 1)?;
            let residual = net.floats(&[rows, columns]);
            net.add(y, residual)
        });
    }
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
