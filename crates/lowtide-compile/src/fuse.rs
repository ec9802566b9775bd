//! Operator fusion, which decides which nodes run as one kernel.
//!
//! A *chain* is a convolution, a product with a constant matrix or a normalisation (its *head*), together with the
//! elementwise nodes after it that the kernel can apply in its epilogue. This is also where batch norm is folded, since
//! it is a factor and a bias for each channel.
//!
//! The remaining elementwise nodes form *groups*, and each group becomes one fused elementwise kernel.

use std::collections::HashMap;

use lowtide_error::Result;
use lowtide_ir::inverse_permutation;
use lowtide_ir::{BinaryOp, Builder, Constant, DType, Graph, Layout, NodeId, Op, Scalar, UnaryOp};

use crate::kernel::{Activation, Map};
use crate::usage::Usage;

/// The order, from outermost to innermost, in which convolution and pooling store the axes of `[N, C, H, W]`.
pub const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// The fusion decisions for one graph.
pub struct Fusion {
    /// The chains, keyed by their last node.
    pub chains: HashMap<NodeId, Chain>,
    /// For each node, whether it is computed inside a later node's kernel and so needs no step of its own.
    pub absorbed: Vec<bool>,
}

/// A head node, and the epilogue that has been fused into it.
#[derive(Clone)]
pub struct Chain {
    pub head: NodeId,
    channel_axis: usize,
    /// The reshapes and permutes between the head and the last node.
    pub views: Vec<NodeId>,
    pub scale: Option<Constant>,
    pub bias: Option<Constant>,
    /// A tensor that is added to the result, and the number of `views` that come before that addition.
    pub residual: Option<(NodeId, usize)>,
    pub nonlinearity: Option<Nonlinearity>,
    pub activate_first: bool,
}

/// A chain's activation. The slopes of a PReLU are still a constant here, and get their buffer during lowering.
#[derive(Clone)]
pub enum Nonlinearity {
    Fixed(Activation),
    Slopes(Constant),
}

/// Returns the node's value if it is a constant whose elements are all one known value.
pub fn splat(graph: &Graph, id: NodeId) -> Option<Scalar> {
    graph[id].constant.as_ref()?.splat()
}

/// Returns whether a product's right operand is a single constant matrix, which can be packed like a filter.
pub fn has_constant_matrix(graph: &Graph, product: NodeId) -> bool {
    let right = &graph[graph[product].operands[1]];
    right.constant.as_ref().is_some_and(Constant::is_packable)
        && right.ty.shape.iter().rev().skip(2).all(|&size| size == 1)
}

/// Maps a layout backwards through `views`, which are reshapes and permutes. It returns the layout that their operand
/// must have for their result to have `layout`.
pub fn pull_back(graph: &Graph, views: &[NodeId], layout: Layout) -> Option<Layout> {
    views.iter().rev().try_fold(layout, |layout, &view| match &graph[view].op {
        Op::Permute(axes) => Some(layout.permuted(&inverse_permutation(axes))),
        _ => layout.reshaped(&graph[graph[view].operands[0]].ty.shape),
    })
}

/// Maps a layout forwards through `views`. It returns `None` if one of them would need a copy.
pub fn push_forward(graph: &Graph, views: &[NodeId], layout: Layout) -> Option<Layout> {
    views.iter().try_fold(layout, |layout, &view| layout.view(&graph[view].op, &graph[view].ty.shape))
}

impl Fusion {
    /// Finds the chains, and then groups the elementwise nodes that no chain took.
    pub fn of(graph: &Graph, usage: &Usage) -> Result<Self> {
        let mut fusion = Self { chains: HashMap::new(), absorbed: vec![false; graph.node_count()] };
        // Heads are visited from last to first. The sum of two convolutions then fuses into the later one, so the
        // earlier one runs first and its input can be freed.
        for head in graph.ids().rev().filter(|&id| usage.is_needed(id) && !usage.is_folded(id)) {
            let channel_axis = match graph[head].op {
                Op::Conv { .. } | Op::ConvTranspose { .. } => 1,
                Op::MatMul(_) if has_constant_matrix(graph, head) => graph[head].ty.rank() - 1,
                Op::Normalize { axis, .. } => axis,
                _ => continue,
            };
            fusion.grow_chain(graph, usage, Chain::new(head, channel_axis))?;
        }
        fusion.group_elementwise(graph, usage);
        Ok(fusion)
    }

