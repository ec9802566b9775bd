//! Lowers a graph to steps.
//!
//! Each node's value is a strided view of a buffer, so reshapes, permutes, slices and broadcasts cost nothing. A kernel
//! that needs another layout gets a copy, and results are laid out so that few do.

mod buffers;
mod elementwise;
mod expansions;
mod kernels;
mod placement;
mod products;

use std::collections::HashMap;
use std::sync::Arc;

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Graph, Layout, NodeId, Op};
use lowtide_memory::Reservation;
use lowtide_os::interrupt;

use crate::fuse::Fusion;
use crate::usage::Usage;
use crate::{BufferId, Kernel, Operand, Options, Plan, Step, Target};

const MAX_STEPS: usize = 1 << 20;

/// A node's entries in the tables of users, fusions and values, or the weight that it becomes.
const BYTES_PER_NODE: usize = 256;

/// A step with its operands' shapes, its buffer, and that buffer's entries in the arena planner and the checker. The
/// steps are held twice while expansions are joined.
const BYTES_PER_STEP: usize = 2 * size_of::<Step>() + 640;

/// A chain of constants that waited is lowered by recursion, at some KiB of stack for each link.
const MAX_WAITING_DEPTH: u32 = 32;

struct Lowering<'a> {
    graph: &'a Graph,
    usage: &'a Usage,
    fusion: &'a Fusion,
    target: &'a dyn Target,
    plan: Plan,
    /// Where each node's value is, once it has been computed.
    values: Vec<Option<Operand>>,
    /// Where some nodes should go: the graph's outputs, and concatenations that a part has already been written to.
    homes: HashMap<NodeId, Operand>,
    /// The latest copy of a node in another layout, for the next kernel that needs the same.
    copies: HashMap<NodeId, Operand>,
    /// For a concatenation, where each of its parts starts.
    part_starts: HashMap<NodeId, HashMap<NodeId, usize>>,
    weights: HashMap<u128, BufferId>,
    /// For all of the above, and for the passes over the plan that follow.
    memory: Reservation,
}

pub fn lower(graph: &Graph, target: &dyn Target, options: &Options) -> Result<Plan> {
    let memory = graph.workspace().reserve(graph.node_count() * BYTES_PER_NODE)?;
    let usage = Usage::of(graph);
    let fusion = Fusion::of(graph, &usage)?;
    let mut lowering = Lowering {
        graph,
        usage: &usage,
        fusion: &fusion,
        target,
        plan: Plan::empty(target.precision()),
        values: vec![None; graph.node_count()],
        homes: HashMap::new(),
        copies: HashMap::new(),
        part_starts: HashMap::new(),
        weights: HashMap::new(),
        memory,
    };
    lowering.bind_inputs(options)?;
    let outputs = lowering.bind_outputs(options);
    // Constants wait until a kernel asks for them, since many are only ever used as filters and biases.
    let waits = |id| {
        let constant = graph[id].constant.as_ref().filter(|_| !graph[id].op.is_check());
        constant.is_some_and(|constant| usage.is_folded(id) || constant.depth() <= MAX_WAITING_DEPTH)
    };
    for id in graph.ids().filter(|&id| usage.is_needed(id) && !fusion.absorbed[id.index()] && !waits(id)) {
        lowering.value(id)?;
    }
    for (&id, output) in graph.outputs().iter().zip(&outputs) {
        lowering.write(id, output)?;
    }
    lowering.join_expansions();
    lowering.place_arena(options.guard_bytes);
    Ok(lowering.plan)
}

