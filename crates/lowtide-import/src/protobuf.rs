//! A streaming reader of protobuf's wire format.
//!
//! The file is read through one small buffer, and tensors are handed on as [`Storage`] windows, so that reading a
//! model costs memory in proportion to its graph and not to its weights.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use lowtide_ir::{Error, Result, Storage, ensure, error};

const BUFFER_BYTES: u64 = 8 << 10;
const MAX_DEPTH: u32 = 100;
/// What one file's messages, strings and numbers may take once parsed. Windows are free.
const MAX_PARSED_BYTES: u64 = 192 << 20;
/// Estimates of what a parser keeps for each. An empty message takes two bytes in the file, and far more in memory.
const MESSAGE_COST: u64 = 160;
const STRING_COST: u64 = 48;
const FIELD_COST: u64 = 8;

struct Source {
    storage: Storage,
    /// Where the buffered bytes start, and the bytes.
    buffer: RefCell<(u64, Vec<u8>)>,
    spent: Cell<u64>,
}

impl Source {
    /// Fills `bytes` from `offset`.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let len = bytes.len() as u64;
        if len > BUFFER_BYTES {
            return self.storage.read_at(offset, bytes);
        }
        let (start, buffer) = &mut *self.buffer.borrow_mut();
        if offset < *start || offset + len > *start + buffer.len() as u64 {
            buffer.resize(self.storage.size().saturating_sub(offset).clamp(len, BUFFER_BYTES) as usize, 0);
            *start = offset;
            self.storage.read_at(offset, buffer).inspect_err(|_| buffer.clear())?;
        }
        bytes.copy_from_slice(&buffer[(offset - *start) as usize..][..bytes.len()]);
        Ok(())
    }

    fn spend(&self, bytes: u64) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        ensure!(
            self.spent.get() <= MAX_PARSED_BYTES,
            Unsupported,
            "the file's graph, not counting its weights, takes more than the limit of {} MiB",
            MAX_PARSED_BYTES >> 20
        );
        Ok(())
    }
}

/// The fields of one message, in file order: `while let Some(field) = message.next_field()? { .. }`.
#[derive(Clone)]
pub(crate) struct Message {
    source: Rc<Source>,
    position: u64,
    end: u64,
    depth: u32,
}

impl Message {
    pub fn new(storage: Storage) -> Self {
        let end = storage.size();
        let source = Source { storage, buffer: RefCell::default(), spent: Cell::new(0) };
        Self { source: Rc::new(source), position: 0, end, depth: 0 }
    }

    pub fn next_field(&mut self) -> Result<Option<Field>> {
        if self.position == self.end {
            return Ok(None);
        }
        self.source.spend(FIELD_COST)?;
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
        Ok(Some(Field { number, value }))
    }

    fn remaining(&self) -> u64 {
        self.end - self.position
    }

    /// Moves past `len` bytes, and says where they start.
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
            let [byte] = self.fixed()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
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
}

impl Field {
    /// Any `int32`, `int64`, `uint32`, `uint64`, `bool` or enum.
    pub fn int(&self) -> Result<i64> {
        let Value::Varint(value) = self.value else { return Err(self.mistyped()) };
        Ok(value as i64)
    }

    pub fn float(&self) -> Result<f32> {
        let Value::Fixed32(bits) = self.value else { return Err(self.mistyped()) };
        Ok(f32::from_bits(bits))
    }

    pub fn message(&self) -> Result<Message> {
        let message = self.content()?;
        ensure!(message.depth <= MAX_DEPTH, Unsupported, "the file nests deeper than the limit of {MAX_DEPTH} levels");
        message.source.spend(MESSAGE_COST)?;
        Ok(message.clone())
    }

    /// A copy of the bytes. Tensors take [`Field::storage`] instead.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        let content = self.content()?;
        content.source.spend(STRING_COST + content.remaining())?;
        let mut bytes = vec![0; content.remaining() as usize];
        content.source.read(content.position, &mut bytes)?;
        Ok(bytes)
    }

    /// Bytes that are not UTF-8 become the replacement character.
    pub fn string(&self) -> Result<String> {
        Ok(String::from_utf8(self.bytes()?).unwrap_or_else(|other| String::from_utf8_lossy(other.as_bytes()).into()))
    }

    /// The bytes, left in the file. Packed floats and doubles are little-endian arrays, so this suits them too.
    pub fn storage(&self) -> Result<Storage> {
        let content = self.content()?;
        content.source.storage.window(content.position, content.remaining())
    }

    /// Whether this is a string, a message or a packed run of numbers, as opposed to one number.
    pub fn is_packed(&self) -> bool {
        matches!(self.value, Value::Bytes(_))
    }

    /// Appends a repeated integer field, packed or not.
    pub fn push_ints(&self, values: &mut Vec<i64>) -> Result<()> {
        self.push_numbers(values, Self::int, |packed| Ok(packed.varint()? as i64))
    }

    /// Appends a repeated `float` field, packed or not.
    pub fn push_floats(&self, values: &mut Vec<f32>) -> Result<()> {
        self.push_numbers(values, Self::float, |packed| packed.fixed().map(f32::from_le_bytes))
    }

    /// Appends a repeated `double` field, packed or not.
    pub fn push_doubles(&self, values: &mut Vec<f64>) -> Result<()> {
        let single = |field: &Self| match field.value {
            Value::Fixed64(bits) => Ok(f64::from_bits(bits)),
            _ => Err(field.mistyped()),
        };
        self.push_numbers(values, single, |packed| packed.fixed().map(f64::from_le_bytes))
    }

    fn push_numbers<T>(
        &self,
        values: &mut Vec<T>,
        single: impl Fn(&Self) -> Result<T>,
        next: impl Fn(&mut Message) -> Result<T>,
    ) -> Result<()> {
        let Value::Bytes(packed) = &self.value else {
            values.push(single(self)?);
            return Ok(());
        };
        let mut packed = packed.clone();
        while packed.remaining() > 0 {
            packed.source.spend(size_of::<T>() as u64)?;
            values.push(next(&mut packed)?);
        }
        Ok(())
    }

    fn content(&self) -> Result<&Message> {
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
        let mut message = Message::new(bytes.to_vec().into());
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
