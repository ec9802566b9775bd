//! The work that a back end is asked to do. Each kernel computes what the reference evaluator computes for the
//! operators that it came from.
//!
//! Every operand has at least one element, and no element of a kernel's output is also an input, though the two may
//! interleave in one buffer. Strides may be anything (zero
//! and negative too, in inputs) unless a field says otherwise. "Float" operands are f32, or f16 where the plan's
//! precision is `F16`, in any mix; arithmetic on them is f32 or that precision.

use lowtide_ir::{Attention, BinaryOp, DType, Layout, PoolKind, ReduceOp, Scalar, Summation, UnaryOp, Window};

use crate::BufferId;

/// A strided view of a buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub buffer: BufferId,
    /// How elements are stored.
    pub dtype: DType,
    pub layout: Layout,
}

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

/// Fused elementwise code. It also serves as copy, transpose and fill.
///
/// All operands have one shape. Its axes are merged where possible and sorted so that the last has the output's
/// shortest stride.
#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    /// At most [`Map::MAX_INPUTS`], and possibly none.
    pub inputs: Vec<Operand>,
    /// At most [`Map::MAX_INSTRUCTIONS`]. Each makes one value, which later ones name by its index. The last value is
    /// stored. A value is f32 where its operand stores floats as f16; otherwise their element types are equal.
    pub code: Vec<Instruction>,
    pub output: Operand,
}

impl Map {
    pub const MAX_INPUTS: usize = 12;
    pub const MAX_INSTRUCTIONS: usize = 40;
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Instruction {
    /// The value is rounded or wrapped to this type.
    pub dtype: DType,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Action {
    /// From the input with this index.
    Load(usize),
    Literal(Scalar),
    Unary(UnaryOp, usize),
    Binary(BinaryOp, usize, usize),
    /// Condition, if true, if false.
    Select(usize, usize, usize),
    Cast(usize),
    /// Gives this value, which is bool, and fails the call where it is false.
    Check(usize),
}

/// Convolution with constant weights, on floats. A product with a constant matrix is one too, with a 1x1 window and
/// its rows along `W`. A transposed convolution is several, each writing a strided part of the output.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    /// `[N, H, W, groups * filter.inputs]`. The channel stride is 1 (unless there is one channel); the others are not
    /// negative.
    pub input: Operand,
    pub filter: FilterShape,
    /// As [`Target::pack_filter`](crate::Target::pack_filter) wrote it.
    pub packed: BufferId,
    /// Taps outside the input are zero. Only the padding before matters: the output's shape gives the extent.
    pub window: Window,
    /// Exact sums are stored as f32, and rule out methods that transform the factors, such as Winograd's.
    pub summation: Summation,
    pub epilogue: Epilogue,
    /// `[N, OH, OW, groups * filter.outputs]`, with strides as the input's.
    pub output: Operand,
    /// Only for a target that [takes it](crate::Target::takes_expansion). The input then has its channels.
    pub expansion: Option<Expansion>,
}

/// A 1x1 convolution of one group that the input goes through first, as in a MobileNet's blocks. Its result is the
/// largest tensor there, and is never held whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expansion {
    pub filter: FilterShape,
    pub packed: BufferId,
    pub bias: Option<BufferId>,
    pub activation: Option<Activation>,
}

/// All that a filter's packing may depend on: it is shared by the plans for every input shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FilterShape {
    pub groups: usize,
    /// Output channels in each group.
    pub outputs: usize,
    /// Input channels in each group.
    pub inputs: usize,
    pub height: usize,
    pub width: usize,
}

impl FilterShape {
    /// One row for each output channel of each group.
    pub fn rows(&self) -> usize {
        self.groups * self.outputs
    }

    pub fn row_len(&self) -> usize {
        self.inputs * self.height * self.width
    }
}

/// `activation(sum + bias + residual)`, or `activation(sum + bias) + residual` if `activate_first`.
///
/// Vectors are buffers of f32 with one element for each output channel, followed by zeros up to a multiple of 64.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Epilogue {
    pub bias: Option<BufferId>,
    /// Floats of the output's shape, with strides as the input's.
    pub residual: Option<Operand>,
    pub activation: Option<Activation>,
    pub activate_first: bool,
}

