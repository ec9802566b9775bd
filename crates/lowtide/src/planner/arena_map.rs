//! A map of a plan's arena for people to read: which tensor lies where, and during which steps.

use std::collections::HashMap;
use std::sync::Arc;

use lowtide_compile::{ALIGNMENT, BufferId, Place, Plan, Port};
use lowtide_ir::TensorType;

/// The arena of one call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ArenaMap {
    /// The offset at which the highest block ends. The arena itself is this, rounded up to the device's pages.
    pub packed_bytes: usize,
    /// The most bytes alive at once. No placement needs fewer.
    pub lower_bound_bytes: usize,
    /// The first step at which that many are alive. `None` for a plan with no steps.
    pub peak_step: Option<usize>,
    /// The plan's steps, in order.
    pub steps: Vec<ArenaStep>,
    /// Everything that has a place in the arena.
    pub blocks: Vec<ArenaBlock>,
}

/// One step of the plan.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ArenaStep {
    /// The layer of the model file that the step comes from.
    pub layer: Arc<str>,
    /// The kind of kernel, such as `conv`.
    pub kernel: &'static str,
    /// The bytes of all the blocks that are in use during the step.
    pub alive_bytes: usize,
}

/// A tensor or a kernel's scratch, and the steps for which it keeps its place.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ArenaBlock {
    /// The layer of the model file that makes it.
    pub layer: Arc<str>,
    /// What the block holds.
    pub role: BlockRole,
    /// Its type as the kernel that writes it sees it. It is `None` for scratch, and for a tensor that several steps
    /// fill.
    pub ty: Option<TensorType>,
    /// Where it starts in the arena.
    pub offset: usize,
    /// Its size.
    pub bytes: usize,
    /// The first step during which it is in use.
    pub first_step: usize,
    /// The last step during which it is in use.
    pub last_step: usize,
}

/// What a block of the arena holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockRole {
    /// An intermediate result.
    Tensor,
    /// The working memory of one kernel.
    Scratch,
    /// A GPU's copy of an argument on the host.
    Input,
    /// A result on its way from a GPU to the host.
    Output,
}

impl BlockRole {
    /// The role as reports spell it.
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

    /// The packed arena's size divided by its lower bound. 1 is the best possible.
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
