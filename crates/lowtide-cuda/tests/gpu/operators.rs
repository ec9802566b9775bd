//! The shared operator suite, at each precision.

use lowtide_compile::{Backend, Precision};
use lowtide_conformance::{Settings, run_suite};
use lowtide_ir::ErrorKind;

use crate::support::open;

fn passes_the_suite(precision: Precision) {
    let backend = open();
    if let Err(error) = backend.target(Some(precision)) {
        assert_eq!((precision, error.kind()), (Precision::Tf32, ErrorKind::Unsupported));
        return println!("skipped: {error}");
    }
    run_suite(&backend, &Settings { precision: Some(precision), staged: true, threads: 5, ..Settings::default() })
        .assert_passed();
}

#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_operators_in_tf32() {
    passes_the_suite(Precision::Tf32);
}

#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_operators_in_f16() {
    passes_the_suite(Precision::F16);
}

#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_operators_in_f32() {
    passes_the_suite(Precision::F32);
}
