//! The closed set of operators that graphs are made of.
//!
//! Every operator has one result, whose type is stored in its node. Operands must already agree in element type. Type
//! promotion is left to the importers, because each framework has its own rules for it.

use std::sync::Arc;

use lowtide_error::{Result, ensure};

use crate::types::{DType, Scalar};

/// An operator with its attributes. Where there are several operands, the description lists them in order.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Op {
    /// The graph's input with this index.
    Input(usize),
    /// A tensor whose value is the node's [`Constant`](crate::Constant).
    Constant,

    // Elementwise operators. Their operands broadcast by NumPy's rule, and each result is rounded or wrapped to its
    // element type.
    /// Applies a function to each element.
    Unary(UnaryOp),
    /// Applies a function to each pair of elements.
    Binary(BinaryOp),
    /// Takes `(condition, if true, if false)`, and chooses each element.
    Select,
    /// Converts to the result's element type, by the rules of [`Scalar::cast`].
    Cast,
    /// Returns its bool operand unchanged, and fails the call with `message` if any element is false. It runs even if
    /// nothing reads its result.
    Check { message: Arc<str> },

    // Views, which only change how elements are indexed.
    /// Gives the operand the result's shape, preserving the row-major order.
    Reshape,
    /// Broadcasts the operand to the result's shape.
    Broadcast,
    /// Reorders the axes, so that axis `i` of the result is axis `axes[i]` of the operand.
    Permute(Vec<usize>),
    /// Selects the indices of `span` along `axis`.
    Slice { axis: usize, span: Span },

    // Operators that copy elements.
    /// Joins any number of operands along `axis`.
    Concat { axis: usize },
    /// Surrounds the operand with `value`. `amounts` gives the number of elements before and after, for each axis.
    Pad { amounts: Vec<[usize; 2]>, value: Scalar },
    /// Takes `(base, patch)`, and returns `base` with the region that `spans` select, one span for each axis, replaced
    /// by `patch`.
    Update { spans: Vec<Span> },
    /// Takes `(data, indices)`, and looks up the indices along `axis`, whose place in the result is taken by the shape
    /// of `indices`. An index out of range fails the call. Negative indices count from the end only with `from_end`.
    Gather { axis: usize, from_end: bool },

    /// Reduces over `axes`, which are in ascending order and remain with size 1.
    Reduce { op: ReduceOp, axes: Vec<usize> },
    /// Computes the inclusive running sum along `axis`.
    CumSum { axis: usize },

    // Layers that have kernels of their own. They compute in f32 only.
    /// Takes `(input [N, C, H, W], weights [O, C / groups, KH, KW])`, and computes a convolution with zero padding.
    Conv { window: Window, groups: usize, summation: Summation },
    /// Takes `(input [N, C, H, W], weights [O, C / groups, KH, KW])`, and computes a transposed convolution. Input
    /// pixel `i` contributes to output pixel `i * stride + tap * dilation - padding before`. The result's shape
    /// determines where the output ends.
    ConvTranspose { window: Window, groups: usize },
    /// Takes `([.., M, K], [.., K, N])`, and multiplies the matrices. Leading axes broadcast.
    MatMul(Summation),
    /// Pools over the last two axes of `[N, C, H, W]`. The result's shape gives the number of windows, so the last
    /// window may extend past the padding.
    Pool { window: Window, kind: PoolKind },
    /// Takes `(input, indices [L, taps] of i32, weights [L, taps])`. Along `axis`, element `i` of the result is
    /// `Σ input[indices[i, t]] * weights[i, t]`, where terms with a zero weight are skipped.
    ///
    /// The indices are constant and in range, and the input may also be u8 or u16. Linear and cubic resizing and
    /// adaptive average pooling use one of these for each axis.
    Resample { axis: usize },
    /// Computes the softmax along `axis`, or its logarithm if `log` is set.
    Softmax { axis: usize, log: bool },
    /// Computes `(x - mean) / sqrt(variance + epsilon)` along `axis` if `centered`, and `x / sqrt(mean(x²) + epsilon)`
    /// otherwise.
    Normalize { axis: usize, epsilon: Real, centered: bool },
    /// Takes `(query [B, H, Q, D], key [B, H, K, D], value [B, H, K, E])` and an optional bias that broadcasts to
    /// `[B, H, Q, K]`. It computes `softmax(query · keyᵀ * scale + bias) · value`.
    Attention(Attention),
}

impl Op {
    /// Returns whether each element of the result depends only on the corresponding elements of the operands.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast | Self::Check { .. })
    }

    /// Returns whether this is an [`Op::Check`].
    pub fn is_check(&self) -> bool {
        matches!(self, Self::Check { .. })
    }

    /// Returns whether this is a convolution or matrix product with [`Summation::Exact`].
    pub fn has_exact_sums(&self) -> bool {
        matches!(self, Self::Conv { summation: Summation::Exact, .. } | Self::MatMul(Summation::Exact))
    }

    /// Returns whether the operator only changes how its operand's elements are indexed.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Broadcast | Self::Permute(_) | Self::Slice { .. })
    }
}

/// The accuracy that a convolution or a matrix product must give its sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Summation {
    /// The sums are as accurate as the plan's precision, and a back end may compute them by any method.
    Rounded,
    /// The sums are exact at every precision, provided that each has at most [`Summation::EXACT_TERMS`] products of
    /// integers from -255 to 255. Quantised operators need this.
    Exact,
}

