//! The constants that a plan reads, in the form that its kernels want them.

use std::ops::Range;
use std::sync::Arc;

use lowtide_error::{Result, ensure, error};
use lowtide_ir::{Array, Constant, DType, Stream, TensorType, fingerprint};
use lowtide_memory::Workspace;
use lowtide_os::interrupt;

use crate::{ALIGNMENT, FilterShape, Lane, Target, WriteBytes};

/// How much of a filter is packed in place before its source is given back.
const PART_BYTES: usize = 4 << 20;

/// Some rows of a filter, where they lie in memory, at any alignment.
pub struct FilterPart<'a> {
    pub shape: FilterShape,
    /// All of them, unless there is one group. Then they may begin and end at multiples of [`FilterPart::GRAIN`].
    pub rows: Range<usize>,
    /// From the first weight of the first of those rows.
    pub bytes: &'a [u8],
    /// f32, or with `term_strides` f16 or bf16 too.
    pub dtype: DType,
    /// Where rows are the innermost axis, the strides of the inputs, the height and the width. Otherwise it is row-major.
    pub term_strides: Option<[usize; 3]>,
    /// A factor for each of the filter's rows.
    pub scale: Option<&'a [f32]>,
}

impl FilterPart<'_> {
    pub const GRAIN: usize = 64;

    pub fn is_within_its_bytes(&self) -> bool {
        let FilterShape { inputs, height, width, .. } = self.shape;
        let last = match self.term_strides {
            Some([a, b, c]) => self.rows.len() - 1 + (inputs - 1) * a + (height - 1) * b + (width - 1) * c,
            None => self.rows.len() * self.shape.row_len() - 1,
        };
        last < self.bytes.len() / self.dtype.size() && (self.dtype == DType::F32 || self.term_strides.is_some())
    }
}

/// A recipe for a weight's bytes. Plans of one model that have equal keys share those bytes.
#[derive(Clone, Debug)]
pub struct Weight {
    pub key: u128,
    /// A multiple of [`ALIGNMENT`]: zeros follow the data.
    pub bytes: usize,
    recipe: Option<Recipe>,
}

#[derive(Clone, Debug)]
struct Recipe {
    source: Constant,
    /// For a filter: its shape, and a factor for each row.
    filter: Option<(FilterShape, Option<Scale>)>,
}

/// What a layer's results are multiplied by, which is folded into its filter.
#[derive(Clone, Debug)]
pub(crate) struct Scale {
    pub factors: Constant,
    /// The layer.
    pub origin: Arc<str>,
}

impl Scale {
    /// Infinite weights of both signs would sum to NaN, where the model gives infinity.
    fn read(&self, workspace: &Workspace) -> Result<Array> {
        let mut factors = Array::zeros(self.factors.ty().clone());
        Stream::new(&self.factors, workspace)?.read(factors.bytes_mut())?;
        let Some(channel) = factors.as_slice::<f32>().iter().position(|factor| factor.is_infinite()) else {
            return Ok(factors);
        };
        let error = error!(Unsupported, "channel {channel} of its result is multiplied by infinity")
            .with_remedy("Check the weights of the batch norm or the scale after it");
        Err(error.at(format!("a convolution or linear layer {}", self.origin).trim_end()))
    }
}

impl Weight {
    /// The constant's elements in row-major order.
    pub(crate) fn plain(source: Constant) -> Self {
        let (key, bytes) = (source.fingerprint(), source.ty().bytes().next_multiple_of(ALIGNMENT));
        Self { key, bytes, recipe: Some(Recipe { source, filter: None }) }
    }

    /// `source` is f32 `[rows, inputs, height, width]`.
    pub(crate) fn filter(source: Constant, shape: FilterShape, scale: Option<Scale>, target: &dyn Target) -> Self {
        Self {
            key: fingerprint(&(&source, shape, scale.as_ref().map(|scale| &scale.factors))),
            bytes: target.packed_filter_bytes(&shape).next_multiple_of(ALIGNMENT),
            recipe: Some(Recipe { source, filter: Some((shape, scale)) }),
        }
    }

    /// Reserves in `workspace` the most that making the weight takes beside its own bytes. It reads nothing.
    pub fn rehearse(&self, target: &dyn Target, workspace: &Workspace) -> Result<()> {
        let Recipe { source, filter } = self.recipe()?;
        let _buffers = workspace.reserve(self.recipe()?.buffer_bytes(target))?;
        let factors = filter.iter().flat_map(|(_, scale)| scale).map(|scale| &scale.factors);
        factors.chain([source]).try_for_each(|constant| Stream::dry_run(constant, workspace).map(drop))
    }