    fn is_claimed(&self, id: NodeId) -> bool {
        self.absorbed[id.index()] || self.chains.contains_key(&id)
    }

    /// Extends a chain for as long as its result has a single user that the epilogue can compute.
    fn grow_chain(&mut self, graph: &Graph, usage: &Usage, mut chain: Chain) -> Result<()> {
        const MAX_LINKS: usize = 32;
        let (mut links, mut fused_links, mut fused_views) = (vec![chain.head], 1, 0);
        let (mut current, mut layout) = (chain.head, Some(chain.dense_layout(graph)));
        while let Some(user) =
            usage.only_user(current).filter(|&user| !self.is_claimed(user) && links.len() < MAX_LINKS)
        {
            links.push(user);
            if matches!(graph[user].op, Op::Reshape | Op::Permute(_)) {
                chain.views.push(user);
                layout = layout.and_then(|layout| push_forward(graph, &[user], layout));
            } else if layout.is_some() && graph[user].ty == graph[current].ty && chain.absorb(graph, current, user)? {
                (fused_links, fused_views) = (links.len(), chain.views.len());
            } else {
                break;
            }
            current = user;
        }
        chain.views.truncate(fused_views);
        links[..fused_links - 1].iter().for_each(|link| self.absorbed[link.index()] = true);
        self.chains.insert(links[fused_links - 1], chain);
        Ok(())
    }

    /// Merges each elementwise node into the group of its users, if they all belong to one group and it has room. The
    /// last node of a group is its root.
    fn group_elementwise(&mut self, graph: &Graph, usage: &Usage) {
        let mut roots: Vec<Option<NodeId>> = vec![None; graph.node_count()];
        // For each root, this holds upper bounds on the group's loads and instructions.
        let mut costs = vec![(1, 1); graph.node_count()];
        for id in graph.ids().rev() {
            let node = &graph[id];
            if !node.op.is_elementwise() || !usage.is_needed(id) || usage.is_folded(id) || self.is_claimed(id) {
                continue;
            }
            let loads = node.operands.iter().filter(|&&operand| splat(graph, operand).is_none()).count();
            let with_node =
                |(old_loads, length): (usize, usize)| (old_loads + loads.max(1) - 1, length + node.operands.len());
            let joined = usage.users(id).first().and_then(|user| roots[user.index()]).filter(|&root| {
                let (loads, length) = with_node(costs[root.index()]);
                !usage.is_output(id)
                    && usage.users(id).iter().all(|user| roots[user.index()] == Some(root))
                    && graph[root].ty.elements() == node.ty.elements()
                    && loads <= Map::MAX_INPUTS
                    && length <= Map::MAX_INSTRUCTIONS
            });
            let root = joined.unwrap_or(id);
            (roots[id.index()], self.absorbed[id.index()]) = (Some(root), joined.is_some());
            costs[root.index()] = with_node(costs[root.index()]);
        }
    }
}

impl Chain {
    fn new(head: NodeId, channel_axis: usize) -> Self {
        let (views, scale, bias) = (Vec::new(), None, None);
        Self { head, channel_axis, views, scale, bias, residual: None, nonlinearity: None, activate_first: false }
    }

    /// Returns the layout of the head's result with no gaps and with its channels innermost.
    pub fn dense_layout(&self, graph: &Graph) -> Layout {
        let shape = &graph[self.head].ty.shape;
        let order = (0..shape.len()).filter(|&axis| axis != self.channel_axis).chain([self.channel_axis]);
        Layout::ordered(shape, &order.collect::<Vec<_>>())
    }

