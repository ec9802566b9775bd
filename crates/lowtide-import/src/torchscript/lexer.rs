//! Splits TorchScript source into tokens, turning indentation into `Indent` and `Dedent`.

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Budget, Lease};

/// Names are compared and hashed at every step, so their length is limited.
pub(super) const MAX_NAME_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) enum Token<'a> {
    Name(&'a str),
    Number(&'a str),
    /// A string literal without its quotes, and still escaped.
    Str(&'a str),
    Symbol(u8),
    Newline,
    Indent,
    Dedent,
    End,
}

pub(super) fn tokenize<'a>(source: &'a str, budget: &Budget) -> Result<(Vec<Token<'a>>, Lease)> {
    let (mut lease, mut counted) = (budget.lease(0)?, 0);
    let bytes = source.as_bytes();
    let scan = |from: usize, keep: fn(u8) -> bool| from + bytes[from..].iter().take_while(|&&byte| keep(byte)).count();
    let mut tokens = Vec::new();
    let mut indents = vec![0];
    let mut open_brackets = 0usize;
    let (mut at, mut line_start) = (0, Some(0));
    while let Some(&byte) = bytes.get(at) {
        let start = at;
        at += 1;
        match byte {
            b' ' | b'\t' | b'\r' => continue,
            b'#' => {
                at = scan(at, |byte| byte != b'\n');
                continue;
            }
            b'\n' => {
                if open_brackets == 0 {
                    tokens.extend(line_start.is_none().then_some(Token::Newline));
                    line_start = Some(at);
                }
                continue;
            }
            _ => {}
        }
        if let Some(line_start) = line_start.take() {
            indent_to(start - line_start, &mut indents, &mut tokens);
        }
        budget.spend(8)?;
        lease.grow(size_of::<Token>() * (tokens.len() - std::mem::replace(&mut counted, tokens.len())))?;
        tokens.push(match byte {
            b'0'..=b'9' => {
                at = end_of_number(bytes, at);
                Token::Number(&source[start..at])
            }
            b'"' | b'\'' => {
                while bytes.get(at).is_some_and(|&next| next != byte) {
                    at += if bytes[at] == b'\\' { 2 } else { 1 };
                }
                let text = source.get(start + 1..at).filter(|_| at < bytes.len());
                at += 1;
                Token::Str(text.ok_or_else(|| error!(Model, "a string is not closed"))?)
            }
            _ if is_name_byte(byte) => {
                at = scan(at, is_name_byte);
                ensure!(at - start <= MAX_NAME_BYTES, Unsupported, "a name passes the limit of {MAX_NAME_BYTES} bytes");
                Token::Name(&source[start..at])
            }
            _ => {
                match byte {
                    b'(' | b'[' | b'{' => open_brackets += 1,
                    b')' | b']' | b'}' if open_brackets == 0 => bail!(Model, "a bracket closes but never opened"),
                    b')' | b']' | b'}' => open_brackets -= 1,
                    _ => {}
                }
                Token::Symbol(byte)
            }
        });
    }
    tokens.extend(line_start.is_none().then_some(Token::Newline));
    indent_to(0, &mut indents, &mut tokens);
    tokens.shrink_to_fit();
    Ok((tokens, lease))
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

fn end_of_number(bytes: &[u8], mut at: usize) -> usize {
    while let Some(&byte) = bytes.get(at) {
        let exponent_sign = matches!(byte, b'+' | b'-') && bytes[at - 1] == b'e';
        if !(byte.is_ascii_alphanumeric() || byte == b'.' || exponent_sign) {
            break;
        }
        at += 1;
    }
    at
}

fn indent_to(column: usize, indents: &mut Vec<usize>, tokens: &mut Vec<Token<'_>>) {
    while indents.pop_if(|open| *open > column).is_some() {
        tokens.push(Token::Dedent);
    }
    if indents.last().is_some_and(|&open| open < column) {
        indents.push(column);
        tokens.push(Token::Indent);
    }
}

/// Undoes the escapes of a string literal. PyTorch writes unprintable bytes in octal.
pub(super) fn unescape(text: &str) -> String {
    let mut bytes = text.bytes().peekable();
    let mut plain = Vec::with_capacity(text.len());
    while let Some(byte) = bytes.next() {
        let escaped = if byte == b'\\' { bytes.next() } else { None };
        plain.push(match escaped {
            None => byte,
            Some(b'a') => 7,
            Some(b'b') => 8,
            Some(b't') => b'\t',
            Some(b'n') => b'\n',
            Some(b'v') => 11,
            Some(b'f') => 12,
            Some(b'r') => b'\r',
            Some(first @ b'0'..=b'7') => {
                let rest = std::iter::from_fn(|| bytes.next_if(u8::is_ascii_digit)).take(2);
                rest.fold(first - b'0', |value, digit| value.wrapping_mul(8).wrapping_add(digit - b'0'))
            }
            Some(other) => other,
        });
    }
    String::from_utf8_lossy(&plain).into_owned()
}
