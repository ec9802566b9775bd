//! Reads a `TensorProto` as a constant. Large tensors stay in their file.

use lowtide_error::{ErrorKind, Result, bail, ensure, error};
use lowtide_ir::{Array, Constant, DType, Layout, TensorType};

use super::external::{ExternalData, Location};
use super::model::Tensor;
use crate::folder::ModelFolder;
use crate::protobuf::{Field, Message, Number};
use crate::repeated::RepeatedFields;

/// Tensors up to this size are read at once, so that tracing can compute shapes from them without touching the file.
const MAX_LITERAL_ELEMENTS: usize = 16;

/// The estimated memory of a constant, including its entry in the graph's table of initializers.
const TENSOR_BYTES: usize = 512;

/// The element type with this `TensorProto.DataType`.
pub fn element_type(code: i64) -> Result<DType> {
    let lacking = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        4 => return Ok(DType::U16),
        5 => return Ok(DType::I16),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        16 => return Ok(DType::BF16),
        8 => "string",
        13 => "uint64",
        14 | 15 => "complex",
        17..=20 | 24 => "8-bit float",
        21..=23 => "4-bit",
        25 | 26 => "2-bit",
        _ => bail!(Unsupported, "lowtide has no tensors of ONNX element type {code}"),
    };
    bail!(Unsupported, "lowtide has no {lacking} tensors")
}

pub struct TensorReader<'a> {
    external: ExternalData<'a>,
    stored_bytes: u64,
}

/// The fields of a `TensorProto`, which may come in any order.
#[derive(Default)]
struct Fields {
    sizes: Vec<i64>,
    code: i64,
    /// The `raw_data` field, which holds the elements in little-endian order.
    raw: Option<Field>,
    location: Location,
    is_external: bool,
}

impl<'a> TensorReader<'a> {
    pub fn new(folder: ModelFolder<'a>) -> Self {
        Self { external: ExternalData::new(folder), stored_bytes: 0 }
    }

    /// Finishes after the last tensor, and returns the total size of all that were read.
    pub fn finish(self) -> Result<u64> {
        self.external.expect_digests().map(|()| self.stored_bytes)
    }

    /// Reads a `TensorProto`, and returns its name and value.
    pub fn read(&mut self, mut message: Message) -> Result<(String, Tensor)> {
        let (mut name, mut fields, mut lists) =
            (String::new(), Fields::default(), RepeatedFields::new(&message, field_encoding));
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => field.push_ints(&mut fields.sizes)?,
                2 => fields.code = field.int()?,
                8 => name = field.string()?,
                9 => fields.raw = Some(field),
                13 => fields.location.add_entry(field.message()?)?,
                14 => fields.is_external = field.int()? == 1,
                _ => lists.add(field)?,
            }
        }
        message.budget().charge(256, TENSOR_BYTES)?;
        let constant = self.constant(&fields, &lists);
        match constant.map_err(|error| error.at(format_args!("tensor `{}`", name.escape_debug()))) {
            Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
            tensor => Ok((name, tensor)),
        }
    }

    /// Reads only the name of a `SparseTensorProto`. Its value is an error, which is raised if the model uses it.
    pub fn refuse_sparse(&mut self, mut message: Message) -> Result<(String, Tensor)> {
        let mut name = String::new();
        while let Some(field) = message.next_field()? {
            if field.number == 1 {
                name = self.read(field.message()?)?.0;
            }
        }
        let refusal = error!(Unsupported, "tensor `{}` is sparse. Export it as a dense one", name.escape_debug());
        Ok((name, Err(refusal)))
    }

    fn constant(&mut self, fields: &Fields, lists: &RepeatedFields) -> Tensor {
        let shape: Result<Vec<usize>, _> = fields.sizes.iter().map(|&size| usize::try_from(size)).collect();
        let shape = shape.map_err(|_| error!(Model, "its shape has a negative size. Export the model again"))?;
        let dtype = element_type(fields.code)?;
        let ty = TensorType::new(dtype, shape).map_err(|error| error!(Unsupported, "{error}"))?;
        let is_small = ty.elements() <= MAX_LITERAL_ELEMENTS;
        let storage = match &fields.raw {
            _ if fields.is_external => self.external.open(&fields.location, ty.bytes() as u64)?,
            Some(field) if is_small => field.bytes()?.into(),
            Some(field) => field.storage()?,
            None => lists.elements(dtype, lists.count(dtype))?,
        };
        ensure!(
            storage.size() == ty.bytes() as u64,
            Model,
            "type {ty} needs {} bytes, but the file gives {}. It is damaged: copy or export it again",
            ty.bytes(),
            storage.size()
        );
        self.stored_bytes = self.stored_bytes.saturating_add(storage.size());
        if is_small {
            return Ok(Constant::literal(Array::from_bytes(ty, &storage.to_vec()?)?));
        }
        Constant::stored(storage, dtype, Layout::contiguous(&ty.shape))
    }
}

/// The encodings of `TensorProto`'s repeated fields: `float_data`, `double_data`, and the three lists of integers.
fn field_encoding(field: u32) -> Option<Number> {
    match field {
        4 => Some(Number::Float),
        10 => Some(Number::Double),
        5 | 7 | 11 => Some(Number::Int),
        _ => None,
    }
}
