//! Runs a graph, for tests that judge its results otherwise than by the reference.

use std::sync::Arc;

use lowtide_compile::{Backend, Call, Options, compile};
use lowtide_cpu::{CpuBackend, CpuOptions, Isa};
use lowtide_ir::{Array, DType, Graph, Scalar, TensorType};

pub fn floats(shape: &[usize], mut element: impl FnMut(usize) -> f32) -> Array {
    Array::from_fn(TensorType::new(DType::F32, shape).unwrap(), |at| Scalar::Float(element(at).into()))
}

/// Each instruction set that this processor has, on one thread and on several.
pub fn backends() -> impl Iterator<Item = CpuBackend> {
    let options =
        Isa::available().into_iter().flat_map(|isa| [1, 3].map(|threads| CpuOptions { threads, isa: Some(isa) }));
    options.map(|options| CpuBackend::new(options).unwrap())
}

/// For a graph with one input and one output, both f32.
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
