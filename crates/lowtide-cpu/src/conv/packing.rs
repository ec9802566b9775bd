//! The layout of packed filters.
//!
//! Output channels are cut into panels. A panel has one row for each tap and input channel, in that order, holding that
//! weight for all its output channels. So a kernel reads a filter from start to end.

use std::ops::Range;

use lowtide_compile::{FilterShape, ReadRows, WriteBytes};
use lowtide_error::Result;
use lowtide_ir::Array;

use crate::copy::load_transposed;
use crate::memory;
use crate::ranges::pieces;
use crate::simd::{MAX_LANES, Simd, Vector, dispatch, unroll};

/// The floats that are read or written at a time.
const CHUNK: usize = 64 << 10;
/// Packing holds one whole panel, so filters with very long rows get narrower ones.
const MAX_PANEL_FLOATS: usize = 2 << 20;
/// Padding to whole vectors is allowed up to this many floats, or a 32nd of the filter.
const FREE_PADDING: usize = 8 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Packing {
    pub shape: FilterShape,
    pub simd: Simd,
    /// The terms in each output's sum.
    pub depth: usize,
    /// Groups are so small that a panel is one vector of whole groups. Otherwise each has panels of its own.
    pub is_lanewise: bool,
    /// The width of a full panel.
    width: usize,
    /// The channels that are cut into panels together: a group's, or all if it is lanewise.
    span: usize,
    /// The same with the padding of its last panel.
    padded_span: usize,
}

/// Where a panel is in the filter, and which channels it is for.
#[derive(Clone, Copy)]
pub struct Panel {
    pub offset: usize,
    pub stride: usize,
    pub channel: usize,
    pub width: usize,
    pub group: usize,
}

impl Packing {
    pub fn new(shape: &FilterShape, simd: Simd) -> Self {
        let lanes = simd.lanes();
        let FilterShape { groups, outputs, inputs, .. } = *shape;
        // A group that fills a vector gains only if neighbouring windows share their inputs.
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

    /// With room to read a whole vector from the last row of a panel that is not padded.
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

    /// Those of some rows, which begin and end where panels do.
    pub fn panels_of(&self, rows: &Range<usize>) -> Range<usize> {
        let before = |row: usize| row / self.span * self.span.div_ceil(self.width) + row % self.span / self.width;
        let panels = before(rows.start)..before(rows.end);
        let last = self.panel(panels.end - 1);
        assert!((self.panel(panels.start).channel..last.channel + last.width) == *rows, "rows that split a panel");
        panels
    }

    /// What [`Packing::pack`] holds: its buffer, and a chunk of rows as they were read.
    pub fn working_bytes(&self) -> usize {
        let row_len = self.shape.row_len();
        (self.buffer_len() + CHUNK.clamp(row_len, self.shape.rows() * row_len)) * size_of::<f32>()
    }

    /// The floats of one panel, and of the rows that one vector's columns come from.
    fn buffer_len(&self) -> usize {
        (self.panel(0).stride + self.simd.lanes().min(self.span)) * self.shape.row_len()
    }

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
                // SAFETY: `source` has these rows, and `packed` a row of the panel's stride for each term.
                unsafe {
                    dispatch!(self.simd, interleave(&self.shape, source.as_ptr(), columns.len(), None, target, reach))
                };
            }
            packed.chunks(CHUNK).try_for_each(|chunk| write(bytemuck::cast_slice(chunk)))?;
        }
        write(&[0; MAX_LANES * size_of::<f32>()])
    }
}

/// Turns `count` rows, a vector's worth at most, into columns of a panel, each times its factor. The panel's rows are
/// `stride` apart, and have `row_rest` from `target` on. Padding becomes zero.
///
/// # Safety
/// The rows, which may be unaligned, and those columns are accessible.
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
        // SAFETY: the caller's promise.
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

/// Working memory. `malloc` might keep a large block after it is freed.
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

/// Reads a filter a chunk at a time, and hands its rows out in other amounts.
struct RowReader<'a, 'b> {
    read: &'a mut ReadRows<'b>,
    shape: FilterShape,
    chunk: Option<Array>,
    chunk_rows: Range<usize>,
}

impl RowReader<'_, '_> {
    /// The rows that follow the last ones. They are gathered in `staging` if they span chunks.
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
                return Ok(self.from_chunk(part));
            }
            let target = &mut staging[(next - rows.start) * row_len..][..part.len() * row_len];
            next = part.end;
            target.copy_from_slice(self.from_chunk(part));
        }
        Ok(&staging[..rows.len() * row_len])
    }

    fn from_chunk(&self, rows: Range<usize>) -> &[f32] {
        let (floats, row_len) = (self.chunk.as_ref().map_or(&[][..], Array::as_slice), self.shape.row_len());
        &floats[(rows.start - self.chunk_rows.start) * row_len..][..rows.len() * row_len]
    }
}
