//! Rewrites protobuf's text format in the binary one, so that one set of readers serves both.

use lowtide_ir::{Budget, Error, Result, Storage, ensure, error};

use super::DataType;
use super::schema::Kind;

const BUFFER_BYTES: u64 = 64 << 10;
const MAX_DEPTH: usize = 100;
const MAX_WORD_BYTES: usize = 1024;
/// Protobuf's own limit.
const MAX_TEXT_BYTES: u64 = 2 << 30;
/// Lengths are written after their content, into a varint of this fixed width.
const LENGTH_BYTES: usize = 5;

pub(super) fn to_binary(file: &Storage, root: Kind, budget: &Budget) -> Result<Storage> {
    ensure!(
        file.size() <= MAX_TEXT_BYTES,
        Unsupported,
        "the text is larger than the limit of 2 GiB. Save the model in the binary format"
    );
    let (buffer, binary) = Default::default();
    let mut rewriter =
        Rewriter { file, budget, buffer, used: 0, offset: 0, line: 1, binary, counted: 0, in_weights: false };
    rewriter.fields(root, None, 0)?;
    rewriter.binary.shrink_to_fit();
    Ok(rewriter.binary.into())
}

struct Rewriter<'a> {
    file: &'a Storage,
    budget: &'a Budget,
    buffer: Vec<u8>,
    used: usize,
    /// Where in the file the buffer ends.
    offset: u64,
    line: u64,
    binary: Vec<u8>,
    /// How much of `binary` has been before the budget.
    counted: usize,
    /// Weights do not count against the budget.
    in_weights: bool,
}