impl Summation {
    /// The largest number of terms in an exact sum. The total then stays below 2^24, up to which f32 represents every
    /// integer, and the factors are exact in tf32 and f16.
    pub const EXACT_TERMS: usize = 256;
}

/// An `f32` attribute that can be hashed, by its bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Real(pub f32);

impl std::hash::Hash for Real {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// A selection of `len` indices along an axis: `start`, `start + step` and so on. The step may be negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    pub start: usize,
    pub len: usize,
    pub step: isize,
}

impl Span {
    /// Selects `len` consecutive indices from `start`.
    pub fn new(start: usize, len: usize) -> Self {
        Self { start, len, step: 1 }
    }

    /// Resolves Python's `start:end:step` on an axis of `size`. Negative bounds count from the end, and all bounds are
    /// clamped to the axis.
    pub fn python(size: usize, start: Option<i64>, end: Option<i64>, step: i64) -> Result<Self> {
        ensure!(step != 0, Input, "a slice has step 0");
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

/// The geometry of a convolution's or pooling's window along one axis. Each element of the window is called a *tap*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowAxis {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The number of padding elements before and after the input.
    pub padding: [usize; 2],
}

impl WindowAxis {
    /// A window of one element that visits every element.
    pub const POINT: Self = Self { size: 1, stride: 1, dilation: 1, padding: [0, 0] };

    /// Returns the number of input elements from the first tap to the last, inclusive.
    pub fn reach(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// Returns the input index that `tap` reads in the window at output `position`. It is out of range if it lies in
    /// the padding.
    pub fn source(&self, position: usize, tap: usize) -> isize {
        (position * self.stride + tap * self.dilation) as isize - self.padding[0] as isize
    }
}

/// A 2-D window, with the height first and the width second.
pub type Window = [WindowAxis; 2];

/// How pooling combines the elements of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolKind {
    /// Takes the maximum, ignoring the padding. NaN propagates, and a window with no input element gives negative
    /// infinity.
    Max,
    /// Takes the mean. The divisor is the number of taps inside the input, or inside the padded input with
    /// `count_padding`.
    Average { count_padding: bool },
}

/// The attributes of [`Op::Attention`].
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Attention {
    /// The factor that the products of queries and keys are multiplied by.
    pub scale: Real,
    /// If true, query `i` attends only to keys `0..=i`.
    pub causal: bool,
    /// If true, a query whose scores are all negative infinity gives zeros instead of NaN.
    pub zero_masked_rows: bool,
}

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    Sum,
    Mean,
    Product,
    /// The maximum. NaN propagates, and on bool it means "any".
    Max,
    /// The minimum. NaN propagates, and on bool it means "all".
    Min,
    /// The index of the first maximum along one axis, as i64. NaN counts as the maximum.
    ArgMax,
    /// The index of the first minimum along one axis, as i64. NaN counts as the minimum.
    ArgMin,
}

/// An elementwise function of one operand. NaN propagates through all of them, including `Relu` and the hard
/// activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    // These are defined on floats and integers.
    Neg,
    Abs,
    /// Gives -1, 0 or 1.
    Sign,
    Relu,
    /// Logical negation of bool, or bitwise negation of integers.
    Not,
    // The rest are defined on floats only.
    Floor,
    Ceil,
    Trunc,
    /// Rounds to the nearest integer, with ties to even.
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
    /// Computes `1 - erf(x)` without losing precision for large `x`.
    Erfc,
    Sigmoid,
    /// Computes `x * sigmoid(x)`.
    Silu,
    Gelu,
    GeluTanh,
    /// Computes `clamp(x / 6 + 1 / 2, 0, 1)`.
    HardSigmoid,
    /// Computes `x * hard_sigmoid(x)`.
    HardSwish,
}

impl UnaryOp {
    /// Every unary operator.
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

    /// Returns whether the operator is defined on `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Neg | Self::Abs | Self::Sign | Self::Relu => dtype != DType::Bool,
            Self::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }
}

/// An elementwise function of two operands, `a` and `b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    // These are defined on floats and integers. Integers wrap on overflow.
    Add,
    Sub,
    Mul,
    /// An integer quotient is truncated towards zero, and an integer divisor of zero fails the call.
    Div,
    /// The remainder has the sign of the dividend, like C's `fmod`. An integer divisor of zero fails the call.
    Rem,
    /// A negative integer exponent gives 0, unless the base is 1 or -1.
    Pow,
    // These are defined on floats only.
    Atan2,
    /// Gives `a` where it is positive, and `a * b` elsewhere.
    PRelu,
    // These are defined on every element type. NaN propagates through `Min` and `Max`, and comparisons give bool.
    Min,
    Max,
    Equal,
    Less,
    LessEqual,
    // These are logical on bool and bitwise on integers.
    And,
    Or,
    Xor,
}

impl BinaryOp {
    /// Every binary operator.
    pub const ALL: [Self; 16] = {
        use BinaryOp::*;
        [Add, Sub, Mul, Div, Rem, Pow, Atan2, PRelu, Min, Max, Equal, Less, LessEqual, And, Or, Xor]
    };

    /// Returns whether the operator is defined on `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem | Self::Pow => dtype != DType::Bool,
            Self::Atan2 | Self::PRelu => dtype.is_float(),
            Self::Min | Self::Max | Self::Equal | Self::Less | Self::LessEqual => true,
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
        }
    }

    /// Returns whether the result is bool whatever the operands are.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessEqual)
    }
}
