//! Lowers `bucketize`, `searchsorted` and `isin`, by comparing each value with all candidates.

use lowtide_error::{Result, ensure};
use lowtide_ir::{BinaryOp, DType, NodeId, ReduceOp, UnaryOp};

use crate::aten::call::Call;
use crate::aten::entry::{Entry, contiguous};

pub(super) const OPERATORS: &[Entry] = &[
    contiguous("bucketize", "self boundaries out_int32=False right=False", count_boundaries_below),
    contiguous("searchsorted", "boundaries self out_int32=False right=False side=None", count_boundaries_below),
    contiguous("isin", "elements test_elements assume_unique=False invert=False", |c| {
        let dtype = c.promoted(&["elements", "test_elements"]);
        let (x, set, invert) = (c.operand("elements", dtype)?, c.operand("test_elements", dtype)?, c.flag("invert")?);
        let b = c.builder();
        let last = b.rank(x);
        let (x, set) = (b.unsqueeze(x, last)?, b.reshape(set, &[b.ty(set).elements()])?);
        let equal = b.binary(BinaryOp::Equal, x, set)?;
        let found = b.reduce(ReduceOp::Max, equal, &[last], false)?;
        if invert { b.unary(UnaryOp::Not, found) } else { Ok(found) }
    }),
];

fn count_boundaries_below(c: &mut Call) -> Result<NodeId> {
    let dtype = c.promoted(&["self", "boundaries"]);
    let (x, mut boundaries) = (c.operand("self", dtype)?, c.operand("boundaries", dtype)?);
    let counts_equal = c.flag("right")? || c.text("side")? == "right";
    let result = if c.flag("out_int32")? { DType::I32 } else { DType::I64 };
    let b = c.builder();
    let last = b.rank(x);
    if b.rank(boundaries) != 1 {
        ensure!(b.rank(boundaries) == last && last > 0, Input, "{} does not suit {}", b.ty(boundaries), b.ty(x));
        boundaries = b.unsqueeze(boundaries, last - 1)?;
    }
    let x = b.unsqueeze(x, last)?;
    // The comparison is made the other way round and negated, so that NaN sorts after every boundary.
    let is_above = b.binary(if counts_equal { BinaryOp::Less } else { BinaryOp::LessEqual }, x, boundaries)?;
    let is_below = b.unary(UnaryOp::Not, is_above)?;
    let ones = b.cast(is_below, result)?;
    b.reduce(ReduceOp::Sum, ones, &[last], false)
}
