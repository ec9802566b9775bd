//! Removes the rows of matrix products that nothing reads.
//!
//! A classifier reads only one token of its last layer, and a text generator reads the scores of only one. This pass
//! pushes such a slice backwards: each operator that treats rows independently demands only those rows of its operands.
//!
//! Only products, and the nodes after them, are then made smaller, because slicing elsewhere would save little and
//! would prevent fusions. Filters are never sliced, so all input shapes still share them.

use std::ops::Range;

use lowtide_error::Result;
use lowtide_ir::{Builder, Graph, MAX_RANK, Node, NodeId, Op, Span};

/// The memory that this pass needs for each node, not counting the graph that it builds.
pub const BYTES_PER_NODE: usize = size_of::<Demand>() + size_of::<Option<Shortcut>>() + 64;

/// A range of the middle axis of a tensor that is viewed as `[.., size, inner]`. Unlike an axis number, this
/// description stays valid across reshapes.
#[derive(Clone)]
struct Part {
    size: usize,
    inner: usize,
    range: Range<usize>,
}

/// How much of a node its users read.
#[derive(Clone)]
enum Demand {
    Nothing,
    Part(Part),
    Whole,
}

/// A way to compute a node from only parts of its operands.
struct Shortcut {
    /// The part of the node that is computed. It is `None` for a slice, whose whole result is exactly the part that it
    /// takes of its operand.
    result: Option<Part>,
    /// The part that is needed of each operand, or `None` where the whole operand is needed.
    operands: Vec<Option<Part>>,
}

/// Returns a graph with the same outputs and less work. It returns `None` if nothing can be removed, or if the new
/// graph would pass a limit.
pub fn narrow(graph: &Graph) -> Option<Graph> {
    let mut shortcuts = shortcuts(graph);
    let mut is_cut = vec![false; graph.node_count()];
    for id in graph.ids() {
        let (node, shortcut) = (&graph[id], &mut shortcuts[id.index()]);
        let is_product = matches!(node.op, Op::MatMul(_) | Op::Attention(_));
        shortcut.take_if(|_| !is_product && !node.operands.iter().any(|operand| is_cut[operand.index()]));
        is_cut[id.index()] = shortcut.as_ref().is_some_and(|shortcut| shortcut.result.is_some());
    }
    is_cut.contains(&true).then(|| rebuild(graph, &shortcuts).ok())?
}

/// Propagates demands from the outputs backwards, and returns for each node a shortcut that serves all its users, if
/// there is one.
fn shortcuts(graph: &Graph) -> Vec<Option<Shortcut>> {
    let mut demands = vec![Demand::Nothing; graph.node_count()];
    let mut shortcuts: Vec<_> = graph.ids().map(|_| None).collect();
    graph.roots().for_each(|root| demands[root.index()] = Demand::Whole);
    for id in graph.ids().rev() {
        let node = &graph[id];
        let shortcut = match &demands[id.index()] {
            Demand::Nothing => continue,
            // Even a small saving is taken. With a threshold, a shorter input could miss it, and need more memory than
            // a longer one.
            Demand::Part(part) if part.range.len() < part.size => through(graph, node, part),
            _ => None,
        };
        let shortcut = shortcut.or_else(|| of_slice(graph, node));
        for (index, operand) in node.operands.iter().enumerate() {
            demands[operand.index()].add(shortcut.as_ref().and_then(|shortcut| shortcut.operands[index].as_ref()));
        }
        shortcuts[id.index()] = shortcut;
    }
    shortcuts
}

fn of_slice(graph: &Graph, node: &Node) -> Option<Shortcut> {
    let Op::Slice { axis, span: Span { start, len, step } } = node.op else { return None };
    let shape = &graph[node.operands[0]].ty.shape;
    let part = Part { size: shape[axis], inner: stride(shape, axis), range: start..start + len };
    (step == 1 || len == 1).then(|| Shortcut { result: None, operands: vec![Some(part)] })
}

