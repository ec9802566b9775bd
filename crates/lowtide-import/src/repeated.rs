//! Reads tensors whose elements are in repeated protobuf fields, such as ONNX's `int32_data` and TensorFlow's
//! `float_val`.
//!
//! Parsing only counts the numbers. They stay in the file, and are decoded when the tensor is read.

use lowtide_error::{Result, error};
use lowtide_ir::{Budget, DType, Decoder, Storage};

use crate::protobuf::{Field, Message, Number};

/// Up to this size the elements are decoded at once, because a decoder would take more memory than they do.
const DECODED_AT_ONCE_BYTES: u64 = 512;

/// The storage of the `count` elements of `dtype` that `decoder` produces from `input`.
pub(crate) fn decode(input: &Storage, count: u64, dtype: DType, decoder: &mut dyn Decoder) -> Result<Storage> {
    let size = count.saturating_mul(dtype.size() as u64);
    if size <= DECODED_AT_ONCE_BYTES {
        input.decode_now(size, decoder).map(Storage::from)
    } else {
        input.decoded(size, decoder)
    }
}

/// The protobuf encoding of elements of `dtype`. Narrow integers, and the bits of 16-bit floats, are stored as varints.
pub(crate) fn encoding_of(dtype: DType) -> Number {
    match dtype {
        DType::F32 => Number::Float,
        DType::F64 => Number::Double,
        _ => Number::Int,
    }
}

/// Converts the `bits` of one protobuf number to an element of `dtype`, and writes it in little-endian order.
pub(crate) fn write_element(bits: u64, dtype: DType, element: &mut [u8]) {
    let bits = if dtype == DType::Bool { u64::from(bits != 0) } else { bits };
    element.copy_from_slice(&bits.to_le_bytes()[..element.len()]);
}

/// Maps a field's number to the encoding of its elements, or to `None` if the field holds no elements.
pub(crate) type Schema = fn(u32) -> Option<Number>;

/// The repeated fields of one tensor's message.
pub(crate) struct RepeatedFields {
    message: Message,
    schema: Schema,
    /// For each encoding, how many numbers were found, and their field if they all came in a single one.
    found: [(u64, Option<Field>); 3],
}

impl RepeatedFields {
    /// `message` must still be at its start, because the elements are later decoded from all of it.
    pub fn new(message: &Message, schema: Schema) -> Self {
        Self { message: message.clone(), schema, found: Default::default() }
    }

    /// Counts the numbers in `field` if it holds elements, and ignores it otherwise.
    pub fn add(&mut self, field: Field) -> Result<()> {
        let Some(kind) = (self.schema)(field.number) else { return Ok(()) };
        let ((count, only), added) = (&mut self.found[kind as usize], field.count(kind)?);
        *only = (*count == 0).then_some(field);
        *count += added;
        Ok(())
    }

    pub fn count(&self, dtype: DType) -> u64 {
        self.found[encoding_of(dtype) as usize].0
    }

    /// The little-endian bytes of the first `count` elements. The caller has checked that there are that many.
    pub fn elements(&self, dtype: DType, count: u64) -> Result<Storage> {
        match &self.found[encoding_of(dtype) as usize].1 {
            // A single packed run of floats is already a little-endian array, so it needs no decoding.
            Some(field) if field.is_packed() && encoding_of(dtype) != Number::Int => {
                field.storage()?.window(0, count * dtype.size() as u64)
            }
            _ => {
                let mut decoder = ListDecoder { dtype, schema: self.schema, position: 0, run_end: 0 };
                decode(&self.message.storage()?, count, dtype, &mut decoder)
            }
        }
    }
}

/// Decodes elements from the tensor's whole message, skipping its other fields.
#[derive(Clone)]
struct ListDecoder {
    dtype: DType,
    schema: Schema,
    position: u64,
    /// The end of the packed run that contains `position`. Between fields it equals `position`.
    run_end: u64,
}

impl Decoder for ListDecoder {
    fn decode(&mut self, input: &Storage, output: &mut [u8]) -> Result<()> {
        // The model's budget was charged for these fields when they were counted, so a throwaway one will do here.
        let (whole, kind) = (Message::new(input.clone(), &Budget::default()), encoding_of(self.dtype));
        let (mut run, mut fields) = (whole.part(self.position..self.run_end), whole.part(self.run_end..input.size()));
        for element in output.chunks_exact_mut(self.dtype.size()) {
            let bits = loop {
                if !run.is_empty() {
                    break run.next_number(kind)?;
                }
                let field = fields.next_field()?.ok_or_else(|| error!(Internal, "a list is shorter than its count"))?;
                match (self.schema)(field.number) == Some(kind) {
                    true if field.is_packed() => run = field.content()?.clone(),
                    true => break field.bits(kind)?,
                    false => {}
                }
            };
            write_element(bits, self.dtype, element);
        }
        self.run_end = fields.position();
        self.position = if run.is_empty() { self.run_end } else { run.position() };
        Ok(())
    }

    fn fork(&self) -> Box<dyn Decoder> {
        Box::new(self.clone())
    }
}
