//! Helpers for tests that run a graph and judge its results themselves, outside the conformance harness.

use std::sync::Arc;

use lowtide_compile::{Backend, Call, Options, compile};
use lowtide_cpu::{CpuBackend, CpuOptions, Isa};
use lowtide_ir::{Array, DType, Graph, Scalar, TensorType};

pub fn floats(shape: &[usize], mut element: impl FnMut(usize) -> f32) -> Array {
    Array::from_fn(TensorType::new(DType::F32, shape).unwrap(), |at| Scalar::Float(element(at).into()))
}

/// Makes a test for each instruction set out of a function that takes one. Opening a back end fails on a processor that
/// lacks the instruction set, so a test that is run there panics.
macro_rules! on_each_isa {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use lowtide_cpu::Isa;

            #[test]
            fn portable() {
                super::$test(Isa::Portable);
            }

            #[test]
            #[ignore = "needs AVX2"]
            fn avx2() {
                super::$test(Isa::Avx2);
            }

            #[test]
            #[ignore = "needs AVX-512"]
            fn avx512() {
                super::$test(Isa::Avx512);
            }
        }
    )*};
}
pub(crate) use on_each_isa;

/// Back ends for an instruction set, with one thread and with several.
pub fn backends(isa: Isa) -> impl Iterator<Item = CpuBackend> {
    [1, 3].into_iter().map(move |threads| CpuBackend::new(CpuOptions { threads, isa: Some(isa) }).unwrap())
}

/// Runs a graph that has one input and one output, both f32.
pub fn run(backend: &CpuBackend, graph: &Graph, input: &Array) -> Vec<f32> {
    let (target, mut lane) = (backend.target(None).unwrap(), backend.open_lane().unwrap());
    let plan = Arc::new(compile(graph, &*target, &Options::default()).unwrap());
    let load = |weight: &lowtide_compile::Weight| {
        let (mut memory, mut end) = (backend.allocate(weight.bytes).unwrap(), 0);
        let mut append = |bytes: &[u8]| memory.write(end, bytes).map(|()| end += bytes.len());
        weight.write(&*target, &Default::default(), &mut append).unwrap();
        memory
    };
    let weights: Vec<_> = plan.weights.iter().map(load).collect();
    lane.resize_arena(plan.arena_bytes.next_multiple_of(target.page_bytes())).unwrap();
    let mut executable = lane.prepare(&plan, &Vec::from_iter(weights.iter().map(|it| it.address()))).unwrap();
    assert!(plan.inputs.len() == 1 && plan.inputs[0].ty == *input.ty() && plan.outputs.len() == 1);
    let mut output = vec![f32::NAN; plan.outputs[0].ty.bytes() / size_of::<f32>()];
    let (inputs, outputs) = ([input.bytes().as_ptr().expose_provenance()], [output.as_mut_ptr().expose_provenance()]);
    // SAFETY: the lane prepared the executable and has its arena, the weights are alive, and both ports have their size.
    unsafe { lane.run(&mut *executable, Call { inputs: &inputs, outputs: &outputs, streams: &[] }, None) }.unwrap();
    output
}
