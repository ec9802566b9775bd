//! A streaming reader of protobuf's wire format.
//!
//! The file is read through one small buffer, and tensors are handed on as [`Storage`] windows, so that reading a
//! model costs memory in proportion to its graph and not to its weights.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use lowtide_error::{Error, Result, ensure, error};
use lowtide_ir::{Budget, Lease, Storage};

const BUFFER_BYTES: u64 = 8 << 10;
/// How deeply messages may nest. Parsers recurse once for each level.
const MAX_DEPTH: u32 = 100;
/// Names are hashed, compared and quoted many times, so their length is limited.
const MAX_NAME_BYTES: u64 = 64 << 10;
/// Estimates of the memory that a parser keeps for a typical message, and for a string on top of its bytes. A parser
/// charges separately for its larger structures.
const MESSAGE_BYTES: usize = 64;
const STRING_BYTES: usize = 48;

/// The file that all messages of one model are read from, with its read buffer.
struct Source {
    storage: Storage,
    /// The offset in the file of the buffered bytes, and those bytes.
    buffer: RefCell<(u64, Vec<u8>)>,
    budget: Budget,
    /// For a file in the text format: the original text, and the lease for its binary translation in `storage`.
    text: Option<(Storage, Lease)>,
}

/// How a number is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Number {
    Int,
    Float,
    Double,
}

impl Source {
    /// The byte at `offset`, if it is buffered. Most of a graph is read a byte at a time.
    #[inline(always)]
    fn buffered(&self, offset: u64) -> Option<u8> {
        let (start, buffer) = &*self.buffer.borrow();
        buffer.get(offset.wrapping_sub(*start) as usize).copied()
    }

    /// Fills `bytes` from `offset`.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let len = bytes.len() as u64;
        if len >= BUFFER_BYTES {
            return self.storage.read_at(offset, bytes);
        }
        let (start, buffer) = &mut *self.buffer.borrow_mut();
        if offset < *start || offset + len > *start + buffer.len() as u64 {
            self.budget.spend(512)?;
            buffer.resize(self.storage.size().saturating_sub(offset).clamp(len, BUFFER_BYTES) as usize, 0);
            *start = offset;
            self.storage.read_at(offset, buffer).inspect_err(|_| buffer.clear())?;
        }
        bytes.copy_from_slice(&buffer[(offset - *start) as usize..][..bytes.len()]);
        Ok(())
    }
}

/// A cursor over the fields of one message, in file order: `while let Some(field) = message.next_field()? { .. }`.
#[derive(Clone)]
pub(crate) struct Message {
    source: Rc<Source>,
    position: u64,
    end: u64,
    depth: u32,
}

impl Message {
    pub fn new(storage: Storage, budget: &Budget) -> Self {
        Self::whole(Source { storage, buffer: RefCell::default(), budget: budget.clone(), text: None })
    }

    /// A message that was translated from `text` to `binary`. `lease` accounts for the memory of `binary`.
    pub fn rewritten(binary: Vec<u8>, lease: Lease, text: Storage, budget: &Budget) -> Self {
        let (storage, text) = (binary.into(), Some((text, lease)));
        Self::whole(Source { storage, buffer: RefCell::default(), budget: budget.clone(), text })
    }

    fn whole(source: Source) -> Self {
        Self { end: source.storage.size(), source: Rc::new(source), position: 0, depth: 0 }
    }

    /// The original file, if it is in the text format.
    pub fn text(&self) -> Option<&Storage> {
        self.source.text.as_ref().map(|(text, _)| text)
    }

