//! Runs the shared operator suite on a real GPU, at each precision and with the kernels that other cards would get.
//!
//! These tests measure no memory, so `scripts/gpu-suite.sh` runs them side by side.

use lowtide_compile::{Backend, Precision};
use lowtide_conformance::{Settings, run_suite};
use lowtide_cuda::{CudaBackend, CudaOptions};

/// The groups of cases whose kernels depend on the card.
const PRODUCTS: &str = "conv/,tiles/,block/,attention/,matmul/";

fn open() -> CudaBackend {
    CudaBackend::open(CudaOptions::default()).unwrap_or_else(|error| panic!("{error}"))
}

/// With no precision it uses the card's default, which is tf32 on every card that has it, and f32 on Turing.
fn passes(backend: &CudaBackend, precision: Option<Precision>, filter: Option<&str>) {
    let precision = backend.target(precision).unwrap().precision();
    let mut settings = Settings { precision: Some(precision), staged: true, threads: 5, ..Settings::default() };
    if let Some(filter) = filter {
        settings.filter = filter.to_owned();
    }
    run_suite(backend, &settings).assert_passed();
}

#[test]
#[ignore = "needs a GPU"]
fn at_the_default_precision() {
    passes(&open(), None, None);
}

#[test]
#[ignore = "needs a GPU"]
fn in_f16() {
    passes(&open(), Some(Precision::F16), None);
}

#[test]
#[ignore = "needs a GPU"]
fn in_f32() {
    passes(&open(), Some(Precision::F32), None);
}

/// With two multiprocessors the cases get the large tiles, and each block computes many of them.
#[test]
#[ignore = "needs a GPU"]
fn as_a_small_card() {
    for precision in [None, Some(Precision::F16)] {
        passes(&open().with_multiprocessors(2), precision, Some(PRODUCTS));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn as_an_older_card() {
    for precision in [None, Some(Precision::F16)] {
        passes(&open().without_hopper_kernels(), precision, Some(PRODUCTS));
    }
}

/// This imitates a MIG slice that has no room for clusters of the portable size.
#[test]
#[ignore = "needs a GPU"]
fn with_small_clusters() {
    passes(&open().with_cluster_blocks(2), None, Some("tiles/,matmul/"));
}
