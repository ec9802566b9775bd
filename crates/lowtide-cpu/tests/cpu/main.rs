//! The operator suite, on every instruction set that this processor has.

use std::io::Write;

use lowtide_conformance::{Settings, run_suite};
use lowtide_cpu::{CpuBackend, CpuOptions, Isa};

fn conforms(isa: Isa) {
    if !isa.is_available() {
        // Not `eprintln!`, which the test harness would hide.
        writeln!(std::io::stderr(), "SKIPPED: this processor lacks {isa}").unwrap();
        return;
    }
    for threads in [1, 3] {
        let backend = CpuBackend::new(CpuOptions { threads, isa: Some(isa) }).unwrap();
        run_suite(&backend, &Settings::default()).assert_passed();
    }
}

#[test]
fn portable() {
    conforms(Isa::Portable);
}

#[test]
fn avx2() {
    conforms(Isa::Avx2);
}

#[test]
fn avx512() {
    conforms(Isa::Avx512);
}