    /// A cursor over the fields, or the packed numbers, between two positions in the file.
    pub fn part(&self, range: Range<u64>) -> Self {
        Self { position: range.start, end: range.end, ..self.clone() }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn is_empty(&self) -> bool {
        self.position == self.end
    }

    /// The unread rest of the message, as a window on the file.
    pub fn storage(&self) -> Result<Storage> {
        self.source.storage.window(self.position, self.remaining())
    }

    /// The bits of the next number of a packed run.
    pub fn next_number(&mut self, kind: Number) -> Result<u64> {
        match kind {
            Number::Int => self.varint(),
            Number::Float => Ok(u32::from_le_bytes(self.fixed()?).into()),
            Number::Double => Ok(u64::from_le_bytes(self.fixed()?)),
        }
    }

    /// Counts the varints in a packed run. Each has exactly one byte below 128, which is its last.
    fn count_ints(&self) -> Result<u64> {
        self.budget().spend(self.remaining() as usize / 16)?;
        let (mut buffer, mut count) = (vec![0; self.remaining().min(BUFFER_BYTES) as usize], 0);
        for offset in (self.position..self.end).step_by(BUFFER_BYTES as usize) {
            let bytes = &mut buffer[..(self.end - offset).min(BUFFER_BYTES) as usize];
            self.source.read(offset, bytes)?;
            count += bytes.iter().filter(|&&byte| byte < 0x80).count() as u64;
        }
        Ok(count)
    }

    pub fn budget(&self) -> &Budget {
        &self.source.budget
    }

    pub fn next_field(&mut self) -> Result<Option<Field>> {
        if self.is_empty() {
            return Ok(None);
        }
        self.budget().spend(5)?;
        let tag = self.varint()?;
        let number = u32::try_from(tag >> 3).ok().filter(|&number| number > 0);
        let number = number.ok_or_else(|| self.damaged("a field has no valid number"))?;
        let value = match tag & 7 {
            0 => Value::Varint(self.varint()?),
            1 => Value::Fixed64(u64::from_le_bytes(self.fixed()?)),
            2 => {
                let len = self.varint()?;
                let position = self.skip(len)?;
                Value::Bytes(Self { source: self.source.clone(), position, end: self.position, depth: self.depth + 1 })
            }
            5 => Value::Fixed32(u32::from_le_bytes(self.fixed()?)),
            _ => return Err(self.damaged("a field has an unknown encoding")),
        };
        Ok(Some(Field { number, value, budget: self.budget().clone() }))
    }

    fn remaining(&self) -> u64 {
        self.end - self.position
    }

    /// Moves past `len` bytes, and returns the position where they start.
    fn skip(&mut self, len: u64) -> Result<u64> {
        if len > self.remaining() {
            return Err(self.damaged(&format!("a field needs {len} bytes, but only {} follow", self.remaining())));
        }
        self.position += len;
        Ok(self.position - len)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        let offset = self.skip(N as u64)?;
        self.source.read(offset, &mut bytes)?;
        Ok(bytes)
    }

    fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = match self.source.buffered(self.position).filter(|_| self.position < self.end) {
                Some(byte) => {
                    self.position += 1;
                    byte
                }
                None => self.fixed::<1>()?[0],
            };
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
            self.budget().record(1, 0);
        }
        Err(self.damaged("a number does not end"))
    }

    fn damaged(&self, what: &str) -> Error {
        error!(Model, "the file is damaged or cut short: at byte {}, {what}", self.position)
            .with_remedy("Copy, download or export it again")
    }
}

#[derive(Clone)]
enum Value {
    Varint(u64),
    Fixed64(u64),
    Fixed32(u32),
    Bytes(Message),
}

/// One occurrence of a field. The accessors fail when the file encodes it as another type.
#[derive(Clone)]
pub(crate) struct Field {
    pub number: u32,
    value: Value,
    budget: Budget,
}

impl Field {
    /// Reads an `int32`, `int64`, `uint32`, `uint64`, `bool` or enum.
    pub fn int(&self) -> Result<i64> {
        let Value::Varint(value) = self.value else { return Err(self.mistyped()) };
        Ok(value as i64)
    }

    pub fn float(&self) -> Result<f32> {
        self.fixed32().map(f32::from_bits)
    }

    pub fn fixed32(&self) -> Result<u32> {
        self.bits(Number::Float).map(|bits| bits as u32)
    }

    /// The bits of a number that is not packed.
    pub fn bits(&self, kind: Number) -> Result<u64> {
        match (kind, &self.value) {
            (Number::Int, Value::Varint(bits)) | (Number::Double, Value::Fixed64(bits)) => Ok(*bits),
            (Number::Float, Value::Fixed32(bits)) => Ok(u64::from(*bits)),
            _ => Err(self.mistyped()),
        }
    }

    /// How many numbers this occurrence of a repeated field holds, packed or not.
    pub fn count(&self, kind: Number) -> Result<u64> {
        let Value::Bytes(run) = &self.value else { return self.bits(kind).map(|_| 1) };
        match kind {
            Number::Int => run.count_ints(),
            Number::Float if run.remaining().is_multiple_of(4) => Ok(run.remaining() / 4),
            Number::Double if run.remaining().is_multiple_of(8) => Ok(run.remaining() / 8),
            _ => Err(run.damaged("a list ends inside a number")),
        }
    }

