//! The closed operator set. Every operator has one result, whose type is kept beside it in the graph.
//!
//! Operands must already agree in element type: promotion belongs to the importers, since frameworks differ in it.

use std::sync::Arc;

use crate::Scalar;

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Op {
    /// The graph's input with this index.
    Input(usize),
    /// The node's [`Constant`](crate::Constant).
    Constant,

    // Elementwise. Operands broadcast by NumPy's rule, and every result is rounded or wrapped to its element type.
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// `(condition, if true, if false)`.
    Select,
    /// To the result's element type, as [`Scalar::cast`].
    Cast,
    /// Gives its operand, which is bool, and fails the call with `message` if any element is false. It runs although
    /// nothing reads it.
    Check {
        message: Arc<str>,
    },

    // Views.
    /// To the result's shape, in row-major order.
    Reshape,
    /// To the result's shape.
    Broadcast,
    /// Axis `i` of the result is axis `axes[i]` of the operand.
    Permute(Vec<usize>),
    Slice {
        axis: usize,
        span: Span,
    },

    // Movement.
    Concat {
        axis: usize,
    },
    /// Surrounds the operand with `value`: so many elements before and after, on each axis.
    Pad {
        amounts: Vec<[usize; 2]>,
        value: Scalar,
    },
    /// `(base, patch)`: `base` with the elements that `spans` select, one span for each axis, replaced by `patch`.
    Update {
        spans: Vec<Span>,
    },
    /// `(data, indices)`: the shape of `indices` takes the place of `axis`. An index out of range fails the call;
    /// negative ones count from the end only with `from_end`.
    Gather {
        axis: usize,
        from_end: bool,
    },

    /// Over ascending `axes`, which remain with size 1.
    Reduce {
        op: ReduceOp,
        axes: Vec<usize>,
    },
    /// Inclusive running sum.
    CumSum {
        axis: usize,
    },

    // Kept whole, and f32 only.
    /// `(input [N, C, H, W], weights [O, C / groups, KH, KW])`, with zero padding.
    Conv {
        window: Window,
        groups: usize,
        summation: Summation,
    },
    /// `(input [N, C, H, W], weights [O, C / groups, KH, KW])`: input pixel `i` adds to output pixel
    /// `i * stride + tap * dilation - padding before`. The result's shape says where the output ends.
    ConvTranspose {
        window: Window,
        groups: usize,
    },
    /// `([.., M, K], [.., K, N])`, with leading axes broadcast.
    MatMul(Summation),
    /// Over the last two axes of `[N, C, H, W]`. The result's shape gives the number of windows, so the last may
    /// reach past the padding.
    Pool {
        window: Window,
        kind: PoolKind,
    },
    /// `(input, indices [L, taps] of i32, weights [L, taps])`: along `axis`, element `i` is
    /// `Σ input[indices[i, t]] * weights[i, t]`, skipping zero weights. Indices are constant and in range. The input
    /// may also be u8 or u16. Every kind of resizing and adaptive pooling is one of these for each axis.
    Resample {
        axis: usize,
    },
    Softmax {
        axis: usize,
        log: bool,
    },
    /// Along `axis`: `(x - mean) / sqrt(variance + epsilon)`, or `x / sqrt(mean(x²) + epsilon)` unless `centered`.
    Normalize {
        axis: usize,
        epsilon: Real,
        centered: bool,
    },
    /// `(query [B, H, Q, D], key [B, H, K, D], value [B, H, K, E])`, and optionally a bias that broadcasts to
    /// `[B, H, Q, K]`: `softmax(query · keyᵀ * scale + bias) · value`.
    Attention(Attention),
}

impl Op {
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast | Self::Check { .. })
    }

    pub fn is_check(&self) -> bool {
        matches!(self, Self::Check { .. })
    }

    pub fn has_exact_sums(&self) -> bool {
        matches!(self, Self::Conv { summation: Summation::Exact, .. } | Self::MatMul(Summation::Exact))
    }

    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Broadcast | Self::Permute(_) | Self::Slice { .. })
    }
}

/// What a convolution or a matrix product promises about its sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Summation {
    /// They are as accurate as the plan's precision, by any method.
    Rounded,
    /// They are exact at every precision, given at most [`Summation::EXACT_TERMS`] products of integers from -255 to 255.
    Exact,
}

impl Summation {
    /// So many such products stay below 2^24, up to which f32 holds every integer. Their factors fit tf32 and f16.
    pub const EXACT_TERMS: usize = 256;
}

/// An `f32` attribute that can be hashed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Real(pub f32);

impl std::hash::Hash for Real {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// `len` indices along an axis: `start`, `start + step` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    pub start: usize,
    pub len: usize,
    pub step: isize,
}

impl Span {
    pub fn new(start: usize, len: usize) -> Self {
        Self { start, len, step: 1 }
    }

