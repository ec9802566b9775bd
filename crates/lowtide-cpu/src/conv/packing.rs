//! The layout of packed filters, and a packer that streams a filter into it.
//!
//! A filter arrives with one row for each output channel. The output channels are cut into *panels* as wide as a tile
//! of the microkernel. A panel has one row for each *term* of the sum, and a kernel reads it from start to end.
//!
//! ```text
//!                          output channels
//!                        panel 0      panel 1
//! tap (0, 0), input 0   [w w w w]    [w w 0 0]     Each panel is contiguous,
//! tap (0, 0), input 1   [w w w w]    [w w 0 0]     and the next one follows it.
//! ...
//! tap (0, 1), input 0   [w w w w]    [w w 0 0]
//! ```
//!
//! Normally each group has its own panels. When groups are very small, as in a depthwise layer, the packing is
//! *lanewise*: a panel is one vector wide and holds several whole groups.

use std::ops::Range;

use lowtide_compile::{FilterShape, ReadRows, WriteBytes};
use lowtide_error::Result;
use lowtide_ir::Array;

use crate::copy::load_transposed;
use crate::memory;
use crate::ranges::pieces;
use crate::simd::{MAX_LANES, Simd, Vector, dispatch, unroll};

/// The number of floats that are read or written at a time.
const CHUNK: usize = 64 << 10;
/// The packer holds one whole panel in memory, so a filter with very long rows gets narrower panels to stay within this
/// size.
const MAX_PANEL_FLOATS: usize = 2 << 20;
/// The last panel of each group is padded to whole vectors if that adds at most this many floats in all, or at most
/// 1/32 of the filter.
const FREE_PADDING: usize = 8 << 10;

/// The layout of one filter for one instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    pub shape: FilterShape,
    pub simd: Simd,
    /// The number of terms in each output's sum, which is the number of rows in a panel.
    pub depth: usize,
    /// Whether a panel is one vector of whole groups.
    pub is_lanewise: bool,
    /// The width of a full panel.
    width: usize,
    /// The number of channels that are cut into panels together: those of one group, or all of them if the packing is
    /// lanewise.
    span: usize,
    /// The span including the padding of its last panel.
    padded_span: usize,
}

/// The place of a panel in the packed filter, and the output channels that it computes.
#[derive(Clone, Copy)]
pub struct Panel {
    /// The number of floats before it in the packed filter.
    pub offset: usize,
    /// The number of floats in each row, including any padding.
    pub stride: usize,
    /// Its first output channel.
    pub channel: usize,
    /// Its number of output channels.
    pub width: usize,
    pub group: usize,
}

impl Packing {
    pub fn new(shape: &FilterShape, simd: Simd) -> Self {
        let lanes = simd.lanes();
        let FilterShape { groups, outputs, inputs, .. } = *shape;
        // A group that fills a whole vector is faster lanewise only with a window of width 3, for which there is a
        // kernel that shares loads between neighbouring pixels.
        let is_small = outputs < lanes || (inputs == lanes && shape.width == 3);
        let is_lanewise = groups > 1 && is_small && lanes.is_multiple_of(outputs) && inputs <= outputs;
        let span = if is_lanewise { shape.rows() } else { outputs };
        let mut width = if is_lanewise { lanes } else { simd.panel() };
        while width > lanes && width * shape.row_len() > MAX_PANEL_FLOATS {
            width /= 2;
        }
        let padding = (span.next_multiple_of(lanes) - span) * (shape.rows() / span) * shape.row_len();
        let pads = is_lanewise || padding <= FREE_PADDING.max(shape.rows() * shape.row_len() / 32);
        let padded_span = if pads { span.next_multiple_of(lanes) } else { span };
        Self { shape: *shape, simd, depth: shape.row_len(), is_lanewise, width, span, padded_span }
    }

    /// The size of the packed filter. It ends with one spare vector, so that the last row of an unpadded panel can be
    /// read in whole vectors.
    pub fn bytes(&self) -> usize {
        (self.shape.rows() / self.span * self.padded_span * self.shape.row_len() + MAX_LANES) * size_of::<f32>()
    }

    pub fn panel_count(&self) -> usize {
        self.span.div_ceil(self.width) * if self.is_lanewise { 1 } else { self.shape.groups }
    }

    pub fn panel(&self, index: usize) -> Panel {
        let each = self.span.div_ceil(self.width);
        let (group, first) = (index / each, index % each * self.width);
        Panel {
            offset: (group * self.padded_span + first) * self.depth,
            stride: self.width.min(self.padded_span - first),
            channel: group * self.span + first,
            width: self.width.min(self.span - first),
            group,
        }
    }

    /// The panels that hold a range of the filter's rows. It panics unless the range starts and ends at the edges of
    /// panels.
    pub fn panels_of(&self, rows: &Range<usize>) -> Range<usize> {
        let before = |row: usize| row / self.span * self.span.div_ceil(self.width) + row % self.span / self.width;
        let panels = before(rows.start)..before(rows.end);
        let last = self.panel(panels.end - 1);
        assert!((self.panel(panels.start).channel..last.channel + last.width) == *rows, "rows that split a panel");
        panels
    }

    /// The memory that [`Packing::pack`] uses, which is its own buffer and one chunk of the source's rows.
    pub fn working_bytes(&self) -> usize {
        let row_len = self.shape.row_len();
        (self.buffer_len() + CHUNK.clamp(row_len, self.shape.rows() * row_len)) * size_of::<f32>()
    }

    /// The number of floats in one panel, plus a staging area for one vector's worth of source rows.
    fn buffer_len(&self) -> usize {
        (self.panel(0).stride + self.simd.lanes().min(self.span)) * self.shape.row_len()
    }

