//! Writes each decoded row straight to its place in the upright picture, so that the pixels are held only once.
//!
//! Rotations and flips are expressed as a strided layout that maps each stored row and column to a position in the
//! result.

use lowtide::{DType, Result, TensorType};
use lowtide_ir::{Layout, Span};

use super::exif::Orientation;

/// What a picture's file says before any pixel is decoded.
pub struct Header {
    /// The height and width as they are stored, before any rotation.
    pub size: [usize; 2],
    pub orientation: Orientation,
    pub dtype: DType,
    /// The number of colour channels, which is 1 or 3. Alpha is not counted.
    pub colours: usize,
    /// The memory that the decoder needs for the whole picture, in addition to the pixels.
    pub scratch_bytes: usize,
}

impl Header {
    pub fn upright_type(&self, channels: usize) -> Result<TensorType> {
        let [height, width] = self.upright_size();
        TensorType::new(self.dtype, [1, height, width, channels])
    }

    fn upright_size(&self) -> [usize; 2] {
        if self.orientation.is_transposed { [self.size[1], self.size[0]] } else { self.size }
    }
}

/// The destination of a picture's pixels.
pub struct Canvas<'a> {
    bytes: &'a mut [u8],
    /// The position in `bytes`, counted in pixels, for each stored row and column.
    places: Layout,
    /// The size of a decoded pixel without its alpha.
    colour_bytes: usize,
    /// The size of a pixel on the canvas. It is larger than `colour_bytes` when grey is expanded to RGB.
    pixel_bytes: usize,
}

impl<'a> Canvas<'a> {
    /// Wraps `bytes`, which must be the elements of a tensor of [`Header::upright_type`].
    pub fn new(header: &Header, channels: usize, bytes: &'a mut [u8]) -> Self {
        let Orientation { is_transposed, reversed_axes } = header.orientation;
        let reversed = reversed_axes.iter().fold(Layout::contiguous(&header.upright_size()), |view, &axis| {
            view.sliced(axis, Span { start: view.shape[axis] - 1, len: view.shape[axis], step: -1 })
        });
        let places = if is_transposed { reversed.permuted(&[1, 0]) } else { reversed };
        let sample_bytes = header.dtype.size();
        Self { bytes, places, colour_bytes: header.colours * sample_bytes, pixel_bytes: channels * sample_bytes }
    }

    /// Writes the given columns of one stored row. Each pixel may have an alpha after its colours, which is dropped.
    pub fn put(&mut self, row: usize, columns: Span, pixels: &[u8]) {
        let line = self.places.region([Span::new(row, 1), columns]);
        let (first, step) = (line.offset as usize * self.pixel_bytes, line.strides[1] * self.pixel_bytes as isize);
        let source_bytes = pixels.len() / columns.len;
        if line.strides[1] == 1 && source_bytes == self.pixel_bytes && self.colour_bytes == self.pixel_bytes {
            return self.bytes[first..][..pixels.len()].copy_from_slice(pixels);
        }
        for (index, pixel) in pixels.chunks_exact(source_bytes).enumerate() {
            let place = &mut self.bytes[first.wrapping_add_signed(index as isize * step)..][..self.pixel_bytes];
            for colours in place.chunks_exact_mut(self.colour_bytes) {
                colours.copy_from_slice(&pixel[..self.colour_bytes]);
            }
        }
    }
}
