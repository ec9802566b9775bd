//! The kernels, which are the units of work that a back end implements.
//!
//! Each kernel must compute what the reference evaluator computes for the operators that it came from. A back end may
//! rely on the following rules, and on what each field's description adds to them:
//!
//! - Every operand has at least one element.
//! - No element of the output is also an input, although the two may be interleaved in one buffer.
//! - Strides are arbitrary unless a field says otherwise. In inputs they may also be zero or negative.
//! - "Floats" are f32. If the plan's precision is `F16`, they may be any mix of f32 and f16. Arithmetic on them is in
//!   f32 or in the plan's precision.

use lowtide_ir::{Attention, BinaryOp, DType, Layout, PoolKind, ReduceOp, Scalar, Summation, UnaryOp, Window};

use crate::buffer::BufferId;

/// A strided view of a buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub buffer: BufferId,
    /// The type in which the elements are stored, which may be f16 for a tensor that is f32 in the graph.
    pub dtype: DType,
    pub layout: Layout,
}

/// The work of one step.
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    Map(Map),
    Conv(Conv),
    MatMul(MatMul),
    Pool(Pool),
    Reduce(Reduce),
    CumSum(CumSum),
    Rows(Rows),
    Gather(Gather),
    Resample(Resample),
    Attention(AttentionKernel),
}

/// A fused elementwise kernel. It also serves to copy, transpose and fill.
///
/// All operands have the same shape. Its axes have been merged where possible, and sorted so that the output's shortest
/// stride comes last.
#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    /// The operands that the code loads. There may be none, and there are at most [`Map::MAX_INPUTS`].
    pub inputs: Vec<Operand>,
    /// The instructions to run for each element, of which there are at most [`Map::MAX_INSTRUCTIONS`].
    ///
    /// Each produces one value, which later instructions refer to by its index, and the last value is stored to the
    /// output. A value has the same element type as the operand that it is loaded from or stored to, except that an f32
    /// value may be stored as f16.
    pub code: Vec<Instruction>,
    pub output: Operand,
}

impl Map {
    /// The most operands that one kernel loads.
    pub const MAX_INPUTS: usize = 12;
    /// The most instructions in one kernel.
    pub const MAX_INSTRUCTIONS: usize = 40;
}

/// One operation in the code of a [`Map`].
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Instruction {
    /// The type that the result is rounded or wrapped to.
    pub dtype: DType,
    pub action: Action,
}

/// What an instruction computes. Except in `Load`, each `usize` is the index of an earlier instruction.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Action {
    /// Loads an element of the input with this index.
    Load(usize),
    Literal(Scalar),
    Unary(UnaryOp, usize),
    Binary(BinaryOp, usize, usize),
    /// Takes a condition, the value if it is true, and the value if it is false.
    Select(usize, usize, usize),
    Cast(usize),
    /// Passes on a bool value, and fails the call if it is false.
    Check(usize),
}

/// A convolution of floats with constant weights.
///
/// A product with a constant matrix is also expressed as one, with a 1x1 window and its rows along `W`. A transposed
/// convolution is expressed as several, each of which writes a strided part of the output.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    /// The input, of shape `[N, H, W, groups * filter.inputs]`. The channel stride is 1 unless there is only one
    /// channel, and no other stride is negative.
    pub input: Operand,
    pub filter: FilterShape,
    /// The weight that holds the filter, as [`Target::pack_filter`](crate::Target::pack_filter) wrote it.
    pub packed: BufferId,
    /// The window's geometry. Taps outside the input read zero. Only the leading padding matters, because the output's
    /// shape says where the windows end.
    pub window: Window,
    /// The required accuracy. Exact sums are stored as f32, and rule out methods that transform the factors, such as
    /// Winograd's.
    pub summation: Summation,
    pub epilogue: Epilogue,
    /// The output, of shape `[N, OH, OW, groups * filter.outputs]`. Its strides follow the same rules as the input's.
    pub output: Operand,
    /// A convolution that is applied to the input first. It is set only if the target [asks for
    /// it](crate::Target::takes_expansion), and `input` then has the expansion's input channels.
    pub expansion: Option<Expansion>,
}

/// An ungrouped 1x1 convolution that is fused into the convolution after it, as in MobileNet's inverted residual
/// blocks. Its result is the largest tensor in such a block, and fusing it means that it is never stored whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expansion {
    pub filter: FilterShape,
    pub packed: BufferId,
    pub bias: Option<BufferId>,
    pub activation: Option<Activation>,
}