impl Lowering<'_> {
    /// Where a node's value is, after adding the steps that compute it if there are none yet.
    fn value(&mut self, id: NodeId) -> Result<Operand> {
        if let Some(value) = &self.values[id.index()] {
            return Ok(value.clone());
        }
        let value = self.compute(id)?;
        self.values[id.index()] = Some(value.clone());
        Ok(value)
    }

    fn compute(&mut self, id: NodeId) -> Result<Operand> {
        let node = &self.graph[id];
        if let Some(constant) = node.constant.as_ref().filter(|_| self.usage.is_folded(id)) {
            let (buffer, layout) = (self.plain_weight(constant), Layout::contiguous(&node.ty.shape));
            return Ok(Operand { buffer, dtype: node.ty.dtype, layout });
        }
        if let Some(chain) = self.fusion.chains.get(&id) {
            return match self.graph[chain.head].op {
                Op::Normalize { .. } => self.normalize(id, chain),
                _ => self.filter(id, chain),
            };
        }
        match &node.op {
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast | Op::Check { .. } => self.elementwise(id),
            Op::Reshape | Op::Broadcast | Op::Permute(_) | Op::Slice { .. } => self.view(id),
            Op::Concat { axis } => self.concat(id, *axis),
            Op::Pad { amounts, value } => self.pad(id, amounts, *value),
            Op::Update { spans } => self.update(id, spans),
            Op::Gather { axis, from_end } => self.gather(id, *axis, *from_end),
            Op::Reduce { op, axes } => self.reduce(id, *op, axes),
            Op::CumSum { axis } => self.cumsum(id, *axis),
            Op::MatMul(_) => self.matmul(id),
            Op::Pool { window, kind } => self.pool(id, *window, *kind),
            Op::Resample { axis } => self.resample(id, *axis),
            Op::Softmax { axis, log } => self.softmax(id, *axis, *log),
            Op::Attention(options) => self.attention(id, *options),
            other => bail!(Internal, "{other:?} at {} was not lowered with its kind", node.origin),
        }
    }

    fn view(&mut self, id: NodeId) -> Result<Operand> {
        let node = &self.graph[id];
        let source = self.value(node.operands[0])?;
        if let Some(layout) = source.layout.view(&node.op, &node.ty.shape) {
            return Ok(source.with(layout));
        }
        // Only a reshape can fail to be a view.
        let row_major: Vec<usize> = (0..node.ty.rank()).collect();
        let result = self.dense_result(id, &row_major, self.storage(id, &[&source]));
        self.write(node.operands[0], &result.reshaped(&source.layout.shape)?)?;
        Ok(result)
    }

    fn push(&mut self, id: NodeId, kernel: Kernel) -> Result<()> {
        ensure!(self.plan.steps.len() < MAX_STEPS, Unsupported, "the plan has more than {MAX_STEPS} steps");
        interrupt::check()?;
        let mut step = self.step(kernel, self.graph[id].origin.clone());
        self.memory.grow(BYTES_PER_STEP + step.method.total_bytes())?;
        if let Op::Check { message } = &self.graph[id].op {
            step.check_message = Some(message.clone());
        }
        self.plan.steps.push(step);
        Ok(())
    }

    fn step(&mut self, kernel: Kernel, origin: Arc<str>) -> Step {
        let method = self.target.choose(&kernel);
        let scratch = Some(method.scratch_bytes()).filter(|&bytes| bytes > 0);
        let scratch = scratch.map(|bytes| self.scratch_buffer(origin.clone(), bytes));
        Step { kernel, method, scratch, origin, check_message: None }
    }
}

impl Operand {
    fn with(&self, layout: Layout) -> Self {
        Self { buffer: self.buffer, dtype: self.dtype, layout }
    }

    fn permuted(&self, axes: &[usize]) -> Self {
        self.with(self.layout.permuted(axes))
    }

    /// For a reshape that the caller knows to be a view.
    fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        match self.layout.reshaped(shape) {
            Some(layout) => Ok(self.with(layout)),
            None => bail!(Internal, "{:?} has no view of shape {shape:?}", self.layout),
        }
    }
}

/// Whether `axis` has stride 1 and no axis runs backwards, as the kernels that vectorise along an axis require.
fn is_innermost(layout: &Layout, axis: usize) -> bool {
    (0..layout.rank())
        .all(|i| layout.shape[i] == 1 || if i == axis { layout.strides[i] == 1 } else { layout.strides[i] >= 0 })
}
