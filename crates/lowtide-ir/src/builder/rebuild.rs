//! Copies a graph through a new builder, which is how a compiler pass transforms it.

use lowtide_error::Result;

use super::Builder;
use crate::graph::{Graph, NodeId};
use crate::op::Op;

impl Graph {
    /// Builds a new graph by calling `copy` for each input and each needed node, in order.
    ///
    /// `copy` receives the old node's id and the new ids of its operands, and returns the node that replaces it.
    pub fn rebuild(&self, mut copy: impl FnMut(&mut Builder, NodeId, Vec<NodeId>) -> Result<NodeId>) -> Result<Self> {
        let needed = self.needed(|_| false);
        let (mut builder, mut copies) = (Builder::within(self.workspace()), vec![None; self.nodes.len()]);
        let renamed =
            |ids: &[NodeId], copies: &[Option<NodeId>]| ids.iter().flat_map(|id| copies[id.index()]).collect();
        for id in self.ids().filter(|&id| needed[id.index()] || matches!(self[id].op, Op::Input(_))) {
            copies[id.index()] = Some(copy(&mut builder, id, renamed(&self[id].operands, &copies))?);
        }
        Ok(builder.finish(renamed(&self.outputs, &copies)))
    }
}