    /// The most by which the weight and the file's copy together grow while the weight is made.
    pub fn growth_beside_copy(&self) -> usize {
        let source = self.recipe.as_ref().map(|recipe| &recipe.source).filter(|source| source.is_row_major());
        let stored_bytes = source.and_then(|source| Some(source.stored_as()?.0.size() * source.ty().elements()));
        // A row-major source is given back a part at a time, and any other only at the end.
        self.bytes.saturating_sub(stored_bytes.unwrap_or(0).saturating_sub(2 * PART_BYTES))
    }

    fn recipe(&self) -> Result<&Recipe> {
        self.recipe.as_ref().ok_or_else(|| error!(Internal, "a weight's recipe is gone"))
    }

    /// Keeps only the key and the size. A recipe may hold a whole table that was made while tracing.
    pub fn forget_recipe(&mut self) {
        self.recipe = None;
    }

    /// Has `lane` pack a filter straight from the file's copy into `packed`, which is faster than [`Weight::write`].
    /// False leaves the weight to that.
    pub fn pack_in_place(&self, lane: &mut dyn Lane, workspace: &Workspace, packed: &mut [u8]) -> Result<bool> {
        let Some(Recipe { source, filter: Some((shape, scale)) }) = &self.recipe else { return Ok(false) };
        let (dtype, term_strides) = match source.stored_as() {
            Some((DType::F32, _)) if source.is_row_major() => (DType::F32, None),
            Some((dtype @ (DType::F32 | DType::F16 | DType::BF16), &[1, a, b, c])) if a.min(b).min(c) >= 0 => {
                (dtype, Some([a, b, c].map(isize::unsigned_abs)))
            }
            _ => return Ok(false),
        };
        let (rows, row_bytes) = (shape.rows(), shape.row_len() * size_of::<f32>());
        let step = match (shape.groups, term_strides) {
            (1, None) => (PART_BYTES / row_bytes / FilterPart::GRAIN).max(1) * FilterPart::GRAIN,
            _ => rows,
        };
        // Streaming would hold less twice, unless the rows are scattered.
        let suits = term_strides.is_some() || step.min(rows) * row_bytes <= 2 * PART_BYTES;
        if !suits || source.lend_rows(0..rows, |_| ()).is_none() {
            return Ok(false);
        }
        let scale = scale.as_ref().map(|scale| scale.read(workspace)).transpose()?;
        for rows in (0..rows).step_by(step).map(|first| first..rows.min(first + step)) {
            interrupt::check()?;
            let packed = source.lend_rows(rows.clone(), |bytes| {
                let (rows, scale) = (rows.clone(), scale.as_ref().map(Array::as_slice));
                lane.pack(&FilterPart { shape: *shape, rows, bytes, dtype, term_strides, scale }, packed)
            });
            if packed.transpose()? != Some(true) {
                return Ok(false);
            }
            source.release_rows(0..rows.end);
        }
        Ok(true)
    }

    /// Streams [`Weight::bytes`] bytes to `write`, and lets the file drop its copy of what has been read.
    pub fn write(&self, target: &dyn Target, workspace: &Workspace, write: &mut WriteBytes) -> Result<()> {
        let mut left = self.bytes;
        let mut counted = |bytes: &[u8]| {
            ensure!(bytes.len() <= left, Internal, "a weight is larger than planned");
            left -= bytes.len();
            write(bytes)
        };
        self.recipe()?.write(target, workspace, &mut counted)?;
        ensure!(left < ALIGNMENT, Internal, "a weight is smaller than planned");
        write(&[0; ALIGNMENT][..left])
    }
}

impl Recipe {
    /// What [`Recipe::write`] holds beside its stream.
    fn buffer_bytes(&self, target: &dyn Target) -> usize {
        match &self.filter {
            Some((shape, _)) => target.packing_bytes(shape) + shape.rows() * size_of::<f32>(),
            None => 0,
        }
    }

    fn write(&self, target: &dyn Target, workspace: &Workspace, write: &mut WriteBytes) -> Result<()> {
        let _buffers = workspace.reserve(self.buffer_bytes(target))?;
        match &self.filter {
            Some((shape, scale)) => {
                let scale = scale.as_ref().map(|scale| scale.read(workspace)).transpose()?;
                let mut stream = Stream::new(&self.source, workspace)?;
                let mut read_rows = |rows: Range<usize>| {
                    let ty = TensorType::new(DType::F32, [rows.len(), shape.inputs, shape.height, shape.width])?;
                    let mut part = Array::zeros(ty);
                    stream.read(part.bytes_mut())?;
                    if let Some(factors) = scale.as_ref().map(|scale| &scale.as_slice::<f32>()[rows]) {
                        let scaled = part.as_slice_mut::<f32>().chunks_mut(shape.row_len()).zip(factors);
                        scaled.for_each(|(row, factor)| row.iter_mut().for_each(|weight| *weight *= factor));
                    }
                    Ok(part)
                };
                target.pack_filter(shape, &mut read_rows, write)?;
            }
            None => Stream::new(&self.source, workspace)?.write_all(write)?,
        }
        self.source.release();
        Ok(())
    }
}
