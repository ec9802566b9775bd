//! Tensor maps, which describe a tensor to the Tensor Memory Accelerator (TMA), the copy engine of sm_90.
//!
//! With one instruction the TMA copies a box of a tensor to or from shared memory, filling in zeros outside the tensor.
//! Only the driver can encode a map, and the map contains the tensor's address. So lowering makes the description here,
//! and it is encoded once the lane knows the address.

use std::ffi::{c_int, c_uint};

use lowtide_compile::Precision;
use lowtide_error::Result;
use lowtide_nvidia::driver::{Driver, EncodedTensorMap};

/// A tensor, and the box that one copy moves. In shared memory a box is laid out as a panel: see `panel.cuh`.
#[derive(Clone, Debug)]
pub struct TensorMap {
    /// The element type. With `Tf32`, elements are stored as f32 and rounded as they are loaded.
    pub element: Precision,
    /// The size of each axis, starting with the innermost, which is contiguous.
    pub sizes: Vec<u64>,
    /// The stride of each axis after the innermost, in bytes.
    pub strides: Vec<u64>,
    pub mode: CopyMode,
}

/// The shape of the box that one copy moves.
#[derive(Clone, Debug)]
pub enum CopyMode {
    /// A rectangular box, with its size along each axis.
    Tiled(Vec<c_uint>),
    /// For a tensor `[C, W, H, N]`: `channels` channels at one tap of `pixels` consecutive windows of a convolution.
    Im2col { channels: c_uint, pixels: c_uint, corners: Corners },
}

/// The positions of the windows' top left corners, along `W` and `H`.
#[derive(Clone, Copy, Debug)]
pub struct Corners {
    /// The first corner, relative to the first pixel. It is negative where there is padding.
    pub first: [c_int; 2],
    /// The last corner, relative to the last pixel.
    pub last: [c_int; 2],
    pub strides: [c_uint; 2],
}

impl Corners {
    /// A window of one pixel at every position.
    pub const EVERY_PIXEL: Self = Self { first: [0; 2], last: [0; 2], strides: [1; 2] };
}

impl TensorMap {
    /// Has the driver encode the map for a tensor at `address`.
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
            ($function:ident, $($mode:expr),*) => {
                driver.$function(
                    &mut map, element, rank, address, sizes, strides, $($mode,)*
                    NO_INTERLEAVE, SWIZZLE_128_BYTES, FETCH_128_BYTES, FILL_WITH_ZERO,
                )
            };
        }
        // SAFETY: `sizes` and a tiled box have `rank` entries and `strides` one fewer, as every map in `launch` is
        // built. The driver only records the address.
        unsafe {
            match &self.mode {
                CopyMode::Tiled(block) => encode!(encode_tiled, block.as_ptr(), [1; 5].as_ptr()),
                &CopyMode::Im2col { channels, pixels, corners: Corners { first, last, strides: [across, down] } } => {
                    encode!(encode_im2col, &first, &last, channels, pixels, &[1, across, down, 1])
                }
            }
        }?;
        Ok(map)
    }
}
