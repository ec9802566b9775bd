//! Prints a graph as text, for debugging and for snapshot tests of the compiler's passes.
//!
//! Each line gives a node's number, its type, its operator with the operands and attributes, and the layer of the source
//! model that it came from:
//!
//! ```text
//! %0: 1x3x8x8:f32 = Input(0) from "image"
//! %1: 4x3x3x3:f32 = Constant stored from "stem"
//! %2: 1x4x4x4:f32 = Conv(%0, %1) window=3x3 stride=2x2 padding=[[1, 1], [1, 1]] from "stem"
//! return %2
//! ```
//!
//! Layer names and messages come from the model file, so they are quoted and escaped. They cannot start a new line or
//! send control sequences to a terminal.

use std::fmt::{self, Display, Formatter};

use crate::graph::{Graph, Node, NodeId};
use crate::layout::Layout;
use crate::op::{Attention, Op, Span, Summation, Window};
use crate::types::{Scalar, ShapeText};

/// Lists the inputs and the nodes that a call needs. Nodes that a pass has replaced are left out, so the numbers may
/// have gaps.
impl Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let needed = self.needed(|_| false);
        for id in self.ids().filter(|&id| needed[id.index()] || matches!(self[id].op, Op::Input(_))) {
            writeln!(f, "{id}: {}", self[id])?;
        }
        write!(f, "return {}", list(self.outputs()))
    }
}

impl Display for NodeId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.index())
    }
}

impl Display for Node {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} = ", self.ty)?;
        write_operation(f, &self.op, &list(&self.operands))?;
        match self.constant.as_ref().map(|constant| (constant.splat(), constant.reads_storage())) {
            Some((Some(value), _)) => write!(f, " value={value}")?,
            Some((None, true)) => f.write_str(" stored")?,
            Some((None, false)) => f.write_str(" table")?,
            None => {}
        }
        if self.origin.is_empty() { Ok(()) } else { write!(f, " from {:?}", self.origin) }
    }
}

fn list(ids: &[NodeId]) -> String {
    ids.iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ")
}

fn write_operation(f: &mut Formatter<'_>, op: &Op, operands: &str) -> fmt::Result {
    let flag = |is_set: bool, text: &'static str| if is_set { text } else { "" };
    let grouped = |groups: usize| if groups > 1 { format!(" groups={groups}") } else { String::new() };
    let exact = |summation: Summation| flag(summation == Summation::Exact, " exact");
    match op {
        Op::Input(index) => write!(f, "Input({index})"),
        Op::Constant => f.write_str("Constant"),
        Op::Unary(op) => write!(f, "{op:?}({operands})"),
        Op::Binary(op) => write!(f, "{op:?}({operands})"),
        Op::Select | Op::Cast | Op::Reshape | Op::Broadcast => write!(f, "{op:?}({operands})"),
        Op::Check { message } => write!(f, "Check({operands}) message={message:?}"),
        Op::Permute(axes) => write!(f, "Permute({operands}) axes={axes:?}"),
        Op::Slice { axis, span } => write!(f, "Slice({operands}) axis={axis} {span}"),
        Op::Concat { axis } => write!(f, "Concat({operands}) axis={axis}"),
        Op::Pad { amounts, value } => write!(f, "Pad({operands}) amounts={amounts:?} fill={value}"),
        Op::Update { spans } => {
            write!(f, "Update({operands})")?;
            spans.iter().try_for_each(|span| write!(f, " [{span}]"))
        }
        Op::Gather { axis, from_end } => write!(f, "Gather({operands}) axis={axis}{}", flag(*from_end, " from_end")),
        Op::Reduce { op, axes } => write!(f, "Reduce{op:?}({operands}) axes={axes:?}"),
        Op::CumSum { axis } => write!(f, "CumSum({operands}) axis={axis}"),
        Op::Conv { window, groups, summation } => {
            write!(f, "Conv({operands}) {}{}{}", WindowText(window), grouped(*groups), exact(*summation))
        }
        Op::ConvTranspose { window, groups } => {
            write!(f, "ConvTranspose({operands}) {}{}", WindowText(window), grouped(*groups))
        }
        Op::MatMul(summation) => write!(f, "MatMul({operands}){}", exact(*summation)),
        Op::Pool { window, kind } => write!(f, "Pool({operands}) {kind:?} {}", WindowText(window)),
        Op::Resample { axis } => write!(f, "Resample({operands}) axis={axis}"),
        Op::Softmax { axis, log } => write!(f, "Softmax({operands}) axis={axis}{}", flag(*log, " log")),
        Op::Normalize { axis, epsilon, centered } => {
            write!(f, "Normalize({operands}) axis={axis} epsilon={:?}{}", epsilon.0, flag(*centered, " centered"))
        }
        Op::Attention(options) => write!(f, "Attention({operands}) {options}"),
    }
}

impl Display for Attention {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "scale={:?}", self.scale.0)?;
        let flags = [(self.causal, " causal"), (self.zero_masked_rows, " zero_masked_rows")];
        flags.into_iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, text)| f.write_str(text))
    }
}

impl Display for Span {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "start={} len={}", self.start, self.len)?;
        if self.step == 1 { Ok(()) } else { write!(f, " step={}", self.step) }
    }
}

impl Display for Scalar {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            // Most floats were widened from f32, and read better without the digits that widening adds.
            Self::Float(value) if f64::from(value as f32) == value => write!(f, "{:?}", value as f32),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// Prints the shape, then the strides unless they are row-major, then the offset unless it is zero.
impl Display for Layout {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}", ShapeText(&self.shape))?;
        if !self.is_contiguous() {
            write!(f, " strides={:?}", self.strides)?;
        }
        if self.offset == 0 { Ok(()) } else { write!(f, " offset={}", self.offset) }
    }
}

/// Prints a window's size, and its stride, dilation and padding where they are not the defaults.
pub struct WindowText<'a>(pub &'a Window);

impl Display for WindowText<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [height, width] = self.0;
        write!(f, "window={}x{}", height.size, width.size)?;
        for (name, sizes) in
            [("stride", [height.stride, width.stride]), ("dilation", [height.dilation, width.dilation])]
        {
            if sizes != [1, 1] {
                write!(f, " {name}={}", ShapeText(&sizes))?;
            }
        }
        let padding = [height.padding, width.padding];
        if padding == [[0; 2]; 2] { Ok(()) } else { write!(f, " padding={padding:?}") }
    }
}