/// Returns the shortcut that computes only `part` of a node, if its operator treats those rows independently of the
/// others.
fn through(graph: &Graph, node: &Node, part: &Part) -> Option<Shortcut> {
    let shape = &node.ty.shape;
    let axis = part.axis_in(shape).filter(|_| node.constant.is_none())?;
    let along = |operand: &[usize], its_axis: usize| {
        let inner = part.inner / stride(shape, axis) * stride(operand, its_axis);
        (operand[its_axis] > 1).then(|| Part { inner, ..part.clone() })
    };
    // Operands broadcast, so their axes are aligned from the last.
    let aligned = |operand: &[usize]| along(operand, (axis + operand.len()).checked_sub(shape.len())?);
    let shapes = node.operands.iter().map(|&operand| &graph[operand].ty.shape[..]);
    let except = |whole: &[usize]| {
        shapes.clone().enumerate().map(|(index, it)| aligned(it).filter(|_| !whole.contains(&index))).collect()
    };
    let is_table = |&id: &NodeId| graph[id].constant.is_some() && aligned(&graph[id].ty.shape).is_some();
    let operands = match &node.op {
        Op::Reshape => vec![Some(part.axis_in(shapes.clone().next()?).map(|_| part.clone())?)],
        Op::Permute(axes) => shapes.clone().map(|operand| along(operand, axes[axis])).collect(),
        Op::MatMul(_) if axis + 2 == shape.len() => except(&[1]),
        Op::Attention(options) if axis == 2 && !options.causal => except(&[1, 2]),
        Op::Reduce { axes, .. } if !axes.contains(&axis) => except(&[]),
        Op::Slice { axis: own, .. }
        | Op::Concat { axis: own }
        | Op::Softmax { axis: own, .. }
        | Op::Normalize { axis: own, .. }
            if *own != axis =>
        {
            except(&[])
        }
        // A constant table is not sliced. One row of it would look like a bias or a factor, and would be fused, giving
        // each input shape weights of its own.
        op if op.is_elementwise() && !node.operands.iter().any(is_table) => except(&[]),
        _ => return None,
    };
    Some(Shortcut { result: Some(part.clone()), operands })
}

fn rebuild(graph: &Graph, shortcuts: &[Option<Shortcut>]) -> Result<Graph> {
    graph.rebuild(|builder, id, mut operands| {
        let node = &graph[id];
        let Some(Shortcut { result, operands: wanted }) = &shortcuts[id.index()] else {
            return builder.copy_node(node, &operands);
        };
        builder.set_origin(node.origin.clone());
        for ((copy, &operand), wanted) in operands.iter_mut().zip(&node.operands).zip(wanted) {
            let available = shortcuts[operand.index()].as_ref().and_then(|shortcut| shortcut.result.as_ref());
            if let Some(wanted) = wanted {
                *copy = wanted.cut(builder, *copy, &graph[operand].ty.shape, available)?;
            }
        }
        let Some(part) = result else { return Ok(operands[0]) };
        let mut smaller = node.clone();
        smaller.ty.shape = part.shape_in(&node.ty.shape);
        builder.copy_node(&smaller, &operands)
    })
}

impl Demand {
    /// Adds a user that reads `part`, or the whole node if that is `None`.
    fn add(&mut self, part: Option<&Part>) {
        *self = match (&*self, part) {
            (Self::Nothing, Some(part)) => Self::Part(part.clone()),
            (Self::Part(old), Some(new)) if (old.size, old.inner) == (new.size, new.inner) => {
                let range = old.range.start.min(new.range.start)..old.range.end.max(new.range.end);
                Self::Part(Part { range, ..*old })
            }
            _ => Self::Whole,
        };
    }
}

impl Part {
    /// Finds the axis of `shape` that contains the middle axis as a factor. The rank must leave room to split that axis
    /// in three.
    fn axis_in(&self, shape: &[usize]) -> Option<usize> {
        (0..shape.len()).filter(|_| shape.len() + 2 <= MAX_RANK).find(|&axis| {
            let stride = stride(shape, axis);
            self.inner.is_multiple_of(stride) && (shape[axis] * stride).is_multiple_of(self.size * self.inner)
        })
    }

    /// Returns the shape of this part of a tensor of shape `whole`.
    fn shape_in(&self, whole: &[usize]) -> Vec<usize> {
        let cut = self.axis_in(whole);
        let size = |(axis, &size)| if Some(axis) == cut { size / self.size * self.range.len() } else { size };
        whole.iter().enumerate().map(size).collect()
    }

    /// Slices this part out of `x`. That is either the whole tensor, of shape `whole`, or its larger part `available`.
    fn cut(&self, builder: &mut Builder, x: NodeId, whole: &[usize], available: Option<&Self>) -> Result<NodeId> {
        let available = available.map_or(0..self.size, |available| available.range.clone());
        let Some(axis) = self.axis_in(whole).filter(|_| available != self.range) else { return Ok(x) };
        let span = Span::new(self.range.start - available.start, self.range.len());
        if whole[axis] == self.size {
            return builder.slice(x, axis, span);
        }
        let within = self.inner / stride(whole, axis);
        let factors = [whole[axis] / self.size / within, available.len(), within];
        let split = builder.reshape(x, &[&whole[..axis], &factors, &whole[axis + 1..]].concat())?;
        let part = builder.slice(split, axis + 1, span)?;
        builder.reshape(part, &self.shape_in(whole))
    }
}

/// Returns the stride of `axis` in a row-major tensor of `shape`.
fn stride(shape: &[usize], axis: usize) -> usize {
    shape[axis + 1..].iter().product()
}
