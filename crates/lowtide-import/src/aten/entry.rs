//! One row of the tables of PyTorch operators: its names, its signature, and the function that lowers it.
//!
//! There are four constructors, which differ in the strides that PyTorch gives the result. Strides never change a
//! value directly. They matter because they decide whether a later `reshape` or `contiguous` is a view or a copy, and
//! so which tensors an in-place write reaches.

use lowtide_error::Result;
use lowtide_ir::NodeId;

use super::call::Call;
use super::tensors::Value;

/// One overload of an operator. Entries that share a name are tried in order, and the first whose signature fits is
/// used.
pub(super) struct Entry {
    /// The operator's name and its aliases, separated by spaces. A name without a namespace is in `aten::`.
    pub names: &'static str,
    /// The parameters, in the notation of [`signature`](super::signature).
    pub signature: &'static str,
    pub lower: Lower,
}

pub(super) type LowerToNode = fn(&mut Call) -> Result<NodeId>;

/// The function that lowers an entry, tagged with the strides that PyTorch gives its result.
#[derive(Clone, Copy)]
pub(super) enum Lower {
    /// The result is a new tensor whose axes are ordered in memory like its operands'.
    Pointwise(LowerToNode),
    /// The result is a new tensor, which is contiguous if all operands are.
    OutOfPlace(LowerToNode),
    /// The result is a new tensor, which is always contiguous.
    Contiguous(LowerToNode),
    /// The function wraps its own result, which may be a view, several tensors or a plain value.
    General(fn(&mut Call) -> Result<Value>),
}

/// An elementwise operator, such as `add` or `relu`.
pub(super) const fn pointwise(names: &'static str, signature: &'static str, lower: LowerToNode) -> Entry {
    Entry { names, signature, lower: Lower::Pointwise(lower) }
}

/// An operator that returns one new tensor, such as `cat` or `conv2d`. This is the safe choice when in doubt.
pub(super) const fn out_of_place(names: &'static str, signature: &'static str, lower: LowerToNode) -> Entry {
    Entry { names, signature, lower: Lower::OutOfPlace(lower) }
}

/// An operator whose result is contiguous whatever the strides of its operands, such as `sum` or `zeros`.
pub(super) const fn contiguous(names: &'static str, signature: &'static str, lower: LowerToNode) -> Entry {
    Entry { names, signature, lower: Lower::Contiguous(lower) }
}

/// An operator that returns a view, several tensors or a plain value, such as `transpose`, `topk` or `size`.
pub(super) const fn general(
    names: &'static str,
    signature: &'static str,
    lower: fn(&mut Call) -> Result<Value>,
) -> Entry {
    Entry { names, signature, lower: Lower::General(lower) }
}
