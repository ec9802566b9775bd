//! Describes the weights that a plan reads.
//!
//! A plan holds only each weight's key, size and recipe. The bytes are made later, by the methods in `packing`.

use std::ops::Range;
use std::sync::Arc;

use lowtide_ir::{Constant, DType, fingerprint};

use crate::buffer::ALIGNMENT;
use crate::kernel::FilterShape;

/// Some rows of a filter, borrowed directly from the model file's copy in memory.
pub struct FilterPart<'a> {
    pub shape: FilterShape,
    /// The rows in this part. A grouped filter always comes whole. Otherwise the range may begin and end at any
    /// multiple of [`FilterPart::GRAIN`].
    pub rows: Range<usize>,
    /// The bytes from the first weight of the first row. They may have any alignment.
    pub bytes: &'a [u8],
    /// The element type. It is f32, but may also be f16 or bf16 if `term_strides` is set.
    pub dtype: DType,
    /// If the rows are the innermost axis in the file, the strides of the input channels, the height and the width.
    /// `None` means that the filter is row-major.
    pub term_strides: Option<[usize; 3]>,
    /// A factor to multiply each row by. It covers the whole filter, not only this part.
    pub scale: Option<&'a [f32]>,
}

impl FilterPart<'_> {
    /// The number of rows at whose multiples a filter may be divided into parts.
    pub const GRAIN: usize = 64;

    /// Returns whether every weight of the part lies inside `bytes`, and the element type is allowed for its layout.
    pub fn is_within_its_bytes(&self) -> bool {
        let FilterShape { inputs, height, width, .. } = self.shape;
        let last = match self.term_strides {
            Some([a, b, c]) => self.rows.len() - 1 + (inputs - 1) * a + (height - 1) * b + (width - 1) * c,
            None => self.rows.len() * self.shape.row_len() - 1,
        };
        last < self.bytes.len() / self.dtype.size() && (self.dtype == DType::F32 || self.term_strides.is_some())
    }
}

/// A block of constant bytes that kernels read, described by the recipe that makes it.
#[derive(Clone, Debug)]
pub struct Weight {
    /// Identifies the contents. All plans of one model share the bytes of weights with equal keys.
    pub key: u128,
    /// The size, which is padded with zeros to a multiple of [`ALIGNMENT`].
    pub bytes: usize,
    pub(crate) recipe: Option<Recipe>,
}

#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    pub source: Constant,
    /// If the weight is a packed filter, its shape and the factors to multiply its rows by.
    pub filter: Option<(FilterShape, Option<Scale>)>,
}

/// A factor for each output channel of a layer, such as a batch norm's, which is folded into the layer's filter.
#[derive(Clone, Debug)]
pub(crate) struct Scale {
    pub factors: Constant,
    /// The layer's name, for errors.
    pub origin: Arc<str>,
}

impl Weight {
    /// Describes a weight that holds the constant's elements in row-major order.
    pub(crate) fn plain(source: Constant) -> Self {
        let (key, bytes) = (source.fingerprint(), source.ty().bytes().next_multiple_of(ALIGNMENT));
        Self { key, bytes, recipe: Some(Recipe { source, filter: None }) }
    }

    /// Describes a filter that takes `packed_bytes` once it is packed. `source` is f32 of shape
    /// `[rows, inputs, height, width]`.
    pub(crate) fn filter(source: Constant, shape: FilterShape, scale: Option<Scale>, packed_bytes: usize) -> Self {
        Self {
            key: fingerprint(&(&source, shape, scale.as_ref().map(|scale| &scale.factors))),
            bytes: packed_bytes.next_multiple_of(ALIGNMENT),
            recipe: Some(Recipe { source, filter: Some((shape, scale)) }),
        }
    }

    /// Drops the recipe, leaving only the key and the size. That frees memory, because a recipe may hold whole tables
    /// that were made during tracing.
    pub fn forget_recipe(&mut self) {
        self.recipe = None;
    }
}