    pub fn message(&self) -> Result<Message> {
        let message = self.content()?;
        ensure!(message.depth <= MAX_DEPTH, Unsupported, "the file nests deeper than the limit of {MAX_DEPTH} levels");
        message.budget().charge(8, MESSAGE_BYTES)?;
        Ok(message.clone())
    }

    /// Copies the bytes into memory. Use [`Field::storage`] for a tensor.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        let content = self.content()?;
        let len = content.remaining() as usize;
        content.budget().charge(8 + len / 8, STRING_BYTES + len)?;
        let mut bytes = vec![0; len];
        content.source.read(content.position, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads a name. Bytes that are not UTF-8 become the replacement character.
    pub fn string(&self) -> Result<String> {
        let too_long = || error!(Unsupported, "a name is longer than the limit of {MAX_NAME_BYTES} bytes");
        self.short_string()?.ok_or_else(too_long)
    }

    /// Like [`Field::string`], but returns `None` for a long text, such as an embedded vocabulary, instead of failing.
    pub fn short_string(&self) -> Result<Option<String>> {
        let content = self.content()?;
        if content.remaining() > MAX_NAME_BYTES {
            return Ok(None);
        }
        String::from_utf8(self.bytes()?).map(Some).or_else(|other| {
            content.budget().charge(other.as_bytes().len(), 4 * other.as_bytes().len())?;
            Ok(Some(String::from_utf8_lossy(other.as_bytes()).into()))
        })
    }

    /// The bytes as a window on the file. Packed floats and doubles are little-endian arrays, so this suits them too.
    pub fn storage(&self) -> Result<Storage> {
        self.content()?.storage()
    }

    /// Whether this is a string, a message or a packed run of numbers, as opposed to one number.
    pub fn is_packed(&self) -> bool {
        matches!(self.value, Value::Bytes(_))
    }

    /// Appends a repeated integer field, packed or not.
    pub fn push_ints(&self, values: &mut Vec<i64>) -> Result<()> {
        self.push_numbers(values, Number::Int, |bits| bits as i64)
    }

    /// Appends a repeated `float` field, packed or not.
    pub fn push_floats(&self, values: &mut Vec<f32>) -> Result<()> {
        self.push_numbers(values, Number::Float, |bits| f32::from_bits(bits as u32))
    }

    fn push_numbers<T>(&self, values: &mut Vec<T>, kind: Number, convert: fn(u64) -> T) -> Result<()> {
        let count = self.count(kind)? as usize;
        self.budget.charge(2 * count, count * size_of::<T>())?;
        let Value::Bytes(run) = &self.value else { return self.bits(kind).map(|bits| values.push(convert(bits))) };
        let mut run = run.clone();
        while !run.is_empty() {
            values.push(convert(run.next_number(kind)?));
        }
        Ok(())
    }

    /// The bytes of a string, a message or a packed run.
    pub fn content(&self) -> Result<&Message> {
        let Value::Bytes(content) = &self.value else { return Err(self.mistyped()) };
        Ok(content)
    }

    fn mistyped(&self) -> Error {
        error!(Model, "the file is damaged: field {} has the wrong type. Copy or export it again", self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(bytes: &[u8]) -> Result<Vec<Field>> {
        let mut message = Message::new(bytes.to_vec().into(), &Budget::default());
        std::iter::from_fn(|| message.next_field().transpose()).collect()
    }

    #[test]
    fn repeated_numbers_may_be_packed_or_not() {
        let mut values = Vec::new();
        let minus_one = [0x08, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01];
        for field in fields(&[&[0x0a, 3, 0xac, 0x02, 7], &minus_one[..]].concat()).unwrap() {
            field.push_ints(&mut values).unwrap();
        }
        assert_eq!(values, [300, 7, -1]);
    }

    #[test]
    fn fields_after_a_large_one_are_found() {
        let bytes = [&[0x0a, 0x80, 0x80, 0x04][..], &[9; 1 << 16], b"\x12\x02hi"].concat();
        let found = fields(&bytes).unwrap();
        assert_eq!(found[0].storage().unwrap().to_vec().unwrap(), [9; 1 << 16]);
        assert_eq!(found[1].string().unwrap(), "hi");
    }

    #[test]
    fn damage_is_reported() {
        for bytes in [&[0x0a, 5, 1][..], &[0x08], &[0x0b], &[0x00, 0x00], &[0xff; 11]] {
            assert!(fields(bytes).err().unwrap().message().contains("damaged"), "{bytes:?}");
        }
    }
}
