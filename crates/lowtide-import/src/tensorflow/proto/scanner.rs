//! A tokenizer for protobuf's text format. It reads the file value by value through one small buffer.

use lowtide_error::{Error, Result, ensure, error};
use lowtide_ir::{Budget, Storage};

use super::data_type::DataType;
use crate::protobuf::Number;

const BUFFER_BYTES: u64 = 16 << 10;
const MAX_DEPTH: usize = 100;
const MAX_WORD_BYTES: usize = 1024;

pub(super) struct Scanner<'a> {
    file: &'a Storage,
    budget: &'a Budget,
    buffer: Vec<u8>,
    used: usize,
    /// Where in the file the buffer ends.
    offset: u64,
    line: u64,
    /// Set while a tensor's elements are scanned. That time is proportional to the file's size, and is not charged to
    /// the budget.
    pub in_weights: bool,
}

/// A scanner's progress through the fields of one message.
#[derive(Clone, Default)]
pub(super) struct Cursor {
    /// The name of the field that the latest value belongs to.
    pub field: String,
    in_list: bool,
    after_value: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(file: &'a Storage, offset: u64, budget: &'a Budget) -> Self {
        Self { file, budget, buffer: Vec::new(), used: 0, offset, line: 1, in_weights: false }
    }

    /// Where in the file the next byte is.
    pub fn position(&self) -> u64 {
        self.offset - (self.buffer.len() - self.used) as u64
    }

    /// Moves to the start of the message's next value. If there is none, it moves past `closer` and returns false.
    pub fn next_value(&mut self, cursor: &mut Cursor, closer: Option<u8>) -> Result<bool> {
        loop {
            if cursor.in_list {
                let _ = cursor.after_value && self.accept(b',')?;
                cursor.after_value = true;
                if !self.accept(b']')? {
                    return Ok(true);
                }
            }
            let _ = cursor.after_value && (self.accept(b',')? || self.accept(b';')?);
            if self.token_start()? == closer {
                return self.next().map(|_| false);
            }
            cursor.field = self.field_name()?;
            self.accept(b':')?;
            cursor.in_list = self.accept(b'[')?;
            cursor.after_value = !cursor.in_list;
            if !cursor.in_list {
                return Ok(true);
            }
        }
    }

    /// If the next value is a message, moves into it and returns the byte that will close it. `depth` is its nesting
    /// level.
    pub fn open_message(&mut self, depth: usize) -> Result<Option<u8>> {
        let Some(opener @ (b'{' | b'<')) = self.token_start()? else { return Ok(None) };
        ensure!(depth < MAX_DEPTH, Unsupported, "the file nests deeper than the limit of {MAX_DEPTH} levels");
        self.next()?;
        Ok(Some(if opener == b'{' { b'}' } else { b'>' }))
    }

    pub fn is_at_string(&mut self) -> Result<bool> {
        Ok(matches!(self.token_start()?, Some(b'"' | b'\'')))
    }

    pub fn skip_value(&mut self, depth: usize) -> Result<()> {
        self.budget.spend(28)?;
        if let Some(closer) = self.open_message(depth)? {
            let mut cursor = Cursor::default();
            while self.next_value(&mut cursor, Some(closer))? {
                self.skip_value(depth + 1)?;
            }
            return Ok(());
        }
        if self.is_at_string()? { self.skip_string().map(drop) } else { self.word().map(drop) }
    }

    /// Skips a string, and returns its length after unescaping.
    pub fn skip_string(&mut self) -> Result<u64> {
        let (mut quote, mut len) = (None, 0);
        while self.string_byte(&mut quote)?.is_some() {
            len += 1;
        }
        Ok(len)
    }

    /// Reads the next byte of a string. `quote` tracks the open quote, and starts as `None`. Adjacent string literals
    /// count as one string.
    #[inline]
    pub fn string_byte(&mut self, quote: &mut Option<u8>) -> Result<Option<u8>> {
        loop {
            if quote.is_none() {
                if !self.is_at_string()? {
                    return Ok(None);
                }
                *quote = self.next()?;
            }
            match self.next()? {
                None | Some(b'\n') => return Err(self.expected("the end of the string")),
                Some(b'\\') => return self.escape().map(Some),
                byte if byte == *quote => *quote = None,
                byte => return Ok(byte),
            }
        }
    }

    /// The bits of a number, as the binary format has them.
    pub fn number(&mut self, kind: Number) -> Result<u64> {
        let word = self.word()?;
        let real = || word.parse::<f64>().or_else(|_| word.trim_end_matches(['f', 'F']).parse()).ok();
        let bits = match kind {
            Number::Int => parse_int(&word).map(|value| value as u64),
            Number::Float => real().map(|value| (value as f32).to_bits().into()),
            Number::Double => real().map(f64::to_bits),
        };
        bits.ok_or_else(|| self.expected(&format!("a value of the field's type, not `{word}`")))
    }

    fn field_name(&mut self) -> Result<String> {
        if !self.accept(b'[')? {
            return self.word();
        }
        // A name in brackets is the type of an `Any` or an extension, which the importer never reads.
        while self.next()?.ok_or_else(|| self.expected("`]`"))? != b']' {}
        Ok(String::new())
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
        if !self.in_weights {
            self.budget.spend(self.buffer.len())?;
        }
        self.buffer.resize((self.file.size() - self.offset).min(BUFFER_BYTES) as usize, 0);
        self.file.read_at(self.offset, &mut self.buffer)?;
        (self.used, self.offset) = (0, self.offset + self.buffer.len() as u64);
        Ok(())
    }

    pub fn expected(&self, what: &str) -> Error {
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
