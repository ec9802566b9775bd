//! Reads the elements of a tensor in protobuf's text format.
//!
//! Parsing only records where they are and how many there are. They are decoded from the text when the tensor is read.

use lowtide_error::{Result, error};
use lowtide_ir::{Budget, DType, Decoder, Storage};

use super::scanner::{Cursor, Scanner};
use super::schema::{Kind, TENSOR_CONTENT, field_encoding};
use crate::protobuf::{Field, Number};
use crate::repeated::{decode, encoding_of, write_element};

/// The field of a translated `TensorProto` that holds a [`TextElements::summary`]. TensorFlow does not use this number.
pub(super) const TEXT_ELEMENTS_FIELD: u32 = 1000;

/// Where in the text a tensor's elements are, and how many there are.
#[derive(Default)]
pub(super) struct TextElements {
    /// The offsets where the tensor's fields start and end, inside their braces.
    start: u64,
    end: u64,
    /// The offset of the `tensor_content` string, and its length after unescaping.
    content_start: u64,
    content_bytes: u64,
    /// How many numbers of each encoding the repeated fields hold.
    counts: [u64; 3],
}

impl TextElements {
    pub fn starting_at(start: u64) -> Self {
        Self { start, ..Self::default() }
    }

    pub fn holds_elements(field: u32) -> bool {
        field == TENSOR_CONTENT || field_encoding(field).is_some()
    }

    /// Checks and counts one value of a field that holds elements.
    pub fn count_value(&mut self, field: u32, scanner: &mut Scanner) -> Result<()> {
        match field_encoding(field) {
            Some(kind) => self.counts[kind as usize] += scanner.number(kind).map(|_| 1)?,
            None if scanner.is_at_string()? => {
                (self.content_start, self.content_bytes) = (scanner.position(), scanner.skip_string()?)
            }
            None => return Err(scanner.expected("a string")),
        }
        Ok(())
    }

    /// The integers that [`TextElements::read`] reads back. `end` is the offset of the tensor's closing brace.
    pub fn summary(&self, end: u64) -> [u64; 7] {
        let [ints, floats, doubles] = self.counts;
        [self.start, end, self.content_start, self.content_bytes, ints, floats, doubles]
    }

    pub fn read(summary: &Field) -> Result<Self> {
        let mut run = summary.content()?.clone();
        let mut next = || run.next_number(Number::Int);
        let (start, end, content_start, content_bytes) = (next()?, next()?, next()?, next()?);
        Ok(Self { start, end, content_start, content_bytes, counts: [next()?, next()?, next()?] })
    }

    /// The bytes of `tensor_content`, if there are any.
    pub fn content(&self, text: &Storage) -> Result<Option<Storage>> {
        let decoded = || {
            let string = text.window(self.content_start, self.end - self.content_start)?;
            decode(&string, self.content_bytes, DType::U8, &mut StringDecoder::default())
        };
        (self.content_bytes > 0).then(decoded).transpose()
    }

    pub fn count(&self, dtype: DType) -> u64 {
        self.counts[encoding_of(dtype) as usize]
    }

    /// The little-endian bytes of the first `count` elements of the repeated fields. The caller has checked that there
    /// are that many.
    pub fn elements(&self, text: &Storage, dtype: DType, count: u64) -> Result<Storage> {
        let fields = text.window(self.start, self.end - self.start)?;
        decode(&fields, count, dtype, &mut ListDecoder { dtype, position: 0, cursor: Cursor::default() })
    }
}

/// Runs `read` on a scanner that resumes at `position`. The model's budget was charged for this text when it was
/// counted, so a throwaway one will do here.
fn rescan(text: &Storage, position: &mut u64, read: impl FnOnce(&mut Scanner) -> Result<Option<()>>) -> Result<()> {
    let budget = Budget::default();
    let mut scanner = Scanner::new(text, *position, &budget);
    scanner.in_weights = true;
    read(&mut scanner)?.ok_or_else(|| error!(Internal, "a tensor's text is shorter than its count"))?;
    *position = scanner.position();
    Ok(())
}

#[derive(Clone, Default)]
struct StringDecoder {
    position: u64,
    quote: Option<u8>,
}

impl Decoder for StringDecoder {
    fn decode(&mut self, input: &Storage, output: &mut [u8]) -> Result<()> {
        rescan(input, &mut self.position, |scanner| {
            for byte in output {
                let Some(next) = scanner.string_byte(&mut self.quote)? else { return Ok(None) };
                *byte = next;
            }
            Ok(Some(()))
        })
    }

    fn fork(&self) -> Box<dyn Decoder> {
        Box::new(self.clone())
    }
}

#[derive(Clone)]
struct ListDecoder {
    dtype: DType,
    position: u64,
    cursor: Cursor,
}

impl Decoder for ListDecoder {
    fn decode(&mut self, input: &Storage, output: &mut [u8]) -> Result<()> {
        let (kind, mut elements) = (encoding_of(self.dtype), output.chunks_exact_mut(self.dtype.size()).peekable());
        rescan(input, &mut self.position, |scanner| {
            while elements.peek().is_some() && scanner.next_value(&mut self.cursor, None)? {
                let listed = Kind::Tensor.field(&self.cursor.field).and_then(|(number, _)| field_encoding(number));
                match elements.next_if(|_| listed == Some(kind)) {
                    Some(element) => write_element(scanner.number(kind)?, self.dtype, element),
                    None => scanner.skip_value(0)?,
                }
            }
            Ok(elements.peek().is_none().then_some(()))
        })
    }

    fn fork(&self) -> Box<dyn Decoder> {
        Box::new(self.clone())
    }
}
