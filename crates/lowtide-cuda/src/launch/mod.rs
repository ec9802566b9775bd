//! Turns a plan's steps into launches: a source, a grid and arguments. It needs no device.
//!
//! Sizes and strides are arguments, and only element types, operators and tiles are compiled in. So a new input shape
//! mostly reuses the kernels of the last.

mod args;
mod attention;
mod direct_product;
mod lines;
mod map;
mod overlap;
mod product;
mod thin_product;
mod tiling;
mod warpgroup_attention;
mod warpgroup_tiling;
mod warpgroups;
mod windows;

use lowtide_compile::{BufferId, Kernel, Operand, Place, Plan, Precision};
use lowtide_error::Result;
use lowtide_ir::DType;
use lowtide_nvidia::Source;

use crate::card::Card;
use crate::kernels::KERNELS;
use crate::pack::is_depthwise;
use crate::tensor_map::TensorMap;
use args::Args;

pub use args::{Pointer, decode_fault};
pub use map::stack_bytes;
use product::Product;
#[cfg(test)]
pub use {tiling::TILES, warpgroup_tiling::WARPGROUP_TILES};

#[derive(Debug)]
pub struct Launch {
    pub source: Source,
    pub grid: Grid,
    pub arguments: Vec<u8>,
    /// Positions in `arguments` that are still to be filled.
    pub pointers: Vec<(usize, Pointer)>,
    /// Those of the positions that take a map of what is at the address.
    pub tensor_maps: Vec<(usize, TensorMap)>,
    /// It reads no results until all earlier launches have ended.
    pub waits: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: usize,
    /// The second axis of the grid, over which a sum is split.
    pub parts: usize,
    /// The blocks along that axis form a cluster.
    pub is_clustered: bool,
    /// In each block.
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Grid {
    /// At least `total` threads.
    fn flat(total: usize, threads: usize) -> Self {
        Self { blocks: total.div_ceil(threads), parts: 1, is_clustered: false, threads, shared_bytes: 0 }
    }
}

/// What surrounds the kernel that is being lowered.
struct Site<'a> {
    card: &'a Card,
    plan: &'a Plan,
    step: usize,
    /// It shares no memory with the steps that may still be running when it starts.
    is_independent: bool,
}

impl Site<'_> {
    fn scratch(&self) -> Option<BufferId> {
        self.plan.steps[self.step].scratch
    }

    /// Whether `axis` is contiguous and made of whole vectors of `elements`, each aligned to its size in every call.
    fn has_vectors(&self, operand: &Operand, axis: usize, elements: usize) -> bool {
        let layout = &operand.layout;
        let keeps_alignment =
            |other| other == axis || layout.shape[other] == 1 || layout.strides[other] % elements as isize == 0;
        !matches!(self.plan.buffer(operand.buffer).place, Place::Input(_) | Place::Output(_))
            && layout.strides[axis] == 1
            && layout.shape[axis].is_multiple_of(elements)
            && layout.offset % elements as isize == 0
            && (0..layout.rank()).all(keeps_alignment)
    }

    fn lower(&self, kernel: &Kernel) -> Result<Vec<Launch>> {
        let launch = match kernel {
            Kernel::Conv(conv) if is_depthwise(&conv.filter) => windows::depthwise(self, conv),
            Kernel::Conv(conv) if thin_product::suits(self, conv) => thin_product::lower(self, conv),
            Kernel::Conv(conv) if direct_product::suits(self.card, self.plan.precision, conv) => {
                direct_product::lower(self, conv)
            }
            Kernel::Conv(conv) => return Product::of_conv(conv, self.plan.precision).lower(self),
            Kernel::MatMul(product) => return Product::of_matmul(product, self.plan.precision).lower(self),
            Kernel::Reduce(reduce) => return lines::reduce(self, reduce),
            Kernel::Map(map) => map::lower(self, map),
            Kernel::Pool(pool) => windows::pool(self, pool),
            Kernel::Resample(resample) => windows::resample(resample),
            Kernel::CumSum(cumsum) => lines::cumsum(cumsum),
            Kernel::Rows(rows) => lines::rows(self, rows),
            Kernel::Gather(gather) => lines::gather(self, gather),
            Kernel::Attention(it) if warpgroup_attention::suits(self, it) => warpgroup_attention::lower(self, it),
            Kernel::Attention(attention) => attention::lower(self, attention),
        };
        Ok(vec![launch?])
    }
}

/// Every launch in order, each with the index of its step.
pub fn lower(card: &Card, plan: &Plan) -> Result<Vec<(usize, Launch)>> {
    let (mut launches, mut last_to_wait) = (Vec::new(), 0);
    for (index, step) in plan.steps.iter().enumerate() {
        let is_independent = overlap::is_independent(plan, last_to_wait, index);
        let lowered = Site { card, plan, step: index, is_independent }.lower(&step.kernel);
        let lowered =
            lowered.map_err(|error| error.at(format!("{} {}", step.kernel.name(), step.origin).trim_end()))?;
        if lowered.iter().any(|launch| launch.waits) {
            last_to_wait = index;
        }
        launches.extend(lowered.into_iter().map(|launch| (index, launch)));
    }
    Ok(launches)
}

pub fn scratch_bytes(card: &Card, precision: Precision, kernel: &Kernel) -> usize {
    match kernel {
        Kernel::Conv(conv) if is_depthwise(&conv.filter) || direct_product::suits(card, precision, conv) => 0,
        Kernel::Conv(conv) => Product::of_conv(conv, precision).scratch_bytes(card),
        Kernel::MatMul(product) => Product::of_matmul(product, precision).scratch_bytes(card),
        Kernel::Reduce(reduce) => lines::Teams::new(card, reduce).scratch_bytes(),
        _ => 0,
    }
}

/// An element type's name in `common.cuh`.
fn type_name(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "boolean" } else { dtype.name() }
}

/// A source with the types `Input` and `Output`.
fn typed(file: &'static str, input: &Operand, output: &Operand) -> Source {
    KERNELS.source(file).with("Input", type_name(input.dtype)).with("Output", type_name(output.dtype))
}

/// A source that includes `panel.cuh`.
fn at_precision(file: &'static str, precision: Precision) -> Source {
    KERNELS.source(file).with("PRECISION", precision.to_string().to_uppercase())
}

/// The shape of an operand whose rank the kernel's contract fixes.
fn shape<const RANK: usize>(operand: &Operand) -> [usize; RANK] {
    std::array::from_fn(|axis| operand.layout.shape[axis])
}

fn quads(elements: usize) -> usize {
    elements.div_ceil(4)
}
