//! Runs the operator suite on each instruction set, and holds the tests that are particular to this back end.

mod accuracy;
mod cases;
mod packing;
mod subnormals;
mod support;
mod winograd;
// The thread pool's unit tests run here, because a test build of the library would compile all the kernels a second
// time.
#[path = "../../src/threads/mod.rs"]
mod threads;

use lowtide_compile::{Backend, Kernel, Options, Precision, compile};
use lowtide_conformance::{Settings, run_cases, run_suite};
use lowtide_cpu::{CpuBackend, CpuOptions, Isa};
use lowtide_error::ErrorKind;

use crate::support::{backends, on_each_isa};

on_each_isa!(conforms);
fn conforms(isa: Isa) {
    for backend in backends(isa) {
        let reports =
            [run_suite(&backend, &Settings::default()), run_cases(&backend, &Settings::default(), cases::cases())];
        // `LOWTIDE_CASES` may select cases from only one of the two lists, which leaves the other report empty.
        reports.iter().for_each(|report| assert!(report.failures.is_empty(), "{report}"));
        assert!(reports.iter().any(|report| report.passed > 0), "no case was selected");
    }
}

#[test]
fn expanded_tensors_are_never_held_whole() {
    let expanded = cases::cases().iter().filter(|case| case.name().starts_with("cpu/expanded"));
    assert_eq!(expanded.clone().count(), cases::EXPANSIONS.len());
    for (case, threads) in expanded.flat_map(|case| [(case, 1), (case, 3)]) {
        let target = CpuBackend::new(CpuOptions { threads, isa: None }).unwrap().target(None).unwrap();
        let plan = compile(&case.graph().unwrap(), &*target, &Options::default()).unwrap();
        let is_joined = |kernel: &Kernel| matches!(kernel, Kernel::Conv(conv) if conv.expansion.is_some());
        assert!(plan.steps.iter().any(|step| is_joined(&step.kernel)), "{} on {threads} threads", case.name());
    }
}

#[test]
fn a_plan_records_each_method_and_a_lane_refuses_one_for_more_threads() {
    let open = |threads| CpuBackend::new(CpuOptions { threads, isa: Some(Isa::Portable) }).unwrap();
    let case = cases::cases().iter().find(|case| case.name() == "cpu/winograd_many_blocks").unwrap();
    let (graph, target) = (case.graph().unwrap(), open(2).target(None).unwrap());
    let [fast, frugal] =
        [&target, &target.frugal().unwrap()].map(|target| compile(&graph, &**target, &Options::default()).unwrap());
    for (plan, name) in [(&fast, "Winograd, 2 threads"), (&frugal, "implicit GEMM, 2 threads")] {
        let step = plan.steps.iter().find(|step| matches!(step.kernel, Kernel::Conv(_))).unwrap();
        assert_eq!(step.method.name(), name);
        assert_eq!(step.method.scratch_bytes(), step.scratch.map_or(0, |scratch| plan.buffer(scratch).bytes));
    }
    let prepared = open(1).open_lane().unwrap().prepare(&fast.into(), &[]);
    assert!(prepared.is_err_and(|error| error.message().contains("another device")));
}

#[test]
fn options_that_cannot_be_met_are_refused() {
    let error = CpuBackend::new(CpuOptions { threads: 0, isa: None }).unwrap_err();
    assert_eq!((error.kind(), error.message()), (ErrorKind::Input, "threads is 0. Choose from 1 to 1024"));
    let backend = CpuBackend::new(CpuOptions { threads: 1, isa: None }).unwrap();
    assert!(backend.target(Some(Precision::F16)).is_err_and(|error| error.message().contains("computes in f32")));
    for isa in Isa::ALL {
        assert_eq!(CpuBackend::new(CpuOptions { threads: 1, isa: Some(isa) }).is_ok(), isa.is_available());
    }
}

#[test]
fn memory_refuses_access_outside_it() {
    let mut memory = CpuBackend::new(CpuOptions { threads: 1, isa: None }).unwrap().allocate(8).unwrap();
    let mut bytes = [0; 2];
    memory.write(6, &[1, 2]).unwrap();
    memory.read(6, &mut bytes).unwrap();
    assert_eq!(bytes, [1, 2]);
    assert!(memory.write(7, &bytes).is_err() && memory.read(usize::MAX, &mut bytes).is_err());
}
