//! Lowers a graph to a list of steps.
//!
//! Each node's value is a strided view of a buffer, so reshapes, permutes, slices and broadcasts need no step. When a
//! kernel requires a different layout, a copy is inserted, and `placement` lays out results so that few copies are
//! needed.
//!
//! `products`, `kernels` and `elementwise` make the steps for each family of operators. `expansions` then merges some
//! pairs of steps, and `buffers` places the buffers.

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

use crate::backend::Target;
use crate::buffer::BufferId;
use crate::fuse::Fusion;
use crate::kernel::{Kernel, Operand};
use crate::options::Options;
use crate::plan::{Plan, Step};
use crate::usage::Usage;

const MAX_STEPS: usize = 1 << 20;

/// An estimate of the memory for one node's entries in the tables of users, fusions and values, or for the weight that
/// it becomes.
const BYTES_PER_NODE: usize = 256;

/// An estimate of the memory for one step, including its operands' shapes, its buffer, and that buffer's entries in the
/// memory planner and the checker. The step counts twice, because the list is rebuilt while expansions are fused.
const BYTES_PER_STEP: usize = 2 * size_of::<Step>() + 640;

/// The deepest constant whose lowering is deferred until a kernel reads it. Deferred constants are lowered recursively,
/// which takes a few KiB of stack for each level.
const MAX_DEFERRED_DEPTH: u32 = 32;

/// The state of lowering one graph.
struct Lowering<'a> {
    graph: &'a Graph,
    usage: &'a Usage,
    fusion: &'a Fusion,
    target: &'a dyn Target,
    plan: Plan,
    /// The location of each node's value, once its steps have been added.
    values: Vec<Option<Operand>>,
    /// The preferred destination, or *home*, of some nodes. These are the graph's outputs, and the concatenations into
    /// which a part has already been written.
    homes: HashMap<NodeId, Operand>,
    /// The latest copy of each node in a different layout, which the next kernel that needs that layout can reuse.
    copies: HashMap<NodeId, Operand>,
    /// For each concatenation, the index at which each of its parts starts.
    part_starts: HashMap<NodeId, HashMap<NodeId, usize>>,
    weights: HashMap<u128, BufferId>,
    /// The reservation for all of these tables, and for the passes over the plan that follow.
    memory: Reservation,
}

/// Lowers a graph that has been rewritten. The plan still has to be checked.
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
    // Constants are deferred until a kernel reads them as an operand. Many are used only as filters and biases, and
    // then never need a plain copy.
    let is_deferred = |id| {
        let constant = graph[id].constant.as_ref().filter(|_| !graph[id].op.is_check());
        constant.is_some_and(|constant| usage.is_folded(id) || constant.depth() <= MAX_DEFERRED_DEPTH)
    };
    for id in graph.ids().filter(|&id| usage.is_needed(id) && !fusion.absorbed[id.index()] && !is_deferred(id)) {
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
    /// Returns the location of a node's value, first adding the steps that compute it if that has not been done.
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
        // Only a reshape can fail to be expressed by strides, and it then needs a copy.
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

    /// Reshapes the operand. The caller must know that this needs no copy.
    fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        match self.layout.reshaped(shape) {
            Some(layout) => Ok(self.with(layout)),
            None => bail!(Internal, "{:?} has no view of shape {shape:?}", self.layout),
        }
    }
}

/// Returns whether `axis` has stride 1 and no axis runs backwards, as the kernels that vectorise along an axis require.
fn is_innermost(layout: &Layout, axis: usize) -> bool {
    (0..layout.rank())
        .all(|i| layout.shape[i] == 1 || if i == axis { layout.strides[i] == 1 } else { layout.strides[i] >= 0 })
}
