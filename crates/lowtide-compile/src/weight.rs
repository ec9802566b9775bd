//! The constants that a plan reads, in the form that its kernels want them.

use std::ops::Range;

use lowtide_ir::{Array, Constant, Layout, Result, Span, TensorType, ensure, fingerprint};

use crate::{ALIGNMENT, FilterShape, Target, WriteBytes};

/// How much of a weight is in flight while it is copied.
const CHUNK_BYTES: usize = 256 << 10;

/// A recipe for a weight's bytes. Plans of one model that have equal keys share those bytes.
#[derive(Clone, Debug)]
pub struct Weight {
    pub key: u128,
    /// A multiple of [`ALIGNMENT`]: zeros follow the data.
    pub bytes: usize,
    source: Constant,
    /// For a filter: its shape, and a factor for each row.
    filter: Option<(FilterShape, Option<Constant>)>,
}

impl Weight {
    /// The constant's elements in row-major order.
    pub(crate) fn plain(source: Constant) -> Self {
        Self { key: source.fingerprint(), bytes: source.ty().bytes().next_multiple_of(ALIGNMENT), source, filter: None }
    }

    /// `source` is f32 `[rows, inputs, height, width]`.
    pub(crate) fn filter(source: Constant, shape: FilterShape, scale: Option<Constant>, target: &dyn Target) -> Self {
        Self {
            key: fingerprint(&(&source, shape, &scale)),
            bytes: target.packed_filter_bytes(&shape).next_multiple_of(ALIGNMENT),
            source,
            filter: Some((shape, scale)),
        }
    }

    pub fn is_filter(&self) -> bool {
        self.filter.is_some()
    }

    /// Whether it comes from the model file's tensors, and not from shapes and literals alone.
    pub fn reads_storage(&self) -> bool {
        self.source.reads_storage()
    }

    /// Streams [`Weight::bytes`] bytes to `write`, and lets the file drop its copy of what has been read.
    pub fn write(&self, target: &dyn Target, write: &mut WriteBytes) -> Result<()> {
        let mut left = self.bytes;
        let mut counted = |bytes: &[u8]| {
            ensure!(bytes.len() <= left, Internal, "a weight is larger than planned");
            left -= bytes.len();
            write(bytes)
        };
        match &self.filter {
            Some((shape, scale)) => {
                let (rows, scale) = (Rows::new(&self.source)?, scale.as_ref().map(Constant::read).transpose()?);
                let mut read = |range: Range<usize>| {
                    let mut part = rows.read(range.clone())?;
                    if let Some(scale) = &scale {
                        let scaled =
                            part.as_slice_mut::<f32>().chunks_mut(shape.row_len()).zip(&scale.as_slice::<f32>()[range]);
                        scaled.for_each(|(row, factor)| row.iter_mut().for_each(|weight| *weight *= factor));
                    }
                    Ok(part)
                };
                target.pack_filter(shape, &mut read, &mut counted)?;
                rows.finish();
            }
            None if self.source.ty().bytes() <= CHUNK_BYTES => counted(self.source.read()?.bytes())?,
            None => {
                let (rows, TensorType { shape, .. }) = (Rows::new(&self.source)?, self.source.ty());
                let step = (CHUNK_BYTES / (self.source.ty().bytes() / shape[0])).max(1);
                for first in (0..shape[0]).step_by(step) {
                    counted(rows.read(first..shape[0].min(first + step))?.bytes())?;
                }
                rows.finish();
            }
        }
        ensure!(left < ALIGNMENT, Internal, "a weight is smaller than planned");
        write(&[0; ALIGNMENT][..left])
    }
}

/// Reads a constant's rows in ascending order: from the file where that is possible, or else from one evaluation.
struct Rows<'a> {
    source: &'a Constant,
    computed: Option<Array>,
}

impl<'a> Rows<'a> {
    fn new(source: &'a Constant) -> Result<Self> {
        Ok(Self { source, computed: (!source.is_streamed()).then(|| source.read()).transpose()? })
    }

    fn read(&self, rows: Range<usize>) -> Result<Array> {
        if let Some(whole) = &self.computed {
            return Ok(whole.select(&Layout::contiguous(whole.shape()).sliced(0, Span::new(rows.start, rows.len()))));
        }
        let part = self.source.read_rows(rows.clone())?;
        self.source.release_rows(0..rows.end);
        Ok(part)
    }

    fn finish(&self) {
        self.source.release_rows(0..self.source.ty().shape[0]);
    }
}