    /// Reads the filter's rows in order, and writes the packed filter one panel at a time.
    pub fn pack(&self, read: &mut ReadRows, write: &mut WriteBytes) -> Result<()> {
        let (row_len, lanes) = (self.shape.row_len(), self.simd.lanes());
        let mut rows = RowReader { read, shape: self.shape, chunk: None, chunk_rows: 0..0 };
        let mut buffer = Buffer::new(self.buffer_len())?;
        let (packed, staging) = buffer.floats().split_at_mut(self.panel(0).stride * row_len);
        for panel in (0..self.panel_count()).map(|index| self.panel(index)) {
            let packed = &mut packed[..panel.stride * row_len];
            for columns in pieces(panel.width, lanes) {
                let source = rows.get(panel.channel + columns.start..panel.channel + columns.end, staging)?;
                let (target, reach) =
                    (packed[columns.start..].as_mut_ptr(), [panel.stride, panel.stride - columns.start]);
                // SAFETY: `source` is a slice of `columns.len()` rows. `packed` is a slice of `row_len` rows of
                // `panel.stride` floats, and `reach` ends each store within its row.
                unsafe {
                    dispatch!(self.simd, interleave(&self.shape, source.as_ptr(), columns.len(), None, target, reach))
                };
            }
            packed.chunks(CHUNK).try_for_each(|chunk| write(bytemuck::cast_slice(chunk)))?;
        }
        write(&[0; MAX_LANES * size_of::<f32>()])
    }
}

/// Transposes `count` rows of the filter, at most `LANES`, into columns of a panel, and multiplies each by its factor.
/// It also reorders the terms from input-major to tap-major, and writes zeros in the padding.
///
/// The panel's rows are `stride` floats apart, and `row_rest` is the distance from `target` to the end of its row.
///
/// # Safety
/// `rows` must be readable for `count * shape.row_len()` floats, and need not be aligned. `target` must be writable by
/// this thread alone for `min(row_rest, LANES)` floats in each of `shape.row_len()` rows.
#[inline(always)]
pub unsafe fn interleave<V: Vector>(
    shape: &FilterShape,
    rows: *const f32,
    count: usize,
    factors: Option<V>,
    target: *mut f32,
    [stride, row_rest]: [usize; 2],
) {
    let (row_len, taps) = (shape.row_len(), shape.height * shape.width);
    let (mut input, mut tap) = (0, 0);
    for first in (0..row_len).step_by(V::LANES) {
        // SAFETY: the loads end at `count` rows and `row_len` terms. `tap * inputs + input` is below `row_len`, and
        // each store ends at `row_rest`. These are the bounds that the caller guarantees.
        unsafe {
            let square = load_transposed::<V>(rows.wrapping_add(first), row_len as isize, count, row_len - first);
            unroll!(long line < MAX_LANES => {
                if line < V::LANES && first + line < row_len {
                    let weights = if let Some(factors) = factors { square[line] * factors } else { square[line] };
                    weights.store_some(target.add((tap * shape.inputs + input) * stride), row_rest);
                    (input, tap) = if tap + 1 == taps { (input + 1, 0) } else { (input, tap + 1) };
                }
            });
        }
    }
}

/// The packer's working memory. A large buffer is mapped directly, because `malloc` might not return it to the system.
enum Buffer {
    Small(Vec<f32>),
    Large(lowtide_os::Mapping),
}

impl Buffer {
    fn new(floats: usize) -> Result<Self> {
        Ok(if floats <= CHUNK { Self::Small(vec![0.0; floats]) } else { Self::Large(memory::map(floats * 4)?) })
    }

    fn floats(&mut self) -> &mut [f32] {
        match self {
            Self::Small(floats) => floats,
            Self::Large(mapping) => bytemuck::cast_slice_mut(mapping),
        }
    }
}

/// Reads a filter in chunks, and hands out its rows in ranges that need not match those chunks.
struct RowReader<'a, 'b> {
    read: &'a mut ReadRows<'b>,
    shape: FilterShape,
    chunk: Option<Array>,
    /// The rows that `chunk` holds.
    chunk_rows: Range<usize>,
}

impl RowReader<'_, '_> {
    /// Returns some rows, which must directly follow those of the previous call. They are copied into `staging` if they
    /// span more than one chunk.
    fn get<'a>(&'a mut self, rows: Range<usize>, staging: &'a mut [f32]) -> Result<&'a [f32]> {
        let row_len = self.shape.row_len();
        let mut next = rows.start;
        while next < rows.end {
            if next == self.chunk_rows.end {
                let count = (CHUNK / row_len).max(1);
                let count = if count > MAX_LANES { count - count % MAX_LANES } else { count };
                self.chunk_rows = next..self.shape.rows().min(next + count);
                self.chunk = None;
                self.chunk = Some((self.read)(self.chunk_rows.clone())?);
            }
            let part = next..rows.end.min(self.chunk_rows.end);
            if part == rows {
                return Ok(self.chunk_slice(part));
            }
            let target = &mut staging[(next - rows.start) * row_len..][..part.len() * row_len];
            next = part.end;
            target.copy_from_slice(self.chunk_slice(part));
        }
        Ok(&staging[..rows.len() * row_len])
    }

    fn chunk_slice(&self, rows: Range<usize>) -> &[f32] {
        let (floats, row_len) = (self.chunk.as_ref().map_or(&[][..], Array::as_slice), self.shape.row_len());
        &floats[(rows.start - self.chunk_rows.start) * row_len..][..rows.len() * row_len]
    }
}
