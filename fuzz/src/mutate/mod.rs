//! Mutations that mostly keep a file well formed, so that they reach the operators. The rest are libFuzzer's own.

mod protobuf;

use std::ops::Range;

use self::protobuf::read_varint;
use crate::case::{CALL, Case};

/// Mutates one member of a case, for `fuzz_mutator!`. Any of `operators` may be replaced by another.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32, operators: &[String]) -> usize {
    let (mut case, mut mutator) = (Case::parse(&data[..size]), Mutator { state: seed.into(), operators });
    let weight = |(name, content): &(String, Vec<u8>)| match name.rsplit('.').next() {
        Some(CALL) => 6,
        Some("model" | "py" | "json") => 8 * (content.len() + 1).ilog2().saturating_sub(6) as usize + 1,
        Some("pkl" | "index") => 8,
        _ => usize::from(content.len() <= 64),
    };
    let choices: Vec<usize> =
        case.members.iter().enumerate().flat_map(|(at, member)| std::iter::repeat_n(at, weight(member))).collect();
    if let Some(&chosen) = choices.get(mutator.below(choices.len())) {
        let content = &mut case.members[chosen].1;
        *content = match mutator.below(8) {
            0 => mutator.bytes(content),
            _ if is_text(content) => mutator.text(content),
            _ => mutator.message(content, content).unwrap_or_else(|| mutator.bytes(content)),
        };
    }
    let bytes = case.to_bytes();
    if bytes.len() > max_size {
        return size.min(max_size);
    }
    data[..bytes.len()].copy_from_slice(&bytes);
    bytes.len()
}

pub(crate) fn is_text(bytes: &[u8]) -> bool {
    bytes.iter().take(256).all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
}

pub(crate) struct Mutator<'a> {
    state: u64,
    operators: &'a [String],
}

impl Mutator<'_> {
    /// Returns a random number below `limit`, or 0 if `limit` is 0.
    pub fn below(&mut self, limit: usize) -> usize {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.state >> 33) as usize % limit.max(1)
    }

    /// Returns a small integer, or one next to a power of two, where overflows and limits are likeliest to show.
    pub fn integer(&mut self) -> i64 {
        const POWERS: [u32; 12] = [4, 8, 15, 20, 23, 24, 31, 32, 40, 44, 62, 63];
        let near = 1i64.wrapping_shl(POWERS[self.below(POWERS.len())]).wrapping_sub(self.below(2) as i64);
        match self.below(8) {
            0 => near.wrapping_neg(),
            1 | 2 => near,
            3 => 0,
            _ => self.below(14) as i64 - 4,
        }
    }

    pub fn bytes(&mut self, content: &[u8]) -> Vec<u8> {
        let mut changed = [content, &[0; 64]].concat();
        let size = libfuzzer_sys::fuzzer_mutate(&mut changed, content.len(), content.len() + 64);
        changed.truncate(size);
        changed
    }

    /// Returns a replacement for a word: another operator for an operator, and otherwise some word of `whole`.
    pub fn word_for(&mut self, word: &[u8], whole: &[u8]) -> Vec<u8> {
        if self.operators.iter().any(|operator| operator.as_bytes() == word) {
            return self.operators[self.below(self.operators.len())].clone().into();
        }
        whole[self.word(whole, u8::is_ascii_alphabetic)].to_vec()
    }

    /// Picks a run of letters, digits and underscores with a first byte that `starts` accepts.
    fn word(&mut self, text: &[u8], starts: fn(&u8) -> bool) -> Range<usize> {
        let continues = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let is_start = |&at: &usize| (starts(&text[at]) || text[at] == b'_') && (at == 0 || !continues(&text[at - 1]));
        let from = self.below(text.len());
        let start = (from..text.len()).chain(0..from).find(is_start).unwrap_or(from);
        start..start + text[start..].iter().take_while(|byte| continues(byte)).count()
    }

    /// Picks the text between two commas, brackets or ends of lines.
    fn item(&mut self, text: &[u8]) -> Range<usize> {
        let from = self.below(text.len());
        let start = text[..from].iter().rposition(|byte| b",([{\n".contains(byte)).map_or(0, |at| at + 1);
        let mut open = 0;
        let inside = |byte: &&u8| {
            open += i32::from(b"([{".contains(byte)) - i32::from(b")]}".contains(byte));
            open > 0 || (open == 0 && !b",\n".contains(byte))
        };
        start..start + text[start..].iter().take_while(inside).count()
    }

    fn text(&mut self, text: &[u8]) -> Vec<u8> {
        const LITERALS: [&str; 12] =
            ["None", "True", "False", "[]", "[0]", "[-1, 0]", "0.", "-1.5", "1e300", "inf", "\"\"", "null"];
        let (place, replacement) = match self.below(12) {
            0..=4 => {
                let digits = self.word(text, u8::is_ascii_digit);
                let sign = usize::from(text[..digits.start].ends_with(b"-"));
                (digits.start - sign..digits.end, self.integer().to_string().into())
            }
            5..=7 => {
                let word = self.word(text, u8::is_ascii_alphabetic);
                (word.clone(), self.word_for(&text[word], text))
            }
            8 => (self.item(text), LITERALS[self.below(LITERALS.len())].into()),
            9 => (self.item(text), text[self.item(text)].to_vec()),
            // Drops an item with what ends it, or repeats one.
            choice => {
                let item = self.item(text);
                let item = item.start..text.len().min(item.end + 1);
                (item.clone(), text[item].repeat(if choice == 10 { 0 } else { 2 }))
            }
        };
        [&text[..place.start], &replacement, &text[place.end..]].concat()
    }
}

/// Gives each block of a checkpoint's index the checksum that it now needs.
pub fn mend_checksums(index: &mut [u8]) -> Option<()> {
    let handle = |bytes: &mut &[u8]| Some((read_varint(bytes)? as usize, read_varint(bytes)? as usize));
    let mut footer = index.get(index.len().checked_sub(48)?..)?;
    let (start, size) = handle(&mut footer).and_then(|_| handle(&mut footer))?;
    let (mut blocks, mut entries) = (vec![(start, size)], index.get(start..)?.get(..size)?);
    let mut next = || {
        let [_, key, value] = [(); 3].map(|()| read_varint(&mut entries).map(|len| len as usize));
        entries.split_off(..key?)?;
        handle(&mut entries.split_off(..value?)?)
    };
    blocks.extend(std::iter::from_fn(&mut next));
    for (start, size) in blocks {
        let (block, trailer) = index.get_mut(start..)?.split_at_mut_checked(size.checked_add(1)?)?;
        *trailer.first_chunk_mut()? = crc32c::crc32c(block).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    }
    Some(())
}

/// Operators as files spell them, without a namespace.
pub fn bare_names(operators: Vec<impl AsRef<str>>) -> Vec<String> {
    operators.iter().filter_map(|name| name.as_ref().rsplit([':', '.']).next()).map(str::to_owned).collect()
}
