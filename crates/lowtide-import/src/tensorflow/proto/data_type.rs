//! TensorFlow's element types, by number and by name, and the lowtide types that they map to.

use std::fmt;

use lowtide_error::{Result, error};
use lowtide_ir::DType;

/// TensorFlow's names for its element types, in the order of their numbers. A quantised type maps to its integer type.
const DATA_TYPES: [(&str, Option<DType>); 24] = [
    ("INVALID", None),
    ("FLOAT", Some(DType::F32)),
    ("DOUBLE", Some(DType::F64)),
    ("INT32", Some(DType::I32)),
    ("UINT8", Some(DType::U8)),
    ("INT16", Some(DType::I16)),
    ("INT8", Some(DType::I8)),
    ("STRING", None),
    ("COMPLEX64", None),
    ("INT64", Some(DType::I64)),
    ("BOOL", Some(DType::Bool)),
    ("QINT8", Some(DType::I8)),
    ("QUINT8", Some(DType::U8)),
    ("QINT32", Some(DType::I32)),
    ("BFLOAT16", Some(DType::BF16)),
    ("QINT16", Some(DType::I16)),
    ("QUINT16", Some(DType::U16)),
    ("UINT16", Some(DType::U16)),
    ("COMPLEX128", None),
    ("HALF", Some(DType::F16)),
    ("RESOURCE", None),
    ("VARIANT", None),
    ("UINT32", Some(DType::U32)),
    ("UINT64", None),
];

/// A value of TensorFlow's `DataType` enum, which may be a type that lowtide lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DataType(usize);

impl DataType {
    pub const FLOAT: Self = Self(1);
    pub const INT32: Self = Self(3);
    pub const STRING: Self = Self(7);
    pub const INT64: Self = Self(9);

    pub fn new(number: i64) -> Self {
        // A reference to a variable has its type's number plus 100.
        Self((if (100..200).contains(&number) { number - 100 } else { number }) as usize)
    }

    /// The number of a type name such as `DT_FLOAT`. A name that the table lacks maps to `DT_INVALID`, which is refused
    /// on use.
    pub(super) fn number_of(name: &str) -> Option<usize> {
        let name = name.strip_prefix("DT_")?.trim_end_matches("_REF");
        Some(DATA_TYPES.iter().position(|(known, _)| *known == name).unwrap_or(0))
    }

    pub fn dtype(self) -> Result<DType> {
        let dtype = DATA_TYPES.get(self.0).and_then(|(_, dtype)| *dtype);
        dtype.ok_or_else(|| error!(Unsupported, "tensors of type {self} are not supported"))
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DATA_TYPES.get(self.0) {
            Some((name, _)) => f.write_str(&name.to_lowercase()),
            None => write!(f, "number {}", self.0),
        }
    }
}
