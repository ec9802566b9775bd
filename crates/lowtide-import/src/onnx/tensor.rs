//! Reads a `TensorProto` as a constant. Large ones stay in their file.

use lowtide_ir::{Array, Constant, DType, ErrorKind, Layout, Result, Storage, TensorType, bail, ensure, error};

use super::external::Location;
use super::model::Tensor;
use crate::folder::ModelFolder;
use crate::protobuf::{Field, Message};

/// Tensors up to this size are read at once, so that tracing can compute shapes from them without touching the file.
const MAX_LITERAL_ELEMENTS: usize = 16;

/// A constant, and its entry in a graph's table.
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
    folder: ModelFolder<'a>,
    stored_bytes: u64,
}

/// The fields of a `TensorProto`, which may come in any order.
#[derive(Default)]
struct Fields {
    sizes: Vec<i64>,
    code: i64,
    /// Little-endian elements: `raw_data`, or one packed run of floats or doubles.
    packed: Option<Field>,
    floats: Vec<f32>,
    doubles: Vec<f64>,
    ints: Vec<i64>,
    location: Location,
    is_external: bool,
}

impl<'a> TensorReader<'a> {
    pub fn new(folder: ModelFolder<'a>) -> Self {
        Self { folder, stored_bytes: 0 }
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes
    }

    /// Gives the tensor's name too.
    pub fn read(&mut self, mut message: Message) -> Result<(String, Tensor)> {
        let (mut name, mut fields) = (String::new(), Fields::default());
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => field.push_ints(&mut fields.sizes)?,
                2 => fields.code = field.int()?,
                4 | 10 => fields.add_reals(field)?,
                5 | 7 | 11 => field.push_ints(&mut fields.ints)?,
                8 => name = field.string()?,
                9 => fields.packed = Some(field),
                13 => fields.location.add_entry(field.message()?)?,
                14 => fields.is_external = field.int()? == 1,
                _ => {}
            }
        }
        let listed = 4 * fields.floats.len() + 8 * (fields.doubles.len() + fields.ints.len());
        let narrowed = fields.ints.len() * element_type(fields.code).map_or(0, DType::size);
        message.budget().charge(256, TENSOR_BYTES + narrowed + listed - 8 * fields.ints.len())?;
        let constant = self.constant(fields);
        message.budget().release(listed);
        match constant.map_err(|error| error.at(format_args!("tensor `{}`", name.escape_debug()))) {
            Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
            tensor => Ok((name, tensor)),
        }
    }

    /// Reads a `SparseTensorProto` for its name alone.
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

    fn constant(&mut self, fields: Fields) -> Tensor {
        let shape: Result<Vec<usize>, _> = fields.sizes.iter().map(|&size| usize::try_from(size)).collect();
        let shape = shape.map_err(|_| error!(Model, "its shape has a negative size. Export the model again"))?;
        let dtype = element_type(fields.code)?;
        let ty = TensorType::new(dtype, shape).map_err(|error| error!(Unsupported, "{error}"))?;
        let is_small = ty.elements() <= MAX_LITERAL_ELEMENTS;
        let storage = match &fields.packed {
            _ if fields.is_external => fields.location.open(&mut self.folder, ty.bytes() as u64)?,
            Some(field) if is_small => field.bytes()?.into(),
            Some(field) => field.storage()?,
            None => fields.listed_elements(dtype),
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

impl Fields {
    /// One packed run is left in the file. Anything else has to be collected.
    fn add_reals(&mut self, field: Field) -> Result<()> {
        if field.is_packed() && self.packed.is_none() && self.floats.is_empty() && self.doubles.is_empty() {
            self.packed = Some(field);
            return Ok(());
        }
        self.packed.take().into_iter().chain([field]).try_for_each(|field| match field.number {
            4 => field.push_floats(&mut self.floats),
            _ => field.push_doubles(&mut self.doubles),
        })
    }

    /// Narrow integers, and the bits of 16-bit floats, are listed as wide integers.
    fn listed_elements(&self, dtype: DType) -> Storage {
        let bytes: Vec<u8> = match dtype {
            DType::F32 => self.floats.iter().flat_map(|value| value.to_le_bytes()).collect(),
            DType::F64 => self.doubles.iter().flat_map(|value| value.to_le_bytes()).collect(),
            _ => self.ints.iter().flat_map(|value| value.to_le_bytes().into_iter().take(dtype.size())).collect(),
        };
        bytes.into()
    }
}
