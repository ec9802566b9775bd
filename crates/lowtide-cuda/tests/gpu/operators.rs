//! The shared operator suite, at each precision.

use lowtide_compile::{Backend, Precision};
use lowtide_conformance::{Settings, run_suite};
use lowtide_cuda::CudaBackend;
use lowtide_error::ErrorKind;

use crate::support::open;

/// The cases whose kernels depend on the card.
const PRODUCTS: &str = "conv/,tiles/,block/,attention/,matmul/";

fn passes(backend: &CudaBackend, precision: Precision, filter: Option<&str>) {
    if let Err(error) = backend.target(Some(precision)) {
        assert_eq!((precision, error.kind()), (Precision::Tf32, ErrorKind::Unsupported));
        return println!("skipped: {error}");
    }
    let mut settings = Settings { precision: Some(precision), staged: true, threads: 5, ..Settings::default() };
    if let Some(filter) = filter {
        settings.filter = filter.to_owned();
    }
    run_suite(backend, &settings).assert_passed();
}

#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_operators_in_tf32() {
    passes(&open(), Precision::Tf32, None);
}

#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_operators_in_f16() {
    passes(&open(), Precision::F16, None);
}

#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_operators_in_f32() {
    passes(&open(), Precision::F32, None);
}

/// There the cases meet the large tiles, and each block makes many.
#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_operators_as_a_small_card() {
    for precision in [Precision::Tf32, Precision::F16] {
        passes(&open().with_multiprocessors(2), precision, Some(PRODUCTS));
    }
}

#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_operators_as_an_older_card() {
    for precision in [Precision::Tf32, Precision::F16] {
        passes(&open().without_hopper_kernels(), precision, Some(PRODUCTS));
    }
}

/// As on a slice of a card that has no room for the portable size.
#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_operators_with_small_clusters() {
    passes(&open().with_cluster_blocks(2), Precision::Tf32, Some("tiles/,matmul/"));
}
