//! Tests that a plan in f16 keeps in f32 the tensors that f16 cannot represent.

use std::collections::HashSet;

use lowtide_compile::{Kernel, Plan, Precision};
use lowtide_ir::DType;

use crate::support::{PLAIN, PlainTarget, compile_for};

fn plans_in_f16(prefix: &str) -> Vec<(&'static str, Plan)> {
    let cases = lowtide_conformance::cases().iter().filter(|case| case.name().starts_with(prefix));
    let plan = |graph| compile_for(&graph, PlainTarget { precision: Precision::F16, ..PLAIN });
    let plans = Vec::from_iter(cases.map(|case| (case.name(), plan(case.graph().unwrap()))));
    assert!(!plans.is_empty(), "no case starts with {prefix}");
    plans
}

#[test]
fn exact_sums_and_what_is_made_of_them_stay_wide() {
    for (name, plan) in plans_in_f16("exact/") {
        let mut sums = HashSet::new();
        for kernel in plan.steps.iter().map(|step| &step.kernel) {
            let reads_sums = kernel.inputs().iter().any(|input| sums.contains(&input.buffer.0));
            if reads_sums || matches!(kernel, Kernel::Conv(_) | Kernel::MatMul(_)) {
                assert_ne!(kernel.output().dtype, DType::F16, "{} in {name}", kernel.name());
                sums.insert(kernel.output().buffer.0);
            }
        }
    }
}

#[test]
fn totals_and_the_squares_of_a_local_response_norm_stay_wide() {
    let (_, plan) = &plans_in_f16("flat/sums_and_squares_beyond_f16")[0];
    let stored = plan.steps.iter().filter_map(|step| match &step.kernel {
        Kernel::Pool(pool) => Some(pool.input.dtype),
        Kernel::Reduce(reduce) => Some(reduce.output.dtype),
        _ => None,
    });
    assert_eq!(Vec::from_iter(stored), [DType::F32; 2]);
}
