//! What lies where in a plan's arena, and when.

use std::collections::HashMap;
use std::sync::Arc;

use lowtide_compile::{ALIGNMENT, BufferId, Place, Plan, Port};
use lowtide_ir::TensorType;

/// The arena of one call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ArenaMap {
    /// Up to the end of the highest block. The arena itself is this, rounded up to the device's pages.
    pub packed_bytes: usize,
    /// The most bytes alive at once. No placement needs fewer.
    pub lower_bound_bytes: usize,
    /// The first step at which that many are alive. `None` for a plan with no steps.
    pub peak_step: Option<usize>,
    pub steps: Vec<ArenaStep>,
    pub blocks: Vec<ArenaBlock>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ArenaStep {
    /// The source's layer.
    pub layer: Arc<str>,
    pub kernel: &'static str,
    pub alive_bytes: usize,
}

/// A tensor or a kernel's scratch, and the steps for which it keeps its place.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ArenaBlock {
    /// The source's layer that makes it.
    pub layer: Arc<str>,
    pub role: BlockRole,
    /// As the kernel that writes it sees it. `None` for scratch, and for a tensor that several steps fill.
    pub ty: Option<TensorType>,
    pub offset: usize,
    pub bytes: usize,
    pub first_step: usize,
    pub last_step: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockRole {
    Tensor,
    Scratch,
    /// A GPU's copy of an argument on the host.
    Input,
    /// A result on its way from a GPU to the host.
    Output,
}

impl BlockRole {
    pub fn name(self) -> &'static str {
        ["tensor", "scratch", "input", "output"][self as usize]
    }
}

impl ArenaMap {
    pub(crate) fn of(plan: &Plan) -> Self {
        let blocks = blocks(plan);
        let mut changes = vec![0i128; plan.steps.len() + 2];
        for block in &blocks {
            let padded = block.bytes.next_multiple_of(ALIGNMENT) as i128;
            changes[block.first_step] += padded;
            changes[block.last_step + 1] -= padded;
        }
        let totals = changes.iter().scan(0, |alive, change| {
            *alive += change;
            Some(usize::try_from(*alive).unwrap_or(usize::MAX))
        });
        let totals: Vec<usize> = totals.collect();
        let lower_bound_bytes = totals.iter().copied().max().unwrap_or(0);
        let steps = plan.steps.iter().zip(totals).map(|(step, alive_bytes)| ArenaStep {
            layer: step.origin.clone(),
            kernel: step.kernel.name(),
            alive_bytes,
        });
        let steps: Vec<ArenaStep> = steps.collect();
        let peak_step = steps.iter().position(|step| step.alive_bytes == lower_bound_bytes);
        Self { packed_bytes: plan.arena_bytes, lower_bound_bytes, peak_step, steps, blocks }
    }

    /// The blocks that are alive at the peak, the largest first.
    pub fn alive_at_peak(&self) -> Vec<&ArenaBlock> {
        let peak = self.peak_step.unwrap_or(0);
        let mut alive: Vec<_> =
            self.blocks.iter().filter(|block| (block.first_step..=block.last_step).contains(&peak)).collect();
        alive.sort_by_key(|block| std::cmp::Reverse(block.bytes));
        alive
    }

    /// How many times its lower bound the packed arena is. 1 is the best possible.
    pub fn ratio_to_lower_bound(&self) -> f64 {
        if self.lower_bound_bytes == 0 { 1.0 } else { self.packed_bytes as f64 / self.lower_bound_bytes as f64 }
    }

    /// The most scratch that any one kernel takes.
    pub fn scratch_bytes(&self) -> usize {
        let scratch = self.blocks.iter().filter(|block| block.role == BlockRole::Scratch);
        scratch.map(|block| block.bytes).max().unwrap_or(0)
    }
}

fn blocks(plan: &Plan) -> Vec<ArenaBlock> {
    let mut known: HashMap<BufferId, (BlockRole, Option<TensorType>)> = HashMap::new();
    for step in &plan.steps {
        let result = step.kernel.output();
        let ty = TensorType::new(result.dtype, result.layout.shape.clone()).ok();
        let whole = ty.filter(|ty| ty.bytes() == plan.buffer(result.buffer).bytes);
        known.entry(result.buffer).or_insert((BlockRole::Tensor, whole));
        known.extend(step.scratch.map(|scratch| (scratch, (BlockRole::Scratch, None))));
    }
    for (ports, role) in [(&plan.inputs, BlockRole::Input), (&plan.outputs, BlockRole::Output)] {
        known.extend(ports.iter().map(|Port { ty, buffer }| (*buffer, (role, Some(ty.clone())))));
    }
    let placed = plan.buffers.iter().enumerate().filter_map(|(index, buffer)| {
        let Place::Arena { offset, alive } = &buffer.place else { return None };
        let (role, ty) = known.remove(&BufferId(index)).unwrap_or((BlockRole::Tensor, None));
        let (layer, bytes, first_step, last_step) = (buffer.origin.clone(), buffer.bytes, *alive.start(), *alive.end());
        (bytes > 0).then_some(ArenaBlock { layer, role, ty, offset: *offset, bytes, first_step, last_step })
    });
    placed.collect()
}