    /// Tries to add `user`, which reads the chain's `current` result, to the epilogue. It returns whether that
    /// succeeded.
    fn absorb(&mut self, graph: &Graph, current: NodeId, user: NodeId) -> Result<bool> {
        let affine_only = matches!(graph[self.head].op, Op::Normalize { .. });
        let (op, other) = match (&graph[user].op, &graph[user].operands[..]) {
            (Op::Unary(op), _) if !affine_only => return Ok(self.activate(activation_of(*op).map(Nonlinearity::Fixed))),
            (Op::Binary(op), &[first, other]) if first == current && other != current => (*op, other),
            (Op::Binary(op @ (BinaryOp::Add | BinaryOp::Mul | BinaryOp::Min | BinaryOp::Max)), &[other, _])
                if other != current =>
            {
                (*op, other)
            }
            _ => return Ok(false),
        };
        let vector = self.channel_vector(graph, other, &graph[user].ty.shape)?;
        let is_linear = self.residual.is_none() && self.nonlinearity.is_none();
        // A single number is not folded into a filter. It may derive from the input's shape, and then each shape would
        // get its own copy of the filter.
        let scales_filter = affine_only || graph[other].ty.elements() == graph[self.head].ty.shape[self.channel_axis];
        // An infinite factor must not be folded either. The weights would become infinities of both signs that sum to
        // NaN, where the model gives infinity.
        let is_root = graph.behind_views(other).op == Op::Unary(UnaryOp::Sqrt);
        let is_finite = || match op {
            BinaryOp::Div => (is_root || splat(graph, other).is_some()) && !may_be_zero(graph, other),
            _ => !may_be_infinite(graph, other),
        };
        Ok(match (op, vector) {
            (BinaryOp::Add | BinaryOp::Sub, Some(vector)) if is_linear => {
                let Some(bias) = combine(op, &self.bias, 0.0, &vector)? else { return Ok(false) };
                self.bias = Some(bias);
                true
            }
            (BinaryOp::Mul | BinaryOp::Div, Some(vector)) if is_linear && scales_filter && is_finite() => {
                let (scale, bias) = (combine(op, &self.scale, 1.0, &vector)?, combine(op, &self.bias, 0.0, &vector)?);
                let (Some(scale), Some(bias)) = (scale, bias) else { return Ok(false) };
                (self.scale, self.bias) = (Some(scale), self.bias.is_some().then_some(bias));
                true
            }
            _ if affine_only => false,
            (BinaryOp::PRelu, Some(slopes)) => self.activate(Some(Nonlinearity::Slopes(slopes))),
            (BinaryOp::Min | BinaryOp::Max, _) => {
                splat(graph, other).is_some_and(|bound| self.clamp(op, bound.to_f64() as f32))
            }
            (BinaryOp::Add, None)
                if self.residual.is_none() && graph[other].ty.elements() == graph[user].ty.elements() =>
            {
                (self.residual, self.activate_first) = (Some((other, self.views.len())), self.nonlinearity.is_some());
                true
            }
            _ => false,
        })
    }

    fn activate(&mut self, nonlinearity: Option<Nonlinearity>) -> bool {
        let fits = self.nonlinearity.is_none() && nonlinearity.is_some();
        if fits {
            self.nonlinearity = nonlinearity;
        }
        fits
    }

    fn clamp(&mut self, op: BinaryOp, bound: f32) -> bool {
        let (low, high) = match self.nonlinearity {
            None => (f32::NEG_INFINITY, f32::INFINITY),
            Some(Nonlinearity::Fixed(Activation::Clamp(low, high))) if !self.activate_first => (low, high),
            _ => return false,
        };
        let apply = if op == BinaryOp::Min { f32::min } else { f32::max };
        if !bound.is_nan() {
            self.nonlinearity = Some(Nonlinearity::Fixed(Activation::Clamp(apply(low, bound), apply(high, bound))));
        }
        !bound.is_nan()
    }

    /// Returns `id` as a vector with one value for each of the head's channels, if it is constant and varies along no
    /// other axis.
    fn channel_vector(&self, graph: &Graph, id: NodeId, shape: &[usize]) -> Result<Option<Constant>> {
        let (Some(constant), channels) = (&graph[id].constant, graph[self.head].ty.shape[self.channel_axis]) else {
            return Ok(None);
        };
        let elements = constant.ty().elements();
        let spread = pull_back(graph, &self.views, Layout::contiguous(&constant.ty().shape).broadcast(shape));
        let follows_channels = |layout: Layout| {
            (0..layout.rank())
                .all(|axis| layout.shape[axis] == 1 || layout.strides[axis] == isize::from(axis == self.channel_axis))
        };
        if elements != 1 && !(elements == channels && spread.is_some_and(follows_channels)) {
            return Ok(None);
        }
        derive(constant, |builder, values| {
            let flat = builder.reshape(values, &[elements])?;
            builder.broadcast(flat, &[channels])
        })
    }
}

