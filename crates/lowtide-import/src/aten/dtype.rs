//! PyTorch's element types: their numeric codes, and the rules that promote two of them to a common type.

use lowtide_error::{Result, bail};
use lowtide_ir::DType;

use super::refusal::EXPORT_UNQUANTISED;

/// The values of `c10::ScalarType` that lowtide has a type for.
const CODES: [(i64, DType); 12] = {
    use DType::*;
    [
        (0, U8),
        (1, I8),
        (2, I16),
        (3, I32),
        (4, I64),
        (5, F16),
        (6, F32),
        (7, F64),
        (11, Bool),
        (15, BF16),
        (27, U16),
        (28, U32),
    ]
};

pub(crate) fn dtype_from_code(code: i64) -> Result<DType> {
    match (CODES.iter().find(|(known, _)| *known == code), code) {
        (Some((_, dtype)), _) => Ok(*dtype),
        (_, 8..=10) => bail!(Unsupported, "the model uses complex numbers. Express them as pairs of real tensors"),
        (_, 12..=14 | 16 | 17) => bail!(Unsupported, "the model is quantised. {EXPORT_UNQUANTISED}"),
        _ => bail!(Unsupported, "the model uses PyTorch's element type {code}. Convert it to float32 before export"),
    }
}

pub(crate) fn dtype_code(dtype: DType) -> i64 {
    CODES.iter().find(|(_, known)| *known == dtype).map_or(-1, |(code, _)| *code)
}

/// The category of a type for promotion: 0 for bool, 1 for integers and 2 for floats.
pub(super) fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

/// The common type of two tensors, as `torch.promote_types` gives it.
pub(super) fn promote(a: DType, b: DType) -> DType {
    match (a, b) {
        (DType::U8, DType::I8) | (DType::I8, DType::U8) => DType::I16,
        (DType::F16, DType::BF16) | (DType::BF16, DType::F16) => DType::F32,
        _ => std::cmp::max_by_key(a, b, |&dtype| (category(dtype), dtype.size())),
    }
}

/// An operand's priority in type promotion, from highest to lowest.
#[derive(Clone, Copy)]
pub(super) enum Priority {
    Dimensioned,
    ZeroDimensional,
    Number,
}

/// The common type of the operands, as `torch.result_type` gives it. An operand of lower priority counts only if its
/// category is higher, so an f16 tensor times a Python float stays f16.
pub(super) fn result_type(operands: impl IntoIterator<Item = (Priority, DType)>) -> DType {
    let mut by_priority = [None; 3];
    for (priority, dtype) in operands {
        let so_far = &mut by_priority[priority as usize];
        *so_far = Some(so_far.map_or(dtype, |other| promote(other, dtype)));
    }
    let stronger = |high, low| if category(low) > category(high) { low } else { high };
    by_priority.into_iter().flatten().reduce(stronger).unwrap_or(DType::F32)
}

/// The result type of an operator such as `sqrt`, which turns integers into f32.
pub(super) fn floating(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}
