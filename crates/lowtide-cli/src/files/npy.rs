//! NumPy's .npy format: a Python dict that describes an array, and then its bytes.

use std::io::{self, Write};

use lowtide::{Array, DType, Result, TensorType};
use lowtide_ir::{Layout, bail};

use super::damaged;
use crate::shape::parse_sizes;

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's code for an element type, less its byte order. It has none for bf16.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::BF16 => return None,
        DType::Bool => "b",
        other => &other.name()[..1],
    };
    Some(format!("{kind}{}", dtype.size()))
}

pub fn read(file: &[u8]) -> Result<Array> {
    let unreadable = || damaged(".npy", "its header cannot be read");
    let (header, data) = split_header(file).ok_or_else(unreadable)?;
    let header = String::from_utf8_lossy(header).replace('"', "'");
    let field = |key: &str| Some(header.split_once(&format!("'{key}'"))?.1.split_once(':')?.1.trim_start());
    let (Some(descr), Some(order), Some(shape)) = (field("descr"), field("fortran_order"), field("shape")) else {
        return Err(unreadable());
    };
    // Python 2 wrote its long integers as `3L`.
    let shape = shape.split_inclusive(')').next().and_then(|tuple| parse_sizes(&tuple.replace('L', "")).ok());
    let (dtype, big_endian) = element_type(descr)?;
    let ty = TensorType::new(dtype, shape.ok_or_else(unreadable)?)?;
    let missing = || damaged(".npy", format_args!("{ty} takes {} bytes, and {} are there", ty.bytes(), data.len()));
    let mut array = Array::from_bytes(ty.clone(), data.get(..ty.bytes()).ok_or_else(missing)?)?;
    if big_endian {
        array.bytes_mut().chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    if order.starts_with("True") {
        array = array.select(&Layout::ordered(&ty.shape, &(0..ty.rank()).rev().collect::<Vec<_>>()));
    }
    Ok(array)
}

fn split_header(file: &[u8]) -> Option<(&[u8], &[u8])> {
    match *file.strip_prefix(MAGIC)? {
        [1, _, low, high, ref rest @ ..] => rest.split_at_checked(u16::from_le_bytes([low, high]).into()),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => rest.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize),
        _ => None,
    }
}

/// Also whether it is big-endian.
fn element_type(descr: &str) -> Result<(DType, bool)> {
    let quoted = descr.strip_prefix('\'').and_then(|rest| rest.split('\'').next()).unwrap_or("V");
    let bare = quoted.trim_start_matches(['<', '>', '|', '=']);
    if let Some(dtype) = DType::ALL.into_iter().find(|&dtype| code(dtype).as_deref() == Some(bare)) {
        return Ok((dtype, quoted.starts_with('>')));
    }
    let found = match bare.chars().next() {
        Some('O') => "pickled Python objects, which are never loaded",
        Some('U' | 'S') => "text",
        Some('c') => "complex numbers",
        Some('V') => "records",
        Some('u') => "uint64",
        _ => "elements of a type that models do not take",
    };
    bail!(Input, "it holds {found}. Save an array of plain numbers, as from array.astype('float32') or 'int64'")
}

/// bf16 is written as f32, which holds it exactly.
pub fn write(array: &Array, file: &mut impl Write) -> io::Result<()> {
    let Some(code) = code(array.dtype()) else { return write(&array.clone().cast(DType::F32), file) };
    let sizes: Vec<String> = array.shape().iter().map(usize::to_string).collect();
    let shape = sizes.join(", ") + if sizes.len() == 1 { "," } else { "" };
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The data starts at a multiple of 64 bytes, after the magic, the version, the length and a line feed.
    let prefix = MAGIC.len() + 4;
    let width = (prefix + header.len() + 1).next_multiple_of(64) - prefix - 1;
    file.write_all(&[MAGIC, &[1, 0], &(width as u16 + 1).to_le_bytes()].concat())?;
    writeln!(file, "{header:width$}")?;
    file.write_all(array.bytes())
}
