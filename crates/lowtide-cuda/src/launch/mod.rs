//! Turns a plan's steps into kernel launches, each of which is a source, a grid and arguments. This needs no GPU.
//!
//! `method` chooses a step's kernel while the plan is made, with the cost models in `tiling` and `warpgroup_tiling`.
//! The other files each compute the launches of one family of kernels, using `args` to lay out the arguments. `overlap`
//! finds the steps that may run side by side.
//!
//! Sizes and strides are arguments, and only element types, operators and tiles are compiled in, so a new input shape
//! mostly reuses the kernels of earlier ones. A quad is four neighbouring elements, which is what one thread handles in
//! most kernels.

mod args;
mod attention;
mod direct_product;
mod lines;
mod map;
mod method;
mod overlap;
mod product;
mod thin_product;
mod tiling;
mod warpgroup_attention;
mod warpgroup_product;
mod warpgroup_tiling;
mod windows;

use std::any::Any;

use lowtide_compile::{BufferId, Operand, Place, Plan, Precision};
use lowtide_error::{Result, bail};
use lowtide_ir::DType;
use lowtide_nvidia::Source;

use crate::card::Card;
use crate::kernels::KERNELS;
use crate::tensor_map::TensorMap;
use args::Args;

pub use args::{Pointer, decode_fault};
pub use map::stack_bytes;
pub use method::CudaMethod;
#[cfg(test)]
pub use {tiling::TILES, warpgroup_tiling::WARPGROUP_TILES};

/// One launch of a kernel, complete except for its addresses.
#[derive(Debug)]
pub struct Launch {
    pub source: Source,
    pub grid: Grid,
    /// The bytes of the kernel's `Args`.
    pub arguments: Vec<u8>,
    /// The positions in `arguments` that still need an address, and what each should point to.
    pub pointers: Vec<(usize, Pointer)>,
    /// Those of these positions that take an encoded tensor map in place of a plain address.
    pub tensor_maps: Vec<(usize, TensorMap)>,
    /// Whether the kernel waits for all earlier launches to end before it reads any of their results.
    pub waits: bool,
}

/// The dimensions of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// The blocks along the grid's first axis.
    pub blocks: usize,
    /// The blocks along the grid's second axis, over which most kernels that use it split a sum.
    pub parts: usize,
    /// Whether the blocks along the second axis form a cluster.
    pub is_clustered: bool,
    /// The threads in each block.
    pub threads: usize,
    /// The dynamic shared memory of each block.
    pub shared_bytes: usize,
}

impl Grid {
    /// A one-dimensional grid of at least `total` threads, with `threads` in each block.
    fn flat(total: usize, threads: usize) -> Self {
        Self { blocks: total.div_ceil(threads), parts: 1, is_clustered: false, threads, shared_bytes: 0 }
    }
}

/// The step that is being lowered, with its plan and card.
struct Site<'a> {
    card: &'a Card,
    plan: &'a Plan,
    step: usize,
    /// Whether the step has no conflict in memory with the steps that may still be running when it starts.
    is_independent: bool,
}

impl Site<'_> {
    fn scratch(&self) -> Option<BufferId> {
        self.plan.steps[self.step].scratch
    }

    /// Whether the operand is in the arena or among the weights, and so has the same aligned address in every call.
    fn is_fixed(&self, operand: &Operand) -> bool {
        !matches!(self.plan.buffer(operand.buffer).place, Place::Input(_) | Place::Output(_))
    }

    /// Whether a kernel may read `axis` in aligned vectors of `elements`, in every call.
    fn has_vectors(&self, operand: &Operand, axis: usize, elements: usize) -> bool {
        self.is_fixed(operand) && is_vectorizable(operand, axis, elements)
    }
}

/// Whether `axis` is contiguous and made of whole vectors of `elements`, which are aligned if the buffer is.
fn is_vectorizable(operand: &Operand, axis: usize, elements: usize) -> bool {
    let layout = &operand.layout;
    let keeps_alignment =
        |other| other == axis || layout.shape[other] == 1 || layout.strides[other] % elements as isize == 0;
    layout.strides[axis] == 1
        && layout.shape[axis].is_multiple_of(elements)
        && layout.offset % elements as isize == 0
        && (0..layout.rank()).all(keeps_alignment)
}

/// Gives all of a plan's launches in order, each with the index of its step.
pub fn lower(card: &Card, plan: &Plan) -> Result<Vec<(usize, Launch)>> {
    let (mut launches, mut last_to_wait) = (Vec::new(), 0);
    for (index, step) in plan.steps.iter().enumerate() {
        let is_independent = overlap::is_independent(plan, last_to_wait, index);
        let Some(method) = (&*step.method as &dyn Any).downcast_ref::<CudaMethod>() else {
            bail!(Internal, "the GPU was given a plan that was made for another back end");
        };
        let lowered = method.lower(&Site { card, plan, step: index, is_independent }, &step.kernel);
        let lowered =
            lowered.map_err(|error| error.at(format!("{} {}", step.kernel.name(), step.origin).trim_end()))?;
        if lowered.iter().any(|launch| launch.waits) {
            last_to_wait = index;
        }
        launches.extend(lowered.into_iter().map(|launch| (index, launch)));
    }
    Ok(launches)
}

/// An element type's name in `common.cuh`.
fn type_name(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "boolean" } else { dtype.name() }
}

/// The source of `file`, with the macros `Input` and `Output` defined as the operands' element types.
fn typed(file: &'static str, input: &Operand, output: &Operand) -> Source {
    KERNELS.source(file).with("Input", type_name(input.dtype)).with("Output", type_name(output.dtype))
}

/// The source of `file`, with the macro `PRECISION` that `panel.cuh` needs.
fn at_precision(file: &'static str, precision: Precision) -> Source {
    KERNELS.source(file).with("PRECISION", precision.to_string().to_uppercase())
}

/// The sizes of an operand's first `RANK` axes.
fn shape<const RANK: usize>(operand: &Operand) -> [usize; RANK] {
    std::array::from_fn(|axis| operand.layout.shape[axis])
}

/// The number of quads that cover `elements`.
fn quads(elements: usize) -> usize {
    elements.div_ceil(4)
}
