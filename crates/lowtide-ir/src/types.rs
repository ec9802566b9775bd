//! Element types, scalar values, tensor types and the rules for shapes.

use std::fmt;
use std::hash::{Hash, Hasher};

use lowtide_error::{Result, ensure};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 12;

/// The most elements that a tensor may have. The limit is far beyond any real memory, and keeps all index arithmetic
/// from overflowing.
pub const MAX_ELEMENTS: usize = 1 << 44;

/// The type of a tensor's elements.
///
/// A `Bool` takes one byte. In inputs, any value other than zero is true. Results hold only 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

impl DType {
    /// Every element type.
    pub const ALL: [Self; 12] = {
        use DType::*;
        [Bool, U8, I8, U16, I16, U32, I32, I64, F16, BF16, F32, F64]
    };

    /// Returns the size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// Returns whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Returns whether this is an integer type, which `Bool` is not.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool)
    }

    /// Returns the name that users see, such as `f32`.
    pub const fn name(self) -> &'static str {
        ["bool", "u8", "i8", "u16", "i16", "u32", "i32", "i64", "f16", "bf16", "f32", "f64"][self as usize]
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The value of one element, widened to the largest type of its class.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Bool(bool),
    Int(i64),
    Float(f64),
}

impl Scalar {
    /// Converts to the nearest `f64`. True becomes 1.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => f64::from(u8::from(value)),
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Converts to `i64`. Floats are truncated towards zero and saturate, and NaN becomes 0.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Bool(value) => i64::from(value),
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    /// Returns whether the value is not zero.
    pub fn to_bool(self) -> bool {
        self.to_f64() != 0.0
    }

    /// Returns this value as an element of `dtype` would hold it. Float types round to nearest. Integer types convert
    /// through `i64` and then wrap.
    pub fn cast(self, dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool(self.to_bool()),
            DType::U8 => Self::Int((self.to_i64() as u8).into()),
            DType::I8 => Self::Int((self.to_i64() as i8).into()),
            DType::U16 => Self::Int((self.to_i64() as u16).into()),
            DType::I16 => Self::Int((self.to_i64() as i16).into()),
            DType::U32 => Self::Int((self.to_i64() as u32).into()),
            DType::I32 => Self::Int((self.to_i64() as i32).into()),
            DType::I64 => Self::Int(self.to_i64()),
            DType::F16 => Self::Float(half::f16::from_f32(self.to_f64() as f32).to_f64()),
            DType::BF16 => Self::Float(half::bf16::from_f32(self.to_f64() as f32).to_f64()),
            DType::F32 => Self::Float((self.to_f64() as f32).into()),
            DType::F64 => Self::Float(self.to_f64()),
        }
    }
}

/// Hashes the value's bits, so that operators with identical attributes have the same fingerprint.
impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match *self {
            Self::Bool(value) => (0u8, u64::from(value)),
            Self::Int(value) => (1, value as u64),
            Self::Float(value) => (2, value.to_bits()),
        }
        .hash(state);
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

/// A concrete shape and an element type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl TensorType {
    /// Creates a type, or fails if the shape exceeds [`MAX_RANK`] or [`MAX_ELEMENTS`].
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        ensure!(shape.len() <= MAX_RANK, Unsupported, "a tensor has {} axes; the limit is {MAX_RANK}", shape.len());
        let extent = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
        ensure!(
            extent.is_some_and(|extent| extent <= MAX_ELEMENTS),
            MemoryLimit,
            "a tensor of shape {} is larger than any memory",
            ShapeText(&shape)
        );
        Ok(Self { dtype, shape })
    }

    /// Returns the number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Returns the number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Returns the size of a dense tensor of this type.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", ShapeText(&self.shape), self.dtype)
    }
}

/// Prints a shape the way users type it, such as `1x3x112x112`.
pub struct ShapeText<'a>(pub &'a [usize]);

impl fmt::Display for ShapeText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, rest)) = self.0.split_first() else { return f.write_str("scalar") };
        write!(f, "{first}")?;
        rest.iter().try_for_each(|size| write!(f, "x{size}"))
    }
}

/// Returns the shape that two shapes broadcast to by NumPy's rule, or an error if they are incompatible.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        ensure!(
            *size == other || *size == 1 || other == 1,
            Input,
            "shapes {} and {} do not broadcast together",
            ShapeText(a),
            ShapeText(b)
        );
        if *size == 1 {
            *size = other;
        }
    }
    Ok(shape)
}

/// Converts an axis that may be negative, counting from the end, to an index below `rank`.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&resolved), Input, "axis {axis} does not exist in a tensor with {rank} axes");
    Ok(resolved as usize)
}
