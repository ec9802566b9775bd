//! What the GPU tests share: a small network that is loaded on a lane, and counts of GPU memory and heap allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::Command;
use std::sync::Arc;

use lowtide_compile::{Backend, Call, Executable, InputLayout, Lane, Memory, Options, Plan};
use lowtide_cuda::{CudaBackend, CudaOptions};
use lowtide_error::Result;
use lowtide_ir::{Array, Builder, Constant, DType, Graph, TensorType, UnaryOp, WindowAxis, evaluate};

pub const MIB: usize = 1 << 20;

pub fn open() -> CudaBackend {
    CudaBackend::open(CudaOptions::default()).unwrap_or_else(|error| panic!("{error}"))
}

/// The memory in use on the whole card, since containers hide the figure for one process. Nothing else may be using the
/// card.
pub fn used_bytes() -> usize {
    let query = ["--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"];
    let output = Command::new("nvidia-smi").args(query).output().expect("nvidia-smi runs");
    String::from_utf8(output.stdout).unwrap().trim().parse::<usize>().unwrap() * MIB
}

thread_local! {
    /// The number of heap allocations that this thread has made.
    pub static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`, which is also the system allocator's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` above got this pointer from the system allocator, with the same layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn pseudorandom(shape: &[usize], scale: f64) -> Array {
    Array::from_fn(TensorType::new(DType::F32, shape).unwrap(), |at| (((at * at % 1009) as f64).sin() * scale).into())
}

fn layers(input: &TensorType) -> Result<Graph> {
    let mut builder = Builder::new();
    let mut x = builder.input(input.clone());
    for _ in 0..8 {
        let weights = builder.constant(Constant::literal(pseudorandom(&[64, 64, 3, 3], 0.05)));
        let sums = builder.conv(x, weights, &[WindowAxis { size: 3, padding: [1, 1], ..WindowAxis::POINT }; 2], 1)?;
        let sums = builder.add(sums, x)?;
        x = builder.unary(UnaryOp::Tanh, sums)?;
    }
    Ok(builder.finish(vec![x]))
}

/// Eight residual convolutions, ready to run. The input and the output have the same size. The executable is declared
/// first so that it is dropped before the lane and the weights.
pub struct Network {
    executable: Box<dyn Executable>,
    pub lane: Box<dyn Lane>,
    _weights: Box<dyn Memory>,
    pub plan: Arc<Plan>,
    /// The GPU memory that the target predicts for this network, including the context.
    pub planned_bytes: usize,
    pub input: Array,
    expected: Array,
}

impl Network {
    pub fn load(backend: &CudaBackend, staged: bool) -> Self {
        let (input, target) = (pseudorandom(&[1, 64, 9, 9], 1.0), backend.target(None).unwrap());
        let graph = layers(input.ty()).unwrap();
        let options = Options {
            inputs: vec![InputLayout { strides: None, staged }],
            staged_outputs: vec![staged],
            ..Options::default()
        };
        let plan = Arc::new(lowtide_compile::compile(&graph, target.as_ref(), &options).unwrap());
        let weight_bytes =
            plan.weights.iter().map(|weight| weight.bytes).sum::<usize>().next_multiple_of(target.page_bytes());
        let (mut weights, mut addresses, mut offset) = (backend.allocate(weight_bytes).unwrap(), Vec::new(), 0);
        for weight in &plan.weights {
            addresses.push(weights.address() + offset);
            weight
                .write(target.as_ref(), &Default::default(), &mut |bytes| {
                    weights.write(offset, bytes).map(|()| offset += bytes.len())
                })
                .unwrap();
        }
        let (mut lane, arena_bytes) =
            (backend.open_lane().unwrap(), plan.arena_bytes.next_multiple_of(target.page_bytes()));
        lane.resize_arena(arena_bytes).unwrap();
        Self {
            executable: lane.prepare(&plan, &addresses).unwrap(),
            lane,
            _weights: weights,
            planned_bytes: target.device_bytes()
                + target.lane_bytes()
                + target.executable_bytes(&plan)
                + weight_bytes
                + arena_bytes,
            plan,
            expected: evaluate::run(&graph, std::slice::from_ref(&input)).unwrap().remove(0),
            input,
        }
    }

    /// Runs one call.
    ///
    /// # Safety
    /// Both addresses must have the input's size. They are on the host if the network was loaded as staged, and
    /// otherwise on the GPU.
    pub unsafe fn run(&mut self, input: usize, output: usize, streams: &[usize]) -> Result<()> {
        // SAFETY: `load` prepared the executable and sized the arena, and the caller vouches for the addresses.
        unsafe { self.lane.run(self.executable.as_mut(), Call { inputs: &[input], outputs: &[output], streams }, None) }
    }

    /// Runs one call on the host's memory. The network must have been loaded as staged.
    pub fn run_staged(&mut self) -> Result<Array> {
        let mut output = Array::zeros(self.input.ty().clone());
        // SAFETY: both arrays have the right size.
        unsafe { self.run(self.input.bytes().as_ptr() as usize, output.bytes_mut().as_mut_ptr() as usize, &[]) }?;
        Ok(output)
    }

    #[track_caller]
    pub fn assert_right(&self, output: &Array) {
        for (got, wanted) in output.as_slice::<f32>().iter().zip(self.expected.as_slice::<f32>()) {
            assert!((got - wanted).abs() < 0.02, "{got} should be {wanted}");
        }
    }

    #[track_caller]
    pub fn assert_works(&mut self) {
        let output = self.run_staged().unwrap();
        self.assert_right(&output);
    }
}
