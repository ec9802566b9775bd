//! Chooses where each result is written, in which order its axes are stored, and whether its floats are stored as f16.
//!
//! The choices look a few nodes ahead at the result's users. The aim is to write it directly where it is needed, in the
//! layout in which it is needed, so that no copy follows.

use lowtide_error::Result;
use lowtide_ir::{DType, Layout, NodeId, Op, PoolKind, Span};

use super::{Lowering, is_innermost};
use crate::fuse::{has_constant_matrix, pull_back};
use crate::kernel::Operand;
use crate::precision::Precision;

/// The number of views to look through when searching for a result's real users.
pub(super) const LOOKAHEAD: usize = 4;

/// The number of a node's users that are considered. The limit keeps planning linear when a node has thousands of
/// users.
const USERS_ASKED: usize = 8;

impl Lowering<'_> {
    /// Chooses the destination of `id`'s result. It is the node's [home](Lowering::home) if the kernel `accepts` that,
    /// and otherwise a new buffer with its axes in `order`.
    pub(super) fn result(
        &mut self,
        id: NodeId,
        order: &[usize],
        dtype: DType,
        accepts: impl Fn(&Operand) -> bool,
    ) -> Operand {
        match self.home(id, order, dtype, LOOKAHEAD) {
            Some(home) if accepts(&home) => home,
            _ => self.temporary(id, dtype, Layout::ordered(&self.graph[id].ty.shape, order)),
        }
    }

    /// Chooses the destination for a kernel that can only write `dtype` with no gaps and with its axes in `order`.
    pub(super) fn dense_result(&mut self, id: NodeId, order: &[usize], dtype: DType) -> Operand {
        self.result(id, order, dtype, |home| home.dtype == dtype && home.layout.permuted(order).is_contiguous())
    }

    /// Returns the place that `id`'s value would otherwise have to be copied to, which is an output or its part of a
    /// concatenation. A concatenation that has no buffer yet gets one here, with the `order` and `dtype` of this first
    /// part.
    pub(super) fn home(&mut self, id: NodeId, order: &[usize], dtype: DType, lookahead: usize) -> Option<Operand> {
        if let Some(home) = self.homes.get(&id) {
            return Some(home.clone());
        }
        let (graph, lookahead) = (self.graph, lookahead.checked_sub(1)?);
        for &user in self.usage.users(id).iter().take(USERS_ASKED) {
            let layout = Layout::ordered(&graph[id].ty.shape, order);
            let home = match graph[user].op {
                Op::Concat { axis } if self.values[user.index()].is_none() => {
                    let whole = self.concat_home(user, order, dtype, lookahead);
                    let start = self.part_start(user, axis, id);
                    Some(whole.with(whole.layout.sliced(axis, Span::new(start, layout.shape[axis]))))
                }
                Op::Reshape | Op::Permute(_) if !self.fusion.absorbed[user.index()] => {
                    let order = layout.view(&graph[user].op, &graph[user].ty.shape).map(|view| view.order());
                    let order = order.unwrap_or_else(|| (0..graph[user].ty.rank()).collect());
                    let home = self.home(user, &order, dtype, lookahead);
                    home.and_then(|home| Some(home.with(pull_back(graph, &[user], home.layout.clone())?)))
                }
                _ => None,
            };
            if home.is_some() {
                return home;
            }
        }
        None
    }

    pub(super) fn concat_home(&mut self, id: NodeId, order: &[usize], dtype: DType, lookahead: usize) -> Operand {
        let order = self.best_order(id, order.to_vec(), None);
        let home = self.home(id, &order, dtype, lookahead);
        let home = home.unwrap_or_else(|| self.temporary(id, dtype, Layout::ordered(&self.graph[id].ty.shape, &order)));
        self.homes.insert(id, home.clone());
        home
    }

    /// Returns the index at which `part` first appears along a concatenation's axis.
    fn part_start(&mut self, concat: NodeId, axis: usize, part: NodeId) -> usize {
        let graph = self.graph;
        let starts = self.part_starts.entry(concat).or_insert_with(|| {
            let mut end = graph[concat].ty.shape[axis];
            let backwards = graph[concat].operands.iter().rev().map(|&part| {
                end -= graph[part].ty.shape[axis];
                (part, end)
            });
            backwards.collect()
        });
        starts[&part]
    }

    /// Returns the `natural` order of axes, unless another order saves `id`'s users a copy. If `innermost` is given,
    /// only orders that end with that axis are tried.
    pub(super) fn best_order(&self, id: NodeId, natural: Vec<usize>, innermost: Option<usize>) -> Vec<usize> {
        let shape = &self.graph[id].ty.shape;
        let suits = |order: &Vec<usize>| self.suits_users(id, &Layout::ordered(shape, order), LOOKAHEAD);
        if shape.len() < 2 || suits(&natural) {
            return natural;
        }
        let channels_last = (0..shape.len()).filter(|&axis| axis != 1).chain([1]).collect();
        let permuted = self.usage.users(id).iter().take(USERS_ASKED).filter_map(|&user| match &self.graph[user].op {
            Op::Permute(axes) => Some(axes.clone()),
            _ => None,
        });
        let orders = [channels_last, (0..shape.len()).collect()].into_iter().chain(permuted);
        let mut allowed = orders.filter(|order: &Vec<usize>| innermost.is_none_or(|axis| order.last() == Some(&axis)));
        allowed.find(suits).unwrap_or(natural)
    }

    /// Returns whether the users of `id` could all read it in `layout` without a copy.
    fn suits_users(&self, id: NodeId, layout: &Layout, lookahead: usize) -> bool {
        self.usage.users(id).iter().take(USERS_ASKED).all(|&user| {
            let node = &self.graph[user];
            match node.op {
                _ if node.operands[0] != id => true,
                Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => is_innermost(layout, 1),
                Op::Softmax { axis, .. } | Op::Normalize { axis, .. } => is_innermost(layout, axis),
                Op::MatMul(_) if has_constant_matrix(self.graph, user) => layout.is_contiguous(),
                // Resizing and reflection padding preserve their input's order of axes, so it is their users that
                // matter.
                Op::Gather { axis, .. } | Op::Resample { axis }
                    if axis >= 2 && node.ty.rank() == layout.rank() && lookahead > 0 =>
                {
                    self.suits_users(user, &Layout::ordered(&node.ty.shape, &layout.order()), lookahead - 1)
                }
                _ if node.op.is_view() && lookahead > 0 => layout
                    .view(&node.op, &node.ty.shape)
                    .is_some_and(|view| self.suits_users(user, &view, lookahead - 1)),
                _ => true,
            }
        })
    }

    /// Chooses the element type in which to store `id`, which is computed from `sources`.
    ///
    /// In an f16 plan, the tensors that products read and write are stored as f16, and so are the tensors that flow
    /// between products. Everything else stays f32. That matters most for the terms of a sum, whose squares and totals
    /// easily overflow f16, and for the scores that go into a softmax, which are masked with numbers beyond f16's
    /// range. Sums that must be exact stay f32 too.
    pub(super) fn storage(&self, id: NodeId, sources: &[&Operand]) -> DType {
        let ty = &self.graph[id].ty;
        if ty.dtype != DType::F32 || self.plan.precision != Precision::F16 || self.graph[id].op.has_exact_sums() {
            return ty.dtype;
        }
        let is_product =
            |op: &Op| matches!(op, Op::Conv { .. } | Op::ConvTranspose { .. } | Op::MatMul(_) | Op::Attention(_));
        let needs_range = |op: &Op| {
            matches!(
                op,
                Op::Reduce { .. }
                    | Op::CumSum { .. }
                    | Op::Softmax { .. }
                    | Op::Pool { kind: PoolKind::Average { .. }, .. }
            )
        };
        let from_halves = sources.iter().any(|source| source.dtype == DType::F16);
        let halved =
            self.feeds(id, &is_product, LOOKAHEAD) || (from_halves && !self.feeds(id, &needs_range, LOOKAHEAD));
        if halved { DType::F16 } else { DType::F32 }
    }

    /// Returns the element type in which products store their floats.
    pub(super) fn product_storage(&self) -> DType {
        if self.plan.precision == Precision::F16 { DType::F16 } else { DType::F32 }
    }

    /// Returns whether `id` reaches an operator for which `is_wanted` is true, directly or through operators that only
    /// move elements.
    fn feeds(&self, id: NodeId, is_wanted: &dyn Fn(&Op) -> bool, lookahead: usize) -> bool {
        self.usage.users(id).iter().take(USERS_ASKED).any(|&user| {
            let node = &self.graph[user];
            // An attention's bias often holds numbers beyond f16's range, so it does not count as an operand of the
            // product.
            let is_bias = matches!(node.op, Op::Attention(_)) && !node.operands[..3].contains(&id);
            let moves = node.op.is_view() || matches!(node.op, Op::Concat { .. } | Op::Pad { .. });
            (is_wanted(&node.op) && !is_bias) || (moves && lookahead > 0 && self.feeds(user, is_wanted, lookahead - 1))
        })
    }

    /// Returns `id`'s value if `accepts` is true for its layout, and otherwise a copy with no gaps and with its axes in
    /// `order`.
    pub(super) fn arranged(
        &mut self,
        id: NodeId,
        order: &[usize],
        accepts: impl Fn(&Layout) -> bool,
    ) -> Result<Operand> {
        let value = self.value(id)?;
        if accepts(&value.layout) { Ok(value) } else { self.copied(id, order, value.dtype) }
    }

    /// Like [`Lowering::arranged`], but also converts the value to the element type that products read.
    pub(super) fn factor(&mut self, id: NodeId, order: &[usize], accepts: impl Fn(&Layout) -> bool) -> Result<Operand> {
        let (value, dtype) = (self.value(id)?, self.product_storage());
        if value.dtype == dtype && accepts(&value.layout) { Ok(value) } else { self.copied(id, order, dtype) }
    }

    fn copied(&mut self, id: NodeId, order: &[usize], dtype: DType) -> Result<Operand> {
        let layout = Layout::ordered(&self.graph[id].ty.shape, order);
        if let Some(copy) = self.copies.get(&id).filter(|copy| copy.dtype == dtype && copy.layout == layout) {
            return Ok(copy.clone());
        }
        let copy = self.temporary(id, dtype, layout);
        self.write(id, &copy)?;
        self.copies.insert(id, copy.clone());
        Ok(copy)
    }
}