/// The shape of a filter. Packing may depend on nothing else, because the plans for all input shapes share one packed
/// copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FilterShape {
    pub groups: usize,
    /// The number of output channels in each group.
    pub outputs: usize,
    /// The number of input channels in each group.
    pub inputs: usize,
    pub height: usize,
    pub width: usize,
}

impl FilterShape {
    /// Returns the number of rows in the filter, which has one for each output channel of each group.
    pub fn rows(&self) -> usize {
        self.groups * self.outputs
    }

    /// Returns the number of weights in one row.
    pub fn row_len(&self) -> usize {
        self.inputs * self.height * self.width
    }
}

/// What a convolution does to each sum before storing it: `activation(sum + bias + residual)`, or
/// `activation(sum + bias) + residual` if `activate_first` is set.
///
/// The bias and a PReLU's slopes are *vectors*. A vector is a weight of f32 with one element for each output channel,
/// followed by zeros up to a multiple of 64 elements, so that kernels can load whole registers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Epilogue {
    pub bias: Option<BufferId>,
    /// Floats with the output's shape. Their strides follow the same rules as those of [`Conv::input`].
    pub residual: Option<Operand>,
    pub activation: Option<Activation>,
    pub activate_first: bool,
}

/// An activation in an epilogue. Each computes the same as the IR's operator of that name, and propagates NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// Clamps to a lower and an upper bound, either of which may be infinite. ReLU is `Clamp(0, ∞)`.
    Clamp(f32, f32),
    /// Multiplies values that are not positive by their channel's slope, from this vector.
    PRelu(BufferId),
    Sigmoid,
    Tanh,
    Silu,
    Gelu,
    GeluTanh,
    HardSigmoid,
    HardSwish,
}

/// A batched matrix product of floats, for operands that cannot be packed ahead of time.
#[derive(Clone, Debug, PartialEq)]
pub struct MatMul {
    /// The left matrices, of shape `[B1, B2, M, K]`.
    pub left: Operand,
    /// The right matrices, of shape `[B1, B2, K, N]`.
    pub right: Operand,
    /// The contiguous output, of shape `[B1, B2, M, N]`.
    pub output: Operand,
}

/// Pooling of floats. Both operands have shape `[N, H, W, C]`, and their strides follow the same rules as those of
/// [`Conv::input`].
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub input: Operand,
    pub kind: PoolKind,
    pub window: Window,
    pub output: Operand,
}

/// A reduction over the middle axis of `[outer, count, inner]`, for any element type. Floats are summed in f64, so that
/// the mean of equal values is exactly that value.
#[derive(Clone, Debug, PartialEq)]
pub struct Reduce {
    pub op: ReduceOp,
    /// The contiguous input.
    pub input: Operand,
    /// The contiguous output, of shape `[outer, 1, inner]`.
    pub output: Operand,
}

/// A running sum along the middle axis of `[outer, count, inner]`, for any element type except bool. Both operands are
/// contiguous.
#[derive(Clone, Debug, PartialEq)]
pub struct CumSum {
    pub input: Operand,
    pub output: Operand,
}

/// A softmax or normalisation of each row of `[rows, len]` floats. Both operands are contiguous.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    pub op: RowOp,
    pub input: Operand,
    pub output: Operand,
}

/// What a [`Rows`] kernel computes for each row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowOp {
    /// Computes the softmax, or its logarithm if `log` is set.
    Softmax { log: bool },
    /// Normalises the row, then multiplies by `scale` and adds `bias`. Those are vectors of `len` elements, padded as
    /// [`Epilogue`] describes.
    Normalize { epsilon: f32, centered: bool, scale: Option<BufferId>, bias: Option<BufferId> },
}

/// A table lookup: `output[o, i, n] = data[o, indices[i], n]`. All operands are contiguous. An index that is out of
/// range must read nothing, and fails the call.
#[derive(Clone, Debug, PartialEq)]
pub struct Gather {
    /// The table, of shape `[outer, size, inner]` and any element type.
    pub data: Operand,
    /// The indices, of shape `[count]` and type i32 or i64.
    pub indices: Operand,
    /// If true, indices from `-size` to -1 are valid, and count from the end.
    pub from_end: bool,
    /// The output, of shape `[outer, count, inner]` and the data's element type.
    pub output: Operand,
}

