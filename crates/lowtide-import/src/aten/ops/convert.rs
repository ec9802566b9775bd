//! Lowers copies, and changes of element type, device or memory format. Devices are ignored.
//!
//! These operators return their operand itself when nothing has to change. That decides whether a later in-place write
//! is seen through both tensors, so the lowerings follow PyTorch's choice.

use lowtide_error::{Result, ensure};
use lowtide_ir::{DType, Layout, NodeId, Op};

use crate::aten::call::Call;
use crate::aten::entry::{Entry, general, out_of_place};
use crate::aten::tensors::Value;

pub(super) const OPERATORS: &[Entry] = &[
    general("to", "self other:T non_blocking=False copy=False memory_format=None", |c| {
        convert(c, c.promoted(&["other"]))
    }),
    general("to", "self dtype:i non_blocking:b=False copy:b=False memory_format=None", to),
    general("to", "self device:s dtype:i=None non_blocking:b=False copy:b=False memory_format=None", to),
    general("to", "self non_blocking:b=False copy:b=False", to),
    general("to", "self .. non_blocking=False copy=False memory_format=None", to),
    general("_to_copy", "self .. non_blocking=False memory_format=None copy=True", to),
    general("clone lift_fresh_copy detach_copy alias_copy", "self memory_format=None copy=True", to),
    general("type_as", "self other", |c| convert(c, c.promoted(&["other"]))),
    general("_cast_Float", "self non_blocking=False", |c| convert(c, DType::F32)),
    general("_cast_Long", "self non_blocking=False", |c| convert(c, DType::I64)),
    general("contiguous", "self memory_format=0", to),
    general("cpu cuda lift_fresh resolve_conj resolve_neg conj real positive", "self", |c| Ok(c.value("self").clone())),
    general("requires_grad_", "self requires_grad=True", |c| Ok(c.value("self").clone())),
    general("detach alias prim::data", "self", |c| {
        let source = c.tensor("self")?;
        let axes = (0..c.tensors.shape(source).len()).collect();
        c.tensors.view(source, Op::Permute(axes), &[]).map(Value::Tensor)
    }),
    out_of_place("copy", "self src non_blocking=False", |c| {
        let target = c.tensor("self")?;
        let (source, shape) = (c.operand("src", c.tensors.dtype(target))?, c.tensors.shape(target).to_vec());
        broadcast_for_assignment(c, source, &shape)
    }),
];

/// Broadcasts `source` to `shape` as assignment does, which also allows it extra leading axes of size 1.
pub(super) fn broadcast_for_assignment(c: &mut Call, source: NodeId, shape: &[usize]) -> Result<NodeId> {
    let extra: Vec<usize> = (0..c.rank(source).saturating_sub(shape.len())).collect();
    let source = c.builder().squeeze(source, &extra)?;
    c.builder().broadcast(source, shape)
}

/// The order of axes in memory, outermost first, that the `memory_format` argument asks for. It is `None` if the
/// operand's order is to be preserved. The codes are 0 for contiguous, and 2 and 3 for channels last.
pub(super) fn requested_order(c: &mut Call, rank: usize) -> Result<Option<Vec<usize>>> {
    Ok(match c.optional("memory_format", Call::int)? {
        Some(0) => Some((0..rank).collect()),
        Some(format @ (2 | 3)) => {
            ensure!(rank as i64 == format + 2, Input, "a tensor with {rank} axes cannot have its channels last");
            Some([0].into_iter().chain(2..rank).chain([1]).collect())
        }
        _ => None,
    })
}

fn to(c: &mut Call) -> Result<Value> {
    let dtype = c.dtype_or(c.promoted(&["self"]))?;
    convert(c, dtype)
}

/// Returns the tensor itself if neither its type nor its memory format has to change, and otherwise a copy.
fn convert(c: &mut Call, dtype: DType) -> Result<Value> {
    let (source, y) = (c.tensor("self")?, c.operand("self", dtype)?);
    let shape = c.shape(y);
    let (order, layout) = (requested_order(c, shape.len())?, c.tensors.layout(source).cloned());
    let wanted =
        order.clone().or_else(|| layout.as_ref().map(Layout::order)).map(|order| Layout::ordered(&shape, &order));
    let may_stay = dtype == c.tensors.dtype(source) && !c.flag("copy")?;
    let is_in_order = match (order, layout) {
        (None, _) => Some(true),
        (Some(order), Some(layout)) if layout.permuted(&order).is_contiguous() => Some(true),
        // `contiguous` always copies here. `to` goes by PyTorch's guess at the tensor's format, so it may or may not
        // copy.
        (_, Some(_)) if c.name == "contiguous" => Some(false),
        _ => None,
    };
    Ok(Value::Tensor(match is_in_order {
        Some(true) if may_stay => source,
        None if may_stay => c.tensors.possible_alias(source, y, wanted),
        _ => c.tensors.create(y, wanted),
    }))
}
