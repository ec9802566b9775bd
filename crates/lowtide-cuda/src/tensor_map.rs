//! Descriptions of tensors for the copy engine of sm_90. Only the driver can encode one, and only for a known address.

use std::ffi::{c_int, c_uint};

use lowtide_compile::Precision;
use lowtide_error::Result;
use lowtide_nvidia::driver::{Driver, EncodedTensorMap};

/// A tensor, and the box that one copy moves. In shared memory a box is a panel, as `panel.cuh` describes.
#[derive(Clone, Debug)]
pub struct TensorMap {
    /// In `Tf32`, elements are f32 and are rounded as they are loaded.
    pub element: Precision,
    /// From the innermost axis, which is contiguous.
    pub sizes: Vec<u64>,
    /// In bytes, for the other axes.
    pub strides: Vec<u64>,
    pub cut: Cut,
}

#[derive(Clone, Debug)]
pub enum Cut {
    /// With a size for each axis.
    Block(Vec<c_uint>),
    /// Some channels at one tap of successive windows over `[C, W, H, N]`.
    Taps { channels: c_uint, pixels: c_uint, corners: Corners },
}

/// Where windows have their top left corners, along `W` and `H`.
#[derive(Clone, Copy, Debug)]
pub struct Corners {
    /// From the first pixel.
    pub first: [c_int; 2],
    /// From the last pixel.
    pub last: [c_int; 2],
    pub strides: [c_uint; 2],
}

impl Corners {
    pub const EVERY_PIXEL: Self = Self { first: [0; 2], last: [0; 2], strides: [1; 2] };
}

impl TensorMap {
    pub fn encode(&self, driver: &Driver, address: usize) -> Result<EncodedTensorMap> {
        // The numbers are those of the enumerations in `cuda.h`.
        const NO_INTERLEAVE: c_int = 0;
        const SWIZZLE_128_BYTES: c_int = 3;
        const FETCH_128_BYTES: c_int = 2;
        const FILL_WITH_ZERO: c_int = 0;
        let element = match self.element {
            Precision::F16 => 6,
            Precision::F32 => 7,
            Precision::Tf32 => 11,
        };
        let (rank, sizes, strides) = (self.sizes.len() as c_uint, self.sizes.as_ptr(), self.strides.as_ptr());
        let mut map = EncodedTensorMap([0; 128]);
        macro_rules! encode {
            ($function:ident, $($cut:expr),*) => {
                driver.$function(
                    &mut map, element, rank, address, sizes, strides, $($cut,)*
                    NO_INTERLEAVE, SWIZZLE_128_BYTES, FETCH_128_BYTES, FILL_WITH_ZERO,
                )
            };
        }
        // SAFETY: each array has an entry for each axis that the driver reads, and the address is only noted.
        unsafe {
            match &self.cut {
                Cut::Block(block) => encode!(encode_tiled, block.as_ptr(), [1; 5].as_ptr()),
                &Cut::Taps { channels, pixels, corners: Corners { first, last, strides: [across, down] } } => {
                    encode!(encode_im2col, &first, &last, channels, pixels, &[1, across, down, 1])
                }
            }
        }?;
        Ok(map)
    }
}