impl Rewriter<'_> {
    fn fields(&mut self, message: Kind, closer: Option<u8>, depth: usize) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, Unsupported, "the file nests deeper than the limit of {MAX_DEPTH} levels");
        while self.token_start()? != closer {
            let name = self.field_name()?;
            let (number, kind) = message.field(&name).unwrap_or((0, Kind::Skipped));
            self.accept(b':')?;
            self.in_weights = name == "tensor_content" && message == Kind::Tensor;
            if !self.accept(b'[')? {
                self.value(number, kind, depth)?;
            } else {
                while !self.accept(b']')? {
                    self.value(number, kind, depth)?;
                    self.accept(b',')?;
                }
            }
            self.in_weights = false;
            let _ = self.accept(b',')? || self.accept(b';')?;
        }
        self.next().map(drop)
    }

    fn field_name(&mut self) -> Result<String> {
        if !self.accept(b'[')? {
            return self.word();
        }
        // The type of an `Any` or an extension, which nothing here reads.
        while self.next()?.ok_or_else(|| self.expected("`]`"))? != b']' {}
        Ok(String::new())
    }

    fn value(&mut self, number: u32, kind: Kind, depth: usize) -> Result<()> {
        self.budget.spend(28)?;
        let start = self.binary.len();
        match self.token_start()? {
            Some(opener @ (b'{' | b'<')) if kind.is_message() => {
                self.next()?;
                let closer = if opener == b'{' { b'}' } else { b'>' };
                self.delimited(number, |rewriter| rewriter.fields(kind, Some(closer), depth + 1))?;
            }
            Some(b'"' | b'\'') if matches!(kind, Kind::Bytes | Kind::Skipped) => {
                self.delimited(number, Self::strings)?
            }
            _ => self.number(number, kind)?,
        }
        if kind == Kind::Skipped {
            self.binary.truncate(start);
        }
        Ok(())
    }

    fn delimited(&mut self, number: u32, content: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.write_varint(u64::from(number) << 3 | 2);
        self.binary.extend([0; LENGTH_BYTES]);
        let start = self.binary.len();
        content(self)?;
        let len = self.binary.len() - start;
        for (index, byte) in self.binary[start - LENGTH_BYTES..start].iter_mut().enumerate() {
            *byte = (len >> (7 * index)) as u8 & 0x7f | if index + 1 < LENGTH_BYTES { 0x80 } else { 0 };
        }
        Ok(())
    }

    fn number(&mut self, number: u32, kind: Kind) -> Result<()> {
        let (word, tag) = (self.word()?, u64::from(number) << 3);
        let real = word.parse::<f64>().or_else(|_| word.trim_end_matches(['f', 'F']).parse()).ok();
        match (kind, parse_int(&word), real) {
            (Kind::Skipped, ..) => {}
            (Kind::Int, Some(value), _) => [tag, value as u64].into_iter().for_each(|part| self.write_varint(part)),
            (Kind::Float, _, Some(value)) => {
                self.write_varint(tag | 5);
                self.binary.extend((value as f32).to_le_bytes());
            }
            (Kind::Double, _, Some(value)) => {
                self.write_varint(tag | 1);
                self.binary.extend(value.to_le_bytes());
            }
            _ => return Err(self.expected(&format!("a value of the field's type, not `{word}`"))),
        }
        Ok(())
    }

    /// Neighbouring strings are one string.
    fn strings(&mut self) -> Result<()> {
        while let Some(quote @ (b'"' | b'\'')) = self.token_start()? {
            self.next()?;
            loop {
                let byte = match self.next()? {
                    None | Some(b'\n') => return Err(self.expected("the end of the string")),
                    Some(b'\\') => self.escape()?,
                    Some(byte) if byte == quote => break,
                    Some(byte) => byte,
                };
                self.binary.push(byte);
            }
        }
        Ok(())
    }

    fn escape(&mut self) -> Result<u8> {
        let (radix, most_digits, mut value) = match self.next()? {
            Some(digit @ b'0'..=b'7') => (8, 2, u32::from(digit - b'0')),
            Some(b'x' | b'X') => (16, 2, 0),
            letter => {
                let known = b"abfnrtv\\'\"?".iter().position(|&known| Some(known) == letter);
                return known.map(|at| b"\x07\x08\x0c\n\r\t\x0b\\'\"?"[at]).ok_or_else(|| self.expected("an escape"));
            }
        };
        for _ in 0..most_digits {
            let Some(digit) = self.peek()?.and_then(|byte| char::from(byte).to_digit(radix)) else { break };
            value = value * radix + digit;
            self.next()?;
        }
        Ok(value as u8)
    }

    fn word(&mut self) -> Result<String> {
        let mut word = String::with_capacity(24);
        self.token_start()?;
        while let Some(byte) = self.peek()?.filter(|byte| byte.is_ascii_alphanumeric() || b"_+-.".contains(byte)) {
            ensure!(word.len() < MAX_WORD_BYTES, Model, "line {} has a word that does not end", self.line);
            word.push(byte.into());
            self.next()?;
        }
        if word.is_empty() { Err(self.expected("a name or a value")) } else { Ok(word) }
    }

    fn accept(&mut self, byte: u8) -> Result<bool> {
        let found = self.token_start()? == Some(byte);
        self.used += usize::from(found);
        Ok(found)
    }

    /// Skips spaces and comments, and gives the byte that follows them.
    fn token_start(&mut self) -> Result<Option<u8>> {
        loop {
            match self.peek()? {
                Some(b'#') => while self.next()?.is_some_and(|byte| byte != b'\n') {},
                Some(byte) if byte.is_ascii_whitespace() => drop(self.next()?),
                other => return Ok(other),
            }
        }
    }

    #[inline(always)]
    fn next(&mut self) -> Result<Option<u8>> {
        let byte = self.peek()?;
        self.used += usize::from(byte.is_some());
        self.line += u64::from(byte == Some(b'\n'));
        Ok(byte)
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<u8>> {
        if self.used == self.buffer.len() {
            self.refill()?;
        }
        Ok(self.buffer.get(self.used).copied())
    }

    #[cold]
    fn refill(&mut self) -> Result<()> {
        let added = self.binary.len().saturating_sub(std::mem::replace(&mut self.counted, self.binary.len()));
        if !self.in_weights {
            self.budget.charge(self.buffer.len(), added)?;
        }
        self.buffer.resize((self.file.size() - self.offset).min(BUFFER_BYTES) as usize, 0);
        self.file.read_at(self.offset, &mut self.buffer)?;
        (self.used, self.offset) = (0, self.offset + self.buffer.len() as u64);
        Ok(())
    }

    fn write_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.binary.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.binary.push(value as u8);
    }

    fn expected(&self, what: &str) -> Error {
        error!(Model, "the text is damaged or cut short: line {} should have {what}", self.line)
    }
}

fn parse_int(word: &str) -> Option<i64> {
    let (sign, digits) = word.strip_prefix('-').map_or((1, word), |digits| (-1, digits));
    let magnitude = match (digits, digits.strip_prefix("0x")) {
        ("true" | "True" | "t", _) => 1,
        ("false" | "False" | "f", _) => 0,
        (_, Some(hexadecimal)) => u64::from_str_radix(hexadecimal, 16).ok()?,
        _ if digits.starts_with("DT_") => DataType::number_of(digits)? as u64,
        _ => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }).ok()?,
    };
    i64::try_from(sign * i128::from(magnitude)).ok()
}
