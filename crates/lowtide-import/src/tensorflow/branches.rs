//! The sides of branches that shapes cannot decide.
//!
//! Their results cannot be used, but the checks in them must run: `tf.debugging.assert_*` puts its `Assert` in such a
//! branch. So every side is traced, and a check there passes unless the side's condition is true.

use std::collections::HashMap;

use lowtide_error::{Result, ensure};
use lowtide_ir::{BinaryOp, Builder, DType, NodeId, UnaryOp};

use super::MAX_NESTING;
use super::value::depends_on_values;

/// The innermost undecided side that a node lies in, if any.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Side(Option<u32>);

#[derive(Default)]
pub(super) struct Branches {
    /// For each side, the one around it, and a scalar that is true when both are taken.
    sides: Vec<(Side, NodeId)>,
    /// TensorFlow 1 has a `Switch` for each value that enters a branch, and they must all lead to the same sides.
    numbers: HashMap<(Side, NodeId), Side>,
}

impl Branches {
    /// The `count` sides that `selector` chooses among. A condition chooses the second of two when it is true.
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

    /// A scalar that is true when `side` is taken, unless it always is.
    pub fn condition(&self, side: Side) -> Option<NodeId> {
        side.0.map(|index| self.sides[index as usize].1)
    }

    /// The side of a node that needs values from both. One must lie inside the other.
    pub fn inner(&self, a: Side, b: Side) -> Result<Side> {
        let common = self.common(a, b);
        ensure!(common == a || common == b, Unsupported, "{}", depends_on_values());
        Ok(if common == a { b } else { a })
    }

    /// The innermost side around both, where their values merge.
    pub fn common(&self, a: Side, b: Side) -> Side {
        self.nest(a).find(|&around_a| self.nest(b).any(|around_b| around_a == around_b)).unwrap_or_default()
    }

    /// `side`, and those around it from the inside out.
    fn nest(&self, side: Side) -> impl Iterator<Item = Side> {
        std::iter::successors(Some(side), |side| side.0.map(|index| self.sides[index as usize].0))
    }
}
