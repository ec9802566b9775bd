//! Changes one field of a protobuf message, at any depth, and keeps every length right.

use super::{Mutator, is_text};

#[derive(Clone)]
enum Field<'a> {
    Varint(u64, u64),
    /// A tag, and the bytes that follow it or its length.
    Bytes(u64, &'a [u8]),
}

const DELIMITED: u64 = 2;

impl Mutator<'_> {
    /// `whole` is the file, whose names are swapped in. Gives `None` if `bytes` is no message.
    pub(crate) fn message(&mut self, bytes: &[u8], whole: &[u8]) -> Option<Vec<u8>> {
        let mut fields = parse(bytes).filter(|fields| !fields.is_empty())?;
        let (at, other) = (self.below(fields.len()), self.below(fields.len()));
        // The larger of two, since most of what matters lies deep in large fields.
        let size = |at: usize| if let Field::Bytes(_, content) = fields[at] { content.len() } else { 0 };
        let at = if self.below(2) == 0 && size(other) > size(at) { other } else { at };
        let changed;
        match (self.below(40), fields[at].clone()) {
            (0, _) => drop(fields.remove(at)),
            (1, field) => fields.insert(other, field),
            (2, _) => fields.swap(at, other),
            (3, _) => fields.push(Field::Varint((1 + self.below(24) as u64) << 3, self.integer() as u64)),
            (_, Field::Varint(tag, _)) => fields[at] = Field::Varint(tag, self.integer() as u64),
            (_, Field::Bytes(tag, content)) => {
                changed = self.content(tag, content, whole);
                fields[at] = Field::Bytes(tag, &changed);
            }
        }
        Some(encode(&fields))
    }

    fn content(&mut self, tag: u64, content: &[u8], whole: &[u8]) -> Vec<u8> {
        const REALS: [f32; 9] = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 1e30, f32::INFINITY, f32::NAN];
        if tag & 7 == DELIMITED {
            if self.below(16) == 0 {
                return self.bytes(content);
            }
            if is_text(content) && !content.starts_with(b"\n") {
                return self.word_for(content, whole);
            }
            if let Some(changed) = self.message(content, whole) {
                return changed;
            }
        }
        // Raw elements, or packed numbers.
        let mut changed = content.to_vec();
        let (element, width) = match self.below(4) {
            0 if content.len().is_multiple_of(4) => (REALS[self.below(REALS.len())].to_le_bytes().to_vec(), 4),
            1 | 2 if content.len().is_multiple_of(8) => (self.integer().to_le_bytes().to_vec(), 8),
            _ if content.len().is_multiple_of(4) => ((self.integer() as i32).to_le_bytes().to_vec(), 4),
            _ => (varint(self.integer() as u64), 1),
        };
        let start = self.below(content.len() / width) * width;
        changed.splice(start..content.len().min(start + width), element);
        changed
    }
}

fn parse(mut bytes: &[u8]) -> Option<Vec<Field<'_>>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let tag = read_varint(&mut bytes).filter(|tag| tag >> 3 > 0)?;
        let len = match tag & 7 {
            0 => {
                fields.push(Field::Varint(tag, read_varint(&mut bytes)?));
                continue;
            }
            1 => 8,
            DELIMITED => read_varint(&mut bytes)? as usize,
            5 => 4,
            _ => return None,
        };
        fields.push(Field::Bytes(tag, bytes.split_off(..len)?));
    }
    Some(fields)
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let parts = fields.iter().flat_map(|field| match *field {
        Field::Varint(tag, value) => [varint(tag), varint(value), Vec::new()],
        Field::Bytes(tag, content) if tag & 7 == DELIMITED => {
            [varint(tag), varint(content.len() as u64), content.into()]
        }
        Field::Bytes(tag, content) => [varint(tag), content.into(), Vec::new()],
    });
    parts.collect::<Vec<_>>().concat()
}

pub(crate) fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|&byte| byte < 0x80)?;
    Some(bytes.split_off(..=last)?.iter().rev().fold(0, |value, &byte| value << 7 | u64::from(byte & 0x7f)))
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}
