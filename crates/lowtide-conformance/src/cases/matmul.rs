//! Cases for matrix products, with constant and variable operands, broadcast batches and strided views.

use lowtide_ir::{DType, ShapeText, Span};

use super::Cases;

const SHAPES: &[(&[usize], &[usize])] = &[
    (&[1, 1], &[1, 1]),
    (&[7], &[7]),
    (&[33], &[33, 17]),
    (&[17, 33], &[33]),
    (&[19, 1], &[1, 23]),
    (&[5, 3], &[3, 7]),
    (&[64, 64], &[64, 64]),
    (&[67, 129], &[129, 35]),
    (&[1, 2048], &[2048, 250]),
    (&[2, 9001], &[9001, 40]),
    (&[197, 192], &[192, 200]),
    (&[1500, 8], &[8, 5]),
    (&[2, 13, 24], &[24, 40]),
    (&[13, 24], &[3, 24, 9]),
    (&[2, 3, 17, 16], &[2, 3, 16, 17]),
    (&[2, 1, 5, 6], &[1, 3, 6, 7]),
    (&[2, 1, 3, 4, 5], &[3, 1, 5, 2]),
    (&[300, 2, 3], &[300, 3, 2]),
];

pub fn add(cases: &mut Cases) {
    for &(left, right) in SHAPES {
        cases.many(format!("matmul/{}_by_{}", ShapeText(left), ShapeText(right)), move |net| {
            let terms = left[left.len() - 1];
            let (a, constant_a) = (net.floats(left), net.weights(left, terms)?);
            let limit = (3.0 / terms as f64).sqrt();
            let b = net.uniform(DType::F32, right, -limit, limit);
            let (constant_b, b) = (net.stored(&b)?, net.given(b));
            Ok(vec![net.matmul(a, constant_b)?, net.matmul(a, b)?, net.matmul(constant_a, b)?])
        });
    }
    for size in [21, 48] {
        cases.many(format!("matmul/transposed_{size}"), move |net| {
            let (a, b) = (net.floats(&[2, size, size]), net.floats(&[2, size, size]));
            let (turned_a, turned_b) = (net.transpose(a, 1, 2)?, net.transpose(b, 1, 2)?);
            let pairs = [(turned_a, b), (a, turned_b), (turned_a, turned_b), (a, turned_a)];
            let products: Vec<_> = pairs.into_iter().map(|(a, b)| net.matmul(a, b)).collect();
            products.into_iter().chain([net.linear(turned_a, 10)]).collect()
        });
    }
    cases.many("matmul/sliced_and_reversed", |net| {
        let (a, b) = (net.floats(&[20, 41]), net.floats(&[17, 30]));
        let (cut, sparse) =
            (net.slice(a, 1, Span::new(3, 17))?, net.slice(a, 1, Span { start: 40, len: 17, step: -2 })?);
        let (reversed, row) = (net.flip(b, 0)?, net.slice(b, 0, Span::new(2, 1))?);
        let repeated = net.broadcast(row, &[17, 30])?;
        let products = [(cut, reversed), (sparse, b), (cut, repeated)].map(|(a, b)| net.matmul(a, b));
        products.into_iter().chain([net.linear(cut, 9), net.linear(sparse, 9)]).collect()
    });
    for dtype in [DType::F16, DType::F64, DType::I64] {
        cases.one(format!("matmul/{dtype}"), move |net| {
            let (a, b) = (net.typed(dtype, &[2, 6, 11]), net.typed(dtype, &[11, 5]));
            net.matmul(a, b)
        });
    }
}
