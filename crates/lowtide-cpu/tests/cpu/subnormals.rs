//! Tests that products flush subnormal numbers to zero on every thread, and that nothing else does.
//!
//! Flushing saves time only on some processors, so these tests look for the zeros instead of timing it.

use lowtide_compile::Backend;
use lowtide_cpu::Isa;
use lowtide_error::Result;
use lowtide_ir::{Attention, Builder, NodeId, Real, UnaryOp, WindowAxis};

use crate::support::{backends, floats, on_each_isa, run};

const SHAPE: [usize; 4] = [1, 64, 36, 36];

/// Builds a layer from its input and the value to give every weight.
type Layer = fn(&mut Builder, NodeId, f32) -> Result<NodeId>;

const PRODUCTS: [(&str, Layer); 6] = [
    ("Winograd", |b, x, weight| conv(b, x, weight, 3, 1)),
    ("pointwise", |b, x, weight| conv(b, x, weight, 1, 1)),
    ("depthwise", |b, x, weight| conv(b, x, weight, 3, 64)),
    ("expanded", |b, x, weight| conv(b, x, weight, 1, 1).and_then(|y| conv(b, y, 1.0, 3, 64))),
    ("matmul", |b, x, weight| {
        let matrices = b.literal(floats(&SHAPE, |_| weight));
        b.matmul(x, matrices)
    }),
    ("attention", |b, x, weight| {
        let values = b.literal(floats(&SHAPE, |_| weight * 1e-10));
        b.attention([x, x, values], None, Attention { scale: Real(0.0), causal: false, zero_masked_rows: false })
    }),
];

fn conv(b: &mut Builder, x: NodeId, weight: f32, size: usize, groups: usize) -> Result<NodeId> {
    let filter = b.literal(floats(&[64, 64 / groups, size, size], |_| weight));
    b.conv(x, filter, &[WindowAxis { size, ..WindowAxis::POINT }; 2], groups)
}

#[track_caller]
fn assert_all(
    isa: Isa,
    what: &str,
    input: f32,
    build: impl Fn(&mut Builder, NodeId) -> Result<NodeId>,
    holds: fn(f32) -> bool,
) {
    let (mut builder, input) = (Builder::new(), floats(&SHAPE, |_| input));
    let x = builder.input(input.ty().clone());
    let y = build(&mut builder, x).unwrap();
    let graph = builder.finish(vec![y]);
    for backend in backends(isa) {
        let wrong = run(&backend, &graph, &input).into_iter().find(|&value| !holds(value));
        assert_eq!(wrong, None, "{what} on {}", backend.name());
    }
}

on_each_isa!(products_take_subnormal_weights_and_terms_as_zero);
fn products_take_subnormal_weights_and_terms_as_zero(isa: Isa) {
    for (name, layer) in PRODUCTS {
        assert_all(isa, name, 1e6, |b, x| layer(b, x, 1e-40), |sum| sum == 0.0);
        assert_all(isa, name, 1e-10, |b, x| layer(b, x, 1e-32), |sum| sum == 0.0);
        assert_all(isa, name, 1.0, |b, x| layer(b, x, 1e-20), |sum| sum > 0.0);
    }
}

on_each_isa!(functions_after_a_product_keep_subnormal_results);
fn functions_after_a_product_keep_subnormal_results(isa: Isa) {
    for (name, layer) in PRODUCTS {
        let sigmoid = |b: &mut Builder, x| {
            let y = layer(b, x, 0.0).and_then(|y| b.add(y, -88.0))?;
            b.unary(UnaryOp::Sigmoid, y)
        };
        assert_all(isa, name, 1.0, sigmoid, |y| y.is_subnormal());
    }
}
