//! Conditions on values that fail a call.

use lowtide_error::{Result, ensure};

use crate::{BinaryOp, Builder, DType, NodeId, Op, Scalar};

impl Builder {
    /// Fails the call with `message` unless every element of `holds` is true, whether or not any output depends on it.
    pub fn check(&mut self, holds: NodeId, message: &str) -> Result<()> {
        ensure!(self.dtype(holds) == DType::Bool, Input, "a condition must be bool, not {}", self.dtype(holds));
        // Tracing reads no weights, so a condition on them waits for the call.
        if self.node(holds).constant.as_ref().is_some_and(|constant| !constant.reads_storage()) {
            let is_met = self.value(holds)?.is_some_and(|values| values.iter().all(Scalar::to_bool));
            ensure!(is_met, Input, "{message}");
            return Ok(());
        }
        self.budget().charge(message.len() / 16, message.len())?;
        self.push(Op::Check { message: message.into() }, &[holds], DType::Bool, self.shape(holds).to_vec()).map(drop)
    }

    pub fn node_count(&self) -> usize {
        self.graph.node_count()
    }

    /// Whether any node after the first `count` can fail a call. Such nodes must not run in a branch that may not be
    /// taken, since its condition may be there to guard them.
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