    /// Python's `start:end:step` on an axis of `size`: negative bounds count from the end, and all are clamped.
    pub fn python(size: usize, start: Option<i64>, end: Option<i64>, step: i64) -> lowtide_error::Result<Self> {
        lowtide_error::ensure!(step != 0, Input, "a slice has step 0");
        let size = size as i64;
        let (low, high) = if step > 0 { (0, size) } else { (-1, size - 1) };
        let clamp = |bound: i64| (if bound < 0 { bound + size } else { bound }).clamp(low, high);
        let start = start.map_or(if step > 0 { low } else { high }, clamp);
        let end = end.map_or(if step > 0 { high } else { low }, clamp);
        let len = (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        Ok(match len {
            0 => Self::new(0, 0),
            1 => Self::new(start as usize, 1),
            _ => Self { start: start as usize, len, step: step as isize },
        })
    }

    pub(crate) fn fits(self, size: usize) -> bool {
        let last = self.start as i128 + (self.len as i128 - 1) * self.step as i128;
        self.step != 0 && (self.len == 0 || (self.start < size && (0..size as i128).contains(&last)))
    }
}

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowAxis {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Before and after.
    pub padding: [usize; 2],
}

impl WindowAxis {
    /// A window of one element that visits every element.
    pub const POINT: Self = Self { size: 1, stride: 1, dilation: 1, padding: [0, 0] };

    /// From the first tap to the last, inclusive.
    pub fn reach(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// The input index that `tap` of window number `position` reads, which may lie in the padding.
    pub fn source(&self, position: usize, tap: usize) -> isize {
        (position * self.stride + tap * self.dilation) as isize - self.padding[0] as isize
    }
}

/// Height, then width.
pub type Window = [WindowAxis; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolKind {
    /// Ignores the padding. NaN wins; a window with no element gives negative infinity.
    Max,
    /// Divides by the number of taps inside the input, or with `count_padding` inside the padded input.
    Average { count_padding: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Attention {
    pub scale: Real,
    /// Query `i` sees keys `0..=i` only.
    pub causal: bool,
    /// A query whose scores are all negative infinity gives zeros, not NaN.
    pub zero_masked_rows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    Sum,
    Mean,
    Product,
    /// NaN wins. On bool, "any".
    Max,
    /// NaN wins. On bool, "all".
    Min,
    /// The first such index, as i64, along one axis. NaN wins.
    ArgMax,
    ArgMin,
}

/// NaN passes through all of these, `Relu` and the hard activations included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    // Floats and integers.
    Neg,
    Abs,
    /// -1, 0 or 1.
    Sign,
    Relu,
    /// Bool and integers: logical or bitwise.
    Not,
    // Floats only.
    Floor,
    Ceil,
    Trunc,
    /// Halves go to the even neighbour.
    Round,
    Sqrt,
    Rsqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
    /// `1 - erf(x)`, which does not cancel for large `x`.
    Erfc,
    Sigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    Gelu,
    GeluTanh,
    /// `clamp(x / 6 + 1 / 2, 0, 1)`.
    HardSigmoid,
    /// `x * hard_sigmoid(x)`.
    HardSwish,
}

impl UnaryOp {
    pub const ALL: [Self; 26] = {
        use UnaryOp::*;
        [
            Neg,
            Abs,
            Sign,
            Relu,
            Not,
            Floor,
            Ceil,
            Trunc,
            Round,
            Sqrt,
            Rsqrt,
            Exp,
            Expm1,
            Log,
            Log1p,
            Sin,
            Cos,
            Tanh,
            Erf,
            Erfc,
            Sigmoid,
            Silu,
            Gelu,
            GeluTanh,
            HardSigmoid,
            HardSwish,
        ]
    };

    pub fn accepts(self, dtype: crate::DType) -> bool {
        match self {
            Self::Neg | Self::Abs | Self::Sign | Self::Relu => dtype != crate::DType::Bool,
            Self::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    // Floats and integers. Integers wrap.
    Add,
    Sub,
    Mul,
    /// Integers are cut towards zero, and a zero divisor fails the call.
    Div,
    /// With the sign of the dividend, as C's `fmod`. A zero integer divisor fails the call.
    Rem,
    /// A negative integer exponent gives 0, unless the base is 1 or -1.
    Pow,
    // Floats only.
    Atan2,
    /// `a` where it is positive, and `a * b` elsewhere.
    PRelu,
    // Any element type. NaN wins in `Min` and `Max`. Comparisons give bool.
    Min,
    Max,
    Equal,
    Less,
    LessEqual,
    // Bool and integers: logical or bitwise.
    And,
    Or,
    Xor,
}

impl BinaryOp {
    pub const ALL: [Self; 16] = {
        use BinaryOp::*;
        [Add, Sub, Mul, Div, Rem, Pow, Atan2, PRelu, Min, Max, Equal, Less, LessEqual, And, Or, Xor]
    };

    pub fn accepts(self, dtype: crate::DType) -> bool {
        match self {
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem | Self::Pow => dtype != crate::DType::Bool,
            Self::Atan2 | Self::PRelu => dtype.is_float(),
            Self::Min | Self::Max | Self::Equal | Self::Less | Self::LessEqual => true,
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
        }
    }

    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessEqual)
    }
}
