//! Tests the error of the vectorised functions over their whole range, against the reference evaluator.

use std::sync::Arc;

use lowtide_compile::{Backend, Call, Options, compile};
use lowtide_cpu::{CpuBackend, CpuOptions, Isa};
use lowtide_error::Result;
use lowtide_ir::{Builder, DType, TensorType, UnaryOp, evaluate};

use crate::support::on_each_isa;

fn apply(isa: Isa, op: UnaryOp, values: &[f32]) -> Result<Vec<f32>> {
    let backend = CpuBackend::new(CpuOptions { threads: 1, isa: Some(isa) })?;
    let mut builder = Builder::new();
    let x = builder.input(TensorType::new(DType::F32, [values.len()])?);
    let y = builder.unary(op, x)?;
    let plan = Arc::new(compile(&builder.finish(vec![y]), &*backend.target(None)?, &Options::default())?);
    let (mut lane, mut results) = (backend.open_lane()?, vec![0.0; values.len()]);
    lane.resize_arena(plan.arena_bytes)?;
    let mut executable = lane.prepare(&plan, &[])?;
    let (inputs, outputs) = (&[values.as_ptr() as usize], &[results.as_mut_ptr() as usize]);
    // SAFETY: the lane prepared this executable and has the plan's arena. There are no weights, and both vectors have
    // the size of their ports.
    unsafe { lane.run(&mut *executable, Call { inputs, outputs, streams: &[] }, None)? };
    Ok(results)
}

on_each_isa!(functions_are_right_to_about_a_millionth);
fn functions_are_right_to_about_a_millionth(isa: Isa) {
    let every_magnitude = (0..u32::MAX).step_by(100_003).map(f32::from_bits);
    let usual = (-30_000..30_000).map(|step| step as f32 / 3000.0);
    // A sine or a cosine is nearly zero at these angles, which lie on both sides of the limit of the vector code.
    let zeros = (-5000..5000).map(|step| (f64::from(step) * std::f64::consts::FRAC_PI_2) as f32);
    let edges = [f32::INFINITY, f32::NEG_INFINITY, 88.72, -103.9, -0.999_999_94, 0.999_999_94, 1.000_000_1, f32::MAX];
    let values: Vec<f32> = every_magnitude.chain(usual).chain(zeros).chain(edges).collect();
    // Each function is listed with the magnitude below which its error is measured absolutely.
    let functions = [
        (UnaryOp::Exp, 1e-38),
        (UnaryOp::Expm1, 1e-38),
        (UnaryOp::Log, 1e-38),
        (UnaryOp::Log1p, 1e-38),
        (UnaryOp::Sin, 1e-38),
        (UnaryOp::Cos, 1e-38),
        (UnaryOp::Tanh, 1e-38),
        (UnaryOp::Erf, 1e-38),
        (UnaryOp::Erfc, 1e-38),
        (UnaryOp::Sigmoid, 3e-33),
        (UnaryOp::Silu, 3e-31),
        (UnaryOp::Gelu, 0.5),
        (UnaryOp::GeluTanh, 0.5),
    ];
    for (op, floor) in functions {
        for (&x, got) in values.iter().zip(apply(isa, op, &values).unwrap()) {
            let wanted = evaluate::unary(op, f64::from(x).into()).to_f64();
            let is_close = (f64::from(got) - wanted).abs() <= 1e-6 * wanted.abs().max(floor);
            assert!(
                is_close || got == wanted as f32 || (got.is_nan() && wanted.is_nan()),
                "{isa}: {op:?}({x:e}) is {got:e}, not {wanted:e}"
            );
        }
    }
}

on_each_isa!(activations_keep_their_small_values);
fn activations_keep_their_small_values(isa: Isa) {
    let tails = [(UnaryOp::Gelu, -12.9), (UnaryOp::GeluTanh, -10.0), (UnaryOp::Sigmoid, -88.7), (UnaryOp::Silu, -88.7)];
    for (op, end) in tails {
        let values: Vec<f32> = (1..10_000).map(|step| end * step as f32 / 10_000.0).collect();
        for (&x, got) in values.iter().zip(apply(isa, op, &values).unwrap()) {
            let wanted = evaluate::unary(op, f64::from(x).into()).to_f64();
            assert!((f64::from(got) / wanted - 1.0).abs() <= 6e-4, "{isa}: {op:?}({x}) is {got:e}, not {wanted:e}");
        }
    }
}

on_each_isa!(round_answers_are_exact);
fn round_answers_are_exact(isa: Isa) {
    use std::f32::consts::{FRAC_PI_2, PI};
    let answers: [(UnaryOp, &[[f32; 2]]); 9] = [
        (UnaryOp::Erfc, &[[0.0, 1.0], [-20.0, 2.0], [20.0, 0.0]]),
        (UnaryOp::Sigmoid, &[[0.0, 0.5], [20.0, 1.0], [-200.0, 0.0]]),
        (UnaryOp::Exp, &[[0.0, 1.0]]),
        (UnaryOp::Expm1, &[[0.0, 0.0], [-0.0, -0.0], [-50.0, -1.0]]),
        (UnaryOp::Log, &[[1.0, 0.0]]),
        (UnaryOp::Log1p, &[[0.0, 0.0], [-0.0, -0.0]]),
        (UnaryOp::Sin, &[[0.0, 0.0], [-0.0, -0.0], [FRAC_PI_2, 1.0], [-FRAC_PI_2, -1.0]]),
        (UnaryOp::Cos, &[[0.0, 1.0], [1e-5, 1.0], [PI, -1.0], [-2.0 * PI, 1.0]]),
        (UnaryOp::Tanh, &[[-0.0, -0.0], [20.0, 1.0]]),
    ];
    for (op, pairs) in answers {
        for &[x, wanted] in pairs {
            let got = apply(isa, op, &[x]).unwrap()[0];
            assert_eq!(got.to_bits(), wanted.to_bits(), "{isa}: {op:?}({x}) is {got}");
        }
    }
}
