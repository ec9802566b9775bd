//! Cases for run-time checks, which must fail the call even though no output reads them.

use lowtide_error::Result;
use lowtide_ir::{BinaryOp, DType, NodeId, Span, UnaryOp};

use super::{Cases, cycled};
use crate::case::Net;

/// Adds an input of random floats, whose faulty version has `value` at the row-major position `at`.
fn with_fault(net: &mut Net, shape: &[usize], at: usize, value: f64) -> NodeId {
    let sound = net.uniform(DType::F32, shape, -2.0, 2.0);
    let mut faulty = sound.clone();
    faulty.set(at, value.into());
    net.faulty(faulty, sound)
}

fn check_finite(net: &mut Net, x: NodeId) -> Result<()> {
    let magnitude = net.unary(UnaryOp::Abs, x)?;
    let is_finite = net.binary(BinaryOp::Less, magnitude, f64::INFINITY)?;
    net.check(is_finite, "not finite")
}

pub fn add(cases: &mut Cases) {
    for len in [1, 7, 70_001] {
        cases.one(format!("check/last_of_{len}"), move |net| {
            let x = with_fault(net, &[len], len - 1, f64::INFINITY);
            check_finite(net, x)?;
            net.mul(x, 2.0)
        });
    }
    cases.one("check/of_an_input_that_nothing_else_reads", |net| {
        let holds = net.faulty(cycled(DType::Bool, &[3], &[true, false, true]), cycled(DType::Bool, &[3], &[true]));
        net.check(holds, "false")?;
        Ok(net.floats(&[5]))
    });
    cases.one("check/between_a_product_and_its_activation", |net| {
        let x = with_fault(net, &[9, 16], 40, f64::NAN);
        let y = net.linear(x, 24)?;
        check_finite(net, y)?;
        net.unary(UnaryOp::Relu, y)
    });
    cases.one("check/of_rows_that_no_output_reads", |net| {
        let x = with_fault(net, &[9, 16], 140, f64::NAN);
        let y = net.linear(x, 24)?;
        check_finite(net, y)?;
        net.slice(y, 0, Span::new(0, 1))
    });
    cases.one("check/of_sound_weights", |net| {
        let (x, weights) = (net.floats(&[3, 500]), net.parameters(&[500], -1.0, 1.0)?);
        check_finite(net, weights)?;
        net.mul(x, weights)
    });
}
