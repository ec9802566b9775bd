//! Tensors whose elements are listed in repeated protobuf fields, as ONNX's `int32_data` and TensorFlow's `float_val`.
//!
//! Parsing only counts the numbers. They stay in the file, and are decoded when the tensor is read.

use lowtide_error::{Result, error};
use lowtide_ir::{Budget, DType, Decoder, Storage};

use crate::protobuf::{Field, Message, Number};

/// A list up to this size is decoded at once, since a decoder would cost more than its numbers.
const DECODED_AT_ONCE_BYTES: u64 = 512;

/// The `count` elements of `dtype` that `decoder` makes of `input`.
pub(crate) fn decode(input: &Storage, count: u64, dtype: DType, decoder: &mut dyn Decoder) -> Result<Storage> {
    let size = count.saturating_mul(dtype.size() as u64);
    if size <= DECODED_AT_ONCE_BYTES {
        input.decode_now(size, decoder).map(Storage::from)
    } else {
        input.decoded(size, decoder)
    }
}

/// How elements of `dtype` are listed. Narrow integers, and the bits of 16-bit floats, are listed as wide integers.
pub(crate) fn listed_as(dtype: DType) -> Number {
    match dtype {
        DType::F32 => Number::Float,
        DType::F64 => Number::Double,
        _ => Number::Int,
    }
}

/// Writes the element of `dtype` that a listed number with these `bits` stands for.
pub(crate) fn write_element(bits: u64, dtype: DType, element: &mut [u8]) {
    let bits = if dtype == DType::Bool { u64::from(bits != 0) } else { bits };
    element.copy_from_slice(&bits.to_le_bytes()[..element.len()]);
}

/// What the field with a given number lists, if it lists elements.
pub(crate) type Schema = fn(u32) -> Option<Number>;

/// The lists of one tensor's message.
pub(crate) struct Lists {
    message: Message,
    schema: Schema,
    /// For each kind of number, how many there are, and their field if there is only one.
    found: [(u64, Option<Field>); 3],
}

impl Lists {
    /// None of `message` has been read.
    pub fn new(message: &Message, schema: Schema) -> Self {
        Self { message: message.clone(), schema, found: Default::default() }
    }

    /// Takes any field of the message, and counts its numbers if it lists elements.
    pub fn add(&mut self, field: Field) -> Result<()> {
        let Some(kind) = (self.schema)(field.number) else { return Ok(()) };
        let ((count, only), added) = (&mut self.found[kind as usize], field.count(kind)?);
        *only = (*count == 0).then_some(field);
        *count += added;
        Ok(())
    }

    pub fn count(&self, dtype: DType) -> u64 {
        self.found[listed_as(dtype) as usize].0
    }

    /// The little-endian bytes of the first `count` elements, of which there are at least that many.
    pub fn elements(&self, dtype: DType, count: u64) -> Result<Storage> {
        match &self.found[listed_as(dtype) as usize].1 {
            // One packed run of floats is those bytes already.
            Some(field) if field.is_packed() && listed_as(dtype) != Number::Int => {
                field.storage()?.window(0, count * dtype.size() as u64)
            }
            _ => {
                let mut decoder = ListDecoder { dtype, schema: self.schema, position: 0, run_end: 0 };
                decode(&self.message.storage()?, count, dtype, &mut decoder)
            }
        }
    }
}

/// Its input is the tensor's message.
#[derive(Clone)]
struct ListDecoder {
    dtype: DType,
    schema: Schema,
    position: u64,
    /// Where the packed run that `position` is in ends. Between fields the two are equal.
    run_end: u64,
}

impl Decoder for ListDecoder {
    fn decode(&mut self, input: &Storage, output: &mut [u8]) -> Result<()> {
        // The model's own budget has paid for these fields, when they were counted.
        let (whole, kind) = (Message::new(input.clone(), &Budget::default()), listed_as(self.dtype));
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