/// As the operators of the same names. NaN passes through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// Either bound may be infinite. ReLU is `Clamp(0, ∞)`.
    Clamp(f32, f32),
    /// With a vector of slopes.
    PRelu(BufferId),
    Sigmoid,
    Tanh,
    Silu,
    Gelu,
    GeluTanh,
    HardSigmoid,
    HardSwish,
}

/// A batched product of floats, neither of them constant.
#[derive(Clone, Debug, PartialEq)]
pub struct MatMul {
    /// `[B1, B2, M, K]`.
    pub left: Operand,
    /// `[B1, B2, K, N]`.
    pub right: Operand,
    /// `[B1, B2, M, N]`, contiguous.
    pub output: Operand,
}

/// Pooling of floats. Operands are `[N, H, W, C]` with strides as [`Conv::input`].
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub input: Operand,
    pub kind: PoolKind,
    pub window: Window,
    pub output: Operand,
}

/// Reduces the middle axis of `[outer, count, inner]`, of any element type. Floats are summed in f64, so that the
/// mean of equal values is that value.
#[derive(Clone, Debug, PartialEq)]
pub struct Reduce {
    pub op: ReduceOp,
    /// Contiguous.
    pub input: Operand,
    /// `[outer, 1, inner]`, contiguous.
    pub output: Operand,
}

/// A running sum along the middle axis of `[outer, count, inner]`, of any type but bool. Operands are contiguous.
#[derive(Clone, Debug, PartialEq)]
pub struct CumSum {
    pub input: Operand,
    pub output: Operand,
}

/// Transforms each row of `[rows, len]` floats. Operands are contiguous.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    pub op: RowOp,
    pub input: Operand,
    pub output: Operand,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowOp {
    Softmax {
        log: bool,
    },
    /// Then `* scale + bias`, which are vectors of `len` elements as in [`Epilogue`].
    Normalize {
        epsilon: f32,
        centered: bool,
        scale: Option<BufferId>,
        bias: Option<BufferId>,
    },
}

/// `output[o, i, n] = data[o, indices[i], n]`. Operands are contiguous. An index out of range reads nothing, and fails
/// the call.
#[derive(Clone, Debug, PartialEq)]
pub struct Gather {
    /// `[outer, size, inner]`, of any element type.
    pub data: Operand,
    /// `[count]` of i32 or i64.
    pub indices: Operand,
    /// Indices from `-size` to -1 count from the end.
    pub from_end: bool,
    /// `[outer, count, inner]`, of the data's element type.
    pub output: Operand,
}

/// `output[a, b, i, n] = Σ input[a, b, indices[i, t], n] * weights[i, t]`, skipping zero weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Resample {
    /// `[A, B, size, inner]`, floats, u8 or u16. The last stride is 1 unless `inner` is 1.
    pub input: Operand,
    /// `[len, taps]` of i32, contiguous and in range.
    pub indices: Operand,
    /// `[len, taps]` of f32, contiguous.
    pub weights: Operand,
    /// `[A, B, len, inner]` floats, contiguous.
    pub output: Operand,
}

/// Attention on floats, which never stores its whole score matrix. All but the bias have a last stride of 1 (unless
/// that axis has size 1) and no negative stride.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionKernel {
    /// `[B, H, Q, D]`.
    pub query: Operand,
    /// `[B, H, K, D]`.
    pub key: Operand,
    /// `[B, H, K, E]`.
    pub value: Operand,
    /// `[B, H, Q, K]`, often with zero strides. It may hold negative infinity.
    pub bias: Option<Operand>,
    pub options: Attention,
    /// `[B, H, Q, E]`.
    pub output: Operand,
}

impl AttentionKernel {
    /// The most that `D` and `E` can be.
    pub const MAX_WIDTH: usize = 256;
}

impl Kernel {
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

    /// The strided operands that it reads. Packed filters and vectors are weights, and are not among them.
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

    /// The arithmetic in products, at two operations for each multiply-add.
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
