//! Makes a weight's bytes from its recipe.
//!
//! There are two ways. [`Weight::write`] works for every weight: it streams the constant through small buffers, and has
//! the target pack it if it is a filter. [`Weight::pack_in_place`] is faster, and applies where a lane can pack a filter
//! directly from the file's copy in memory. Both let the file free each part once it has been read, so that the model is
//! never held twice.

use std::ops::Range;

use lowtide_error::{Result, ensure, error};
use lowtide_ir::{Array, DType, Stream, TensorType};
use lowtide_memory::Workspace;
use lowtide_os::interrupt;

use crate::backend::{Lane, Target, WriteBytes};
use crate::buffer::ALIGNMENT;
use crate::weight::{FilterPart, Recipe, Scale, Weight};

/// The amount of a filter that is packed in place before that part of its source is released.
const PART_BYTES: usize = 4 << 20;

impl Weight {
    /// Reserves in `workspace` the temporary memory that making the weight would take, without reading anything. This
    /// is how planning predicts the peak of loading.
    pub fn rehearse(&self, target: &dyn Target, workspace: &Workspace) -> Result<()> {
        let Recipe { source, filter } = self.recipe()?;
        let _buffers = workspace.reserve(self.recipe()?.buffer_bytes(target))?;
        let factors = filter.iter().flat_map(|(_, scale)| scale).map(|scale| &scale.factors);
        factors.chain([source]).try_for_each(|constant| Stream::dry_run(constant, workspace).map(drop))
    }

    /// Returns the most by which the weight and the file's copy together can grow while the weight is being made.
    pub fn growth_beside_copy(&self) -> usize {
        let source = self.recipe.as_ref().map(|recipe| &recipe.source).filter(|source| source.is_row_major());
        let stored_bytes = source.and_then(|source| Some(source.stored_as()?.0.size() * source.ty().elements()));
        // A row-major source is released one part at a time, but any other source only at the end.
        self.bytes.saturating_sub(stored_bytes.unwrap_or(0).saturating_sub(2 * PART_BYTES))
    }

    /// Returns whether the file holds the elements in another order than the one that they are packed in.
    pub fn is_stored_transposed(&self) -> bool {
        let source = self.recipe.as_ref().map(|recipe| &recipe.source);
        source.is_some_and(|source| source.stored_as().is_some() && !source.is_row_major())
    }

    fn recipe(&self) -> Result<&Recipe> {
        self.recipe.as_ref().ok_or_else(|| error!(Internal, "a weight's recipe is gone"))
    }

    /// Has `lane` pack a filter directly from the file's copy into `packed`. It returns false if that is not possible,
    /// and the caller must then use [`Weight::write`].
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
        // With large parts, streaming holds less of the filter twice. That is not so for a transposed source, which is
        // released only at the end either way.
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

    /// Streams the weight's [`Weight::bytes`] bytes to `write`, and lets the file free what has been read.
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
    /// Returns the memory that [`Recipe::write`] needs beside its stream.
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

impl Scale {
    /// Reads the factors, and refuses an infinite one. It would make weights of both signs infinite, and those sum to
    /// NaN where the model gives infinity.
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
