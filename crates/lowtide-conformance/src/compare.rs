//! Decides whether a back end's result is close enough to the reference evaluator's.
//!
//! Each float may differ by `tolerance * (|expected| + floor)`. The tolerance follows from the element type and the
//! plan's precision, and the floor from the case's [`Bound`]. For sums, the L2 error of the whole tensor is limited
//! too. NaN and infinities must match exactly.

use lowtide_compile::Precision;
use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Array, DType};

/// Chooses the floor of the error bound for floats. Integers and bools must always be exact.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Bound {
    /// Each element is computed independently, and the floor is this constant.
    Pointwise(f64),
    /// The elements are sums whose terms may cancel, so the floor is the tensor's root mean square.
    Summed,
    /// The graph has many layers of values near 1. Errors accumulate and whole tensors may cancel, so the floor is at
    /// least 1 and the tolerance is wider.
    Deep,
}

/// In a tensor with fewer elements than this, the root mean square says little about the size of the terms.
const FEW_ELEMENTS: usize = 16;

/// A single element of a sum may have this many times the error that the tensor may have on average.
const ELEMENT_SLACK: f64 = 8.0;

pub(crate) fn compare(actual: &Array, expected: &Array, bound: Bound, precision: Precision) -> Result<()> {
    if !expected.dtype().is_float() {
        let is_bool = expected.dtype() == DType::Bool;
        return first_difference(actual, expected, |at| {
            actual.get(at) == expected.get(at) && (!is_bool || actual.bytes()[at] <= 1)
        });
    }
    let (got, wanted) = (actual.to_f64s(), expected.to_f64s());
    let finite = || got.iter().zip(&wanted).filter(|(_, wanted)| wanted.is_finite());
    let root_mean = |total: f64| (total / finite().count().max(1) as f64).sqrt();
    let typical = root_mean(finite().map(|(_, wanted)| wanted * wanted).sum());
    let tolerance = tolerance(expected.dtype(), bound, precision);
    let (floor, slack) = match bound {
        Bound::Pointwise(floor) => (floor, 1.0),
        Bound::Summed if wanted.len() >= FEW_ELEMENTS => (typical, ELEMENT_SLACK),
        Bound::Summed | Bound::Deep => (typical.max(1.0), ELEMENT_SLACK),
    };
    first_difference(actual, expected, |at| match (got[at], wanted[at]) {
        (got, wanted) if wanted.is_nan() => got.is_nan(),
        (got, wanted) if wanted.is_infinite() => got == wanted,
        (got, wanted) => (got - wanted).abs() <= slack * tolerance * (wanted.abs() + floor),
    })?;
    let error = root_mean(finite().map(|(got, wanted)| (got - wanted).powi(2)).sum());
    ensure!(
        matches!(bound, Bound::Pointwise(_)) || error <= tolerance * floor,
        Internal,
        "the relative L2 error is {:.1e}, over the bound of {tolerance:.0e}",
        error / floor
    );
    Ok(())
}

fn tolerance(dtype: DType, bound: Bound, precision: Precision) -> f64 {
    let of_storage: f64 = match dtype {
        DType::F16 => 2e-3,
        DType::BF16 => 1.6e-2,
        DType::F64 => return 1e-12,
        _ => 1e-5,
    };
    let of_arithmetic = match (precision, bound) {
        (Precision::F32, _) | (Precision::Tf32, Bound::Pointwise(_)) => 0.0,
        (Precision::Tf32, _) => 1.5e-3,
        (Precision::F16, _) => 2e-3,
    };
    of_storage.max(of_arithmetic) * if bound == Bound::Deep { 3.0 } else { 1.0 }
}

fn first_difference(actual: &Array, expected: &Array, agrees: impl Fn(usize) -> bool) -> Result<()> {
    let total = expected.ty().elements();
    let mut wrong = (0..total).filter(|&at| !agrees(at));
    let Some(first) = wrong.next() else { return Ok(()) };
    let (mut index, mut rest) = (expected.shape().to_vec(), first);
    for size in index.iter_mut().rev() {
        (*size, rest) = (rest % *size, rest / *size);
    }
    let size = actual.dtype().size();
    bail!(
        Internal,
        "{} of {total} elements are wrong; the first, at {index:?}, is {:?} (bytes {:02x?}) and should be {:?}",
        wrong.count() + 1,
        actual.get(first),
        &actual.bytes()[first * size..][..size],
        expected.get(first)
    )
}