/// Returns whether a factor comes from a division by something that may be zero, as in a batch norm with no epsilon.
///
/// Planning reads no weights, so this inspects only the last few operators, and assumes that stored values are finite.
fn may_be_infinite(graph: &Graph, factor: NodeId) -> bool {
    const MAX_VISITS: usize = 16;
    let mut pending = vec![factor];
    for _ in 0..MAX_VISITS {
        let Some(id) = pending.pop() else { return false };
        let node = graph.behind_views(id);
        match (splat(graph, id), &node.op, &node.operands[..]) {
            (Some(value), ..) if value.to_f64().is_infinite() => return true,
            (Some(_), ..) => {}
            (_, Op::Unary(UnaryOp::Rsqrt), &[divisor]) | (_, Op::Binary(BinaryOp::Div), &[_, divisor])
                if may_be_zero(graph, divisor) =>
            {
                return true;
            }
            (_, Op::Binary(BinaryOp::Pow), &[base, power])
                if splat(graph, power).is_none_or(|it| it.to_f64() < 0.0) && may_be_zero(graph, base) =>
            {
                return true;
            }
            (_, Op::Binary(BinaryOp::Mul | BinaryOp::Div) | Op::Cast, operands) => pending.extend(operands),
            _ => {}
        }
    }
    !pending.is_empty()
}

/// Returns true unless the divisor is a known non-zero number, a variance plus a positive epsilon, or the square root
/// of such a sum.
fn may_be_zero(graph: &Graph, divisor: NodeId) -> bool {
    let mut node = graph.behind_views(divisor);
    if node.op == Op::Unary(UnaryOp::Sqrt) {
        node = graph.behind_views(node.operands[0]);
    }
    let is_epsilon = |&id: &NodeId| splat(graph, id).is_some_and(|it| it.to_f64() > 0.0);
    let has_epsilon = node.op == Op::Binary(BinaryOp::Add) && node.operands.iter().any(is_epsilon);
    splat(graph, divisor).map_or(!has_epsilon, |it| it.to_f64() == 0.0)
}

/// Derives a new constant by applying `build` to `source`. It returns `None` if the result cannot be folded, as when
/// its recipe would be too deep.
pub fn derive(
    source: &Constant,
    build: impl FnOnce(&mut Builder, NodeId) -> Result<NodeId>,
) -> Result<Option<Constant>> {
    let mut builder = Builder::new();
    let source = builder.constant(source.clone());
    let result = build(&mut builder, source)?;
    Ok(builder.node(result).constant.clone())
}

/// Computes the constant `left op right`. A missing `left` is taken to be `neutral`.
fn combine(op: BinaryOp, left: &Option<Constant>, neutral: f64, right: &Constant) -> Result<Option<Constant>> {
    derive(right, |builder, right| {
        let left = match left {
            Some(left) => builder.constant(left.clone()),
            None if matches!((op, neutral), (BinaryOp::Add, 0.0) | (BinaryOp::Mul, 1.0)) => return Ok(right),
            None => builder.scalar(DType::F32, neutral),
        };
        builder.binary(op, left, right)
    })
}

fn activation_of(op: UnaryOp) -> Option<Activation> {
    Some(match op {
        UnaryOp::Relu => Activation::Clamp(0.0, f32::INFINITY),
        UnaryOp::Sigmoid => Activation::Sigmoid,
        UnaryOp::Tanh => Activation::Tanh,
        UnaryOp::Silu => Activation::Silu,
        UnaryOp::Gelu => Activation::Gelu,
        UnaryOp::GeluTanh => Activation::GeluTanh,
        UnaryOp::HardSigmoid => Activation::HardSigmoid,
        UnaryOp::HardSwish => Activation::HardSwish,
        _ => return None,
    })
}
