//! Translates protobuf's text format to the binary one, so that one set of parsers serves both.
//!
//! The elements of tensors are not translated. They are only counted, and stay in the text.

use lowtide_error::{Result, ensure};
use lowtide_ir::{Budget, Lease, Storage};

use super::scanner::{Cursor, Scanner};
use super::schema::Kind;
use super::text_elements::{TEXT_ELEMENTS_FIELD, TextElements};
use crate::protobuf::{Message, Number};

/// The largest text file, which is protobuf's own limit.
const MAX_TEXT_BYTES: u64 = 2 << 30;
/// A length is only known after its content is written, so this many bytes are reserved for a padded varint.
const LENGTH_BYTES: usize = 5;

pub(super) fn to_binary(file: Storage, root: Kind, budget: &Budget) -> Result<Message> {
    ensure!(
        file.size() <= MAX_TEXT_BYTES,
        Unsupported,
        "the text is larger than the limit of 2 GiB. Save the model in the binary format"
    );
    let scanner = Scanner::new(&file, 0, budget);
    let mut rewriter = Rewriter { scanner, budget, binary: Vec::new(), lease: budget.lease(0)? };
    rewriter.fields(root, None, 0)?;
    let Rewriter { binary, lease, .. } = rewriter;
    Ok(Message::rewritten(binary, lease, file, budget))
}

struct Rewriter<'a> {
    scanner: Scanner<'a>,
    budget: &'a Budget,
    binary: Vec<u8>,
    /// Accounts for the capacity of `binary`.
    lease: Lease,
}

impl Rewriter<'_> {
    fn fields(&mut self, message: Kind, closer: Option<u8>, depth: usize) -> Result<()> {
        let (mut cursor, mut text_elements) = (Cursor::default(), TextElements::starting_at(self.scanner.position()));
        while self.scanner.next_value(&mut cursor, closer)? {
            let (number, kind) = message.field(&cursor.field).unwrap_or((0, Kind::Skipped));
            self.scanner.in_weights = message == Kind::Tensor && TextElements::holds_elements(number);
            match kind {
                _ if self.scanner.in_weights => text_elements.count_value(number, &mut self.scanner)?,
                Kind::Skipped => self.scanner.skip_value(depth)?,
                _ => self.value(number, kind, depth)?,
            }
        }
        self.scanner.in_weights = false;
        if message == Kind::Tensor {
            let summary = text_elements.summary(self.scanner.position() - 1);
            self.delimited(TEXT_ELEMENTS_FIELD, |this| {
                summary.into_iter().try_for_each(|value| this.write_varint(value))
            })?;
        }
        Ok(())
    }

    fn value(&mut self, number: u32, kind: Kind, depth: usize) -> Result<()> {
        self.budget.spend(28)?;
        let tag = u64::from(number) << 3;
        match kind {
            Kind::Int => {
                let value = self.scanner.number(Number::Int)?;
                self.write_varint(tag).and_then(|()| self.write_varint(value))
            }
            Kind::Float => {
                let bits = self.scanner.number(Number::Float)? as u32;
                self.write_varint(tag | 5).and_then(|()| self.write(&bits.to_le_bytes()))
            }
            Kind::Bytes if self.scanner.is_at_string()? => self.delimited(number, Self::string),
            _ => match self.scanner.open_message(depth)?.filter(|_| kind.is_message()) {
                Some(closer) => self.delimited(number, |this| this.fields(kind, Some(closer), depth + 1)),
                None => Err(self.scanner.expected("a value of the field's type")),
            },
        }
    }

    fn delimited(&mut self, number: u32, content: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.write_varint(u64::from(number) << 3 | 2)?;
        self.write(&[0; LENGTH_BYTES])?;
        let start = self.binary.len();
        content(self)?;
        let len = self.binary.len() - start;
        for (index, byte) in self.binary[start - LENGTH_BYTES..start].iter_mut().enumerate() {
            *byte = (len >> (7 * index)) as u8 & 0x7f | if index + 1 < LENGTH_BYTES { 0x80 } else { 0 };
        }
        Ok(())
    }

    fn string(&mut self) -> Result<()> {
        let mut quote = None;
        while let Some(byte) = self.scanner.string_byte(&mut quote)? {
            self.write(&[byte])?;
        }
        Ok(())
    }

    fn write_varint(&mut self, mut value: u64) -> Result<()> {
        while value >= 0x80 {
            self.write(&[value as u8 | 0x80])?;
            value >>= 7;
        }
        self.write(&[value as u8])
    }

    /// Appends `bytes`, which must be fewer than the 1,024 that the buffer grows by.
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.binary.capacity() - self.binary.len() < bytes.len() {
            let more = 1024 + self.binary.len() / 8;
            self.lease.grow(more)?;
            self.binary.reserve_exact(more);
        }
        self.binary.extend_from_slice(bytes);
        Ok(())
    }
}
