//! Tracks the branches whose conditions depend on an input's values, and so cannot be decided while tracing.
//!
//! The results of such a branch cannot be used, but the checks inside it must run, because `tf.debugging.assert_*` puts
//! its `Assert` there. So every side of the branch is traced, and each check is made conditional on its side being
//! taken.

use std::collections::HashMap;

use lowtide_error::{Result, ensure};
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, UnaryOp};

use super::body::MAX_NESTING;
use super::value::depends_on_values;

/// The innermost side of an undecided branch that a node lies in, or none at the top level.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Side(Option<u32>);

/// The tree of sides that a trace has met.
#[derive(Default)]
pub(super) struct Branches {
    /// For each side, the side that encloses it, and a boolean scalar that is true when both are taken.
    sides: Vec<(Side, NodeId)>,
    /// The sides by their enclosing side and condition. TensorFlow 1 has a separate `Switch` for each value that enters
    /// a branch, and all of them must lead to the same sides.
    numbers: HashMap<(Side, NodeId), Side>,
}

impl Branches {
    /// Returns the `count` sides that `selector` chooses among. A boolean condition chooses the second of two when it
    /// is true.
    pub fn split(
        &mut self,
        builder: &mut Builder,
        outer: Side,
        selector: NodeId,
        count: usize,
        is_condition: bool,
    ) -> Result<Vec<Side>> {
        ensure!(self.nest(outer).count() <= MAX_NESTING, Unsupported, "{}", depends_on_values());
        builder.budget().charge(16 * count, 64 * count)?;
        let mut selector = builder.reshape(selector, &[])?;
        if is_condition {
            selector = builder.cast(selector, DType::Bool)?;
        }
        let selector = builder.cast(selector, DType::I64)?;
        let side = |index: usize| {
            let mut is_taken = builder.binary(BinaryOp::Equal, selector, index as i64)?;
            if index + 1 == count {
                // The last side also takes every number that is out of range.
                let nearest = builder.clamp(selector, 0i64, index as i64)?;
                let is_in_range = builder.binary(BinaryOp::Equal, nearest, selector)?;
                let is_stray = builder.unary(UnaryOp::Not, is_in_range)?;
                is_taken = builder.binary(BinaryOp::Or, is_taken, is_stray)?;
            }
            if let Some(enclosing) = self.condition(outer) {
                is_taken = builder.binary(BinaryOp::And, is_taken, enclosing)?;
            }
            Ok(*self.numbers.entry((outer, is_taken)).or_insert_with(|| {
                self.sides.push((outer, is_taken));
                Side(Some(self.sides.len() as u32 - 1))
            }))
        };
        (0..count).map(side).collect()
    }

    /// A boolean scalar that is true when `side` is taken, or `None` at the top level.
    pub fn condition(&self, side: Side) -> Option<NodeId> {
        side.0.map(|index| self.sides[index as usize].1)
    }

    /// The side of a node that takes values from both `a` and `b`. One of them must enclose the other.
    pub fn inner(&self, a: Side, b: Side) -> Result<Side> {
        let common = self.common(a, b);
        ensure!(common == a || common == b, Unsupported, "{}", depends_on_values());
        Ok(if common == a { b } else { a })
    }

    /// The innermost side that encloses both `a` and `b`, which is where their values merge.
    pub fn common(&self, a: Side, b: Side) -> Side {
        self.nest(a).find(|&around_a| self.nest(b).any(|around_b| around_a == around_b)).unwrap_or_default()
    }

    /// Iterates over `side` and the sides that enclose it, from the inside out.
    fn nest(&self, side: Side) -> impl Iterator<Item = Side> {
        std::iter::successors(Some(side), |side| side.0.map(|index| self.sides[index as usize].0))
    }
}
