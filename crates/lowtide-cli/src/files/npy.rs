//! Reads and writes NumPy's .npy format: a magic string, a version, a Python dict that describes the array, and then
//! the elements.

use std::io::{self, Read};

use lowtide::{DType, Result, Tensor, TensorType};
use lowtide_error::{bail, ensure};
use lowtide_ir::Layout;

use super::damaged;
use crate::host_memory;
use crate::shape::parse_sizes;

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// The longest header. NumPy itself refuses one of a hundredth of this size.
const MAX_HEADER_BYTES: usize = 1 << 20;

/// The bytes that are read at a time from a Fortran-order file. It is a multiple of every element's size.
const PIECE_BYTES: usize = 1 << 16;

/// Returns NumPy's code for an element type, without the byte order. NumPy has none for bf16.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::BF16 => return None,
        DType::Bool => "b",
        other => &other.name()[..1],
    };
    Some(format!("{kind}{}", dtype.size()))
}

/// Reads an array straight into a new tensor. `length` is the size of the file, or `None` for a pipe.
pub fn read(mut file: impl Read, length: Option<u64>) -> Result<Tensor<'static>> {
    let unreadable = || damaged(".npy", "its header cannot be read");
    let header = read_header(&mut file).ok_or_else(unreadable)?;
    let header = String::from_utf8_lossy(&header).replace('"', "'");
    let field = |key: &str| Some(header.split_once(&format!("'{key}'"))?.1.split_once(':')?.1.trim_start());
    let (Some(descr), Some(order), Some(shape)) = (field("descr"), field("fortran_order"), field("shape")) else {
        return Err(unreadable());
    };
    // Python 2 wrote its long integers as `3L`.
    let shape = shape.split_inclusive(')').next().and_then(|tuple| parse_sizes(&tuple.replace('L', "")).ok());
    let (dtype, big_endian) = element_type(descr)?;
    let ty = TensorType::new(dtype, shape.ok_or_else(unreadable)?)?;
    let missing = |cause| damaged(".npy", format_args!("{ty} takes {} bytes: {cause}", ty.bytes()));
    if length.is_some_and(|length| length < ty.bytes() as u64) {
        return Err(missing(io::ErrorKind::UnexpectedEof.into()));
    }
    host_memory::check(ty.bytes(), format_args!("an array of {ty}"))?;
    let mut tensor = Tensor::zeros(dtype, &ty.shape)?;
    let bytes = tensor.as_bytes_mut()?;
    if order.starts_with("True") { read_fortran_order(&mut file, &ty, bytes) } else { file.read_exact(bytes) }
        .map_err(missing)?;
    if big_endian {
        bytes.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    let mut rest = Vec::new();
    file.take(MAGIC.len() as u64).read_to_end(&mut rest).map_err(|cause| damaged(".npy", cause))?;
    ensure!(rest != MAGIC, Input, "it holds several arrays, saved one after another. Stack them, or use numpy.savez");
    Ok(tensor)
}

fn read_header(file: &mut impl Read) -> Option<Vec<u8>> {
    let (mut start, mut length) = ([0; 8], [0; 4]);
    file.read_exact(&mut start).ok()?;
    match start.strip_prefix(MAGIC)? {
        [1, _] => file.read_exact(&mut length[..2]).ok()?,
        [2 | 3, _] => file.read_exact(&mut length).ok()?,
        _ => return None,
    }
    let mut header = vec![0; Some(u32::from_le_bytes(length) as usize).filter(|&length| length <= MAX_HEADER_BYTES)?];
    file.read_exact(&mut header).ok().map(|()| header)
}

/// Reads a file in which the first axis varies fastest. Each element goes straight to its row-major position, so the
/// array is held only once.
fn read_fortran_order(file: &mut impl Read, ty: &TensorType, bytes: &mut [u8]) -> io::Result<()> {
    let reversed_axes: Vec<_> = (0..ty.rank()).rev().collect();
    let mut positions = Layout::contiguous(&ty.shape).permuted(&reversed_axes).positions();
    let (size, mut piece) = (ty.dtype.size(), Vec::new());
    for start in (0..bytes.len()).step_by(PIECE_BYTES) {
        piece.resize(PIECE_BYTES.min(bytes.len() - start), 0);
        file.read_exact(&mut piece)?;
        for (element, position) in piece.chunks(size).zip(&mut positions) {
            bytes[position * size..][..size].copy_from_slice(element);
        }
    }
    Ok(())
}

/// Parses the header's `descr` into an element type, and whether it is big-endian.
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

/// Returns everything that comes before the elements of an array, which must not be bf16.
///
/// As in NumPy's own files, there is padding for the first axis to grow. The header's length therefore does not depend
/// on that size, and it can be rewritten in place.
pub fn header(ty: &TensorType) -> Vec<u8> {
    const GROWTH_DIGITS: usize = 21;
    let sizes: Vec<String> = ty.shape.iter().map(usize::to_string).collect();
    let (code, shape) =
        (code(ty.dtype).unwrap_or_default(), sizes.join(", ") + if sizes.len() == 1 { "," } else { "" });
    let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    let spare = GROWTH_DIGITS - sizes.first().map_or(0, String::len);
    // The elements must start at a multiple of 64 bytes. The magic, the version, the length and a line feed count too.
    let prefix = MAGIC.len() + 4;
    let width = (prefix + text.len() + spare + 1).next_multiple_of(64) - prefix - 1;
    [MAGIC, &[1, 0], &(width as u16 + 1).to_le_bytes(), format!("{text:width$}\n").as_bytes()].concat()
}