/// A weighted gather, for resizing: `output[a, b, i, n] = Σ input[a, b, indices[i, t], n] * weights[i, t]`. Terms with
/// a zero weight are skipped.
#[derive(Clone, Debug, PartialEq)]
pub struct Resample {
    /// Floats, u8 or u16 of shape `[A, B, size, inner]`. The last stride is 1 unless `inner` is 1.
    pub input: Operand,
    /// Contiguous i32 of shape `[len, taps]`, all of which are in range.
    pub indices: Operand,
    /// Contiguous f32 of shape `[len, taps]`.
    pub weights: Operand,
    /// Contiguous floats of shape `[A, B, len, inner]`.
    pub output: Operand,
}

/// Fused attention on floats, which never stores the whole score matrix. In every operand except the bias, the last
/// stride is 1 unless that axis has size 1, and no stride is negative.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionKernel {
    /// The queries, of shape `[B, H, Q, D]`.
    pub query: Operand,
    /// The keys, of shape `[B, H, K, D]`.
    pub key: Operand,
    /// The values, of shape `[B, H, K, E]`.
    pub value: Operand,
    /// A term of shape `[B, H, Q, K]` that is added to the scores. It often has zero strides, and may hold negative
    /// infinity.
    pub bias: Option<Operand>,
    pub options: Attention,
    /// The output, of shape `[B, H, Q, E]`.
    pub output: Operand,
}

impl AttentionKernel {
    /// The largest `D` and `E` that a back end must support. Wider heads are rewritten as separate products.
    pub const MAX_WIDTH: usize = 256;
}

impl Kernel {
    /// Returns the kernel's name in profiles and printed plans.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Map(map) if matches!(map.code[..], [Instruction { action: Action::Load(_), .. }]) => "copy",
            Self::Map(_) => "elementwise",
            Self::Conv(_) => "conv",
            Self::MatMul(_) => "matmul",
            Self::Pool(_) => "pool",
            Self::Reduce(_) => "reduce",
            Self::CumSum(_) => "cumsum",
            Self::Rows(Rows { op: RowOp::Softmax { .. }, .. }) => "softmax",
            Self::Rows(_) => "normalize",
            Self::Gather(_) => "gather",
            Self::Resample(_) => "resample",
            Self::Attention(_) => "attention",
        }
    }

    /// Returns the operand that the kernel writes.
    pub fn output(&self) -> &Operand {
        match self {
            Self::Map(Map { output, .. })
            | Self::Conv(Conv { output, .. })
            | Self::MatMul(MatMul { output, .. })
            | Self::Pool(Pool { output, .. })
            | Self::Reduce(Reduce { output, .. })
            | Self::CumSum(CumSum { output, .. })
            | Self::Rows(Rows { output, .. })
            | Self::Gather(Gather { output, .. })
            | Self::Resample(Resample { output, .. })
            | Self::Attention(AttentionKernel { output, .. }) => output,
        }
    }

    /// Returns the strided operands that the kernel reads. Packed filters and vectors have no layout, and are not
    /// included.
    pub fn inputs(&self) -> Vec<&Operand> {
        match self {
            Self::Map(map) => map.inputs.iter().collect(),
            Self::Conv(conv) => [&conv.input].into_iter().chain(&conv.epilogue.residual).collect(),
            Self::MatMul(product) => vec![&product.left, &product.right],
            Self::Pool(Pool { input, .. })
            | Self::Reduce(Reduce { input, .. })
            | Self::CumSum(CumSum { input, .. })
            | Self::Rows(Rows { input, .. }) => vec![input],
            Self::Gather(gather) => vec![&gather.data, &gather.indices],
            Self::Resample(resample) => vec![&resample.input, &resample.indices, &resample.weights],
            Self::Attention(kernel) => {
                [&kernel.query, &kernel.key, &kernel.value].into_iter().chain(&kernel.bias).collect()
            }
        }
    }

    /// Returns the number of floating-point operations in the kernel's products, counting two for each multiply-add.
    pub fn flops(&self) -> u64 {
        let terms = match self {
            Self::Conv(conv) => conv.filter.row_len(),
            Self::MatMul(product) => product.left.layout.shape[3],
            Self::Attention(kernel) => {
                let [keys, depth, width] =
                    [kernel.key.layout.shape[2], kernel.key.layout.shape[3], kernel.value.layout.shape[3]];
                keys * (depth + width) / width
            }
            _ => 0,
        };
        let expanding = match self {
            Self::Conv(Conv { input, expansion: Some(expansion), .. }) => {
                (2 * expansion.filter.outputs as u64).saturating_mul(input.layout.elements() as u64)
            }
            _ => 0,
        };
        (2 * terms as u64).saturating_mul(self.output().layout.elements() as u64).saturating_add(expanding)
    }
}
