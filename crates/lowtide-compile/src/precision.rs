//! The precisions in which a plan can compute its products.

use std::fmt;

/// The arithmetic of convolutions and matrix products. Their sums are accumulated in f32 at every precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Everything is stored and computed in f32.
    F32,
    /// The factors of each product are rounded to a mantissa of 10 bits, so that tensor cores can multiply them.
    Tf32,
    /// Weights and intermediate tensors are stored as f16.
    F16,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["f32", "tf32", "f16"][*self as usize])
    }
}
