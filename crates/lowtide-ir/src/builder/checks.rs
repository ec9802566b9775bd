//! Run-time assertions: nodes that fail a call when a condition on tensor values is false.

use lowtide_error::{Result, ensure};

use super::Builder;
use crate::graph::NodeId;
use crate::op::{BinaryOp, Op};
use crate::types::{DType, Scalar};

impl Builder {
    /// Makes the call fail with `message` unless every element of `holds` is true. The check runs even if no output
    /// depends on it.
    pub fn check(&mut self, holds: NodeId, message: &str) -> Result<()> {
        ensure!(self.dtype(holds) == DType::Bool, Input, "a condition must be bool, not {}", self.dtype(holds));
        // A constant condition is checked now, unless it depends on weights. Tracing never reads weights, so such a
        // condition is checked when the model is called.
        if self.node(holds).constant.as_ref().is_some_and(|constant| !constant.reads_storage()) {
            let is_met = self.value(holds)?.is_some_and(|values| values.iter().all(Scalar::to_bool));
            ensure!(is_met, Input, "{message}");
            return Ok(());
        }
        self.budget().charge(message.len() / 16, message.len())?;
        self.push(Op::Check { message: message.into() }, &[holds], DType::Bool, self.shape(holds).to_vec()).map(drop)
    }

    /// Returns the number of nodes that have been added so far.
    pub fn node_count(&self) -> usize {
        self.graph.node_count()
    }

    /// Returns whether any node after the first `count` can fail a call.
    ///
    /// An importer that computes both sides of a branch must not include such a node, because the branch's condition
    /// may exist precisely to keep it from running.
    pub fn may_fail_after(&self, count: usize) -> Result<bool> {
        for node in &self.graph.nodes[count..] {
            self.budget().spend(8)?;
            let is_safe = match node.op {
                Op::Check { .. } => false,
                _ if node.constant.is_some() => true,
                Op::Binary(BinaryOp::Div | BinaryOp::Rem) if node.ty.dtype.is_integer() => {
                    let divisor = self.node(node.operands[1]).constant.as_ref();
                    divisor.and_then(|divisor| divisor.splat()).is_some_and(Scalar::to_bool)
                }
                Op::Gather { axis, from_end } => {
                    let size = self.shape(node.operands[0])[axis] as i64;
                    let valid = if from_end { -size..size } else { 0..size };
                    self.value(node.operands[1])?.is_some_and(|all| all.iter().all(|at| valid.contains(&at.to_i64())))
                }
                _ => true,
            };
            if !is_safe {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
