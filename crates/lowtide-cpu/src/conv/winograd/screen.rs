//! Decides for each patch whether Winograd's method is accurate enough for it.
//!
//! The transforms mix all of a patch's inputs, so each output's rounding error is proportional to the Euclidean norm of
//! the whole patch. With the direct method, it depends only on the output's own window. A patch is therefore
//! transformed only if its norm is at most [`MAX_CONTRAST`] times that of each of its windows. Windows of zeros are
//! exempt, because their sums are known to be zero.
//!
//! The code compares *energies*, which are the squares of the norms, taken over all the channels of a group.

use super::transform::MAX_POINTS;
use crate::simd::{Vector, inlined, unroll};

/// The largest allowed ratio of a patch's norm to a window's. Uniform data gives 2, and the feature maps of the
/// benchmark's networks stay below 7, even for letterboxed pictures.
const MAX_CONTRAST: f32 = 16.0;
const MAX_ENERGY_RATIO: f32 = MAX_CONTRAST * MAX_CONTRAST;

/// A smaller energy may have lost terms to underflow.
const TINY_ENERGY: f32 = 1e-20;
/// Scaling by this keeps the square of any normal number from underflowing, and does not make a tiny energy overflow.
const TINY_SCALE: f32 = (1u128 << 66) as f32;

/// The most outputs along a side of a patch.
pub const SIDE: usize = MAX_POINTS - 2;

/// How one patch is computed.
#[derive(Clone, Copy, PartialEq)]
pub enum PatchMethod {
    /// By Winograd's method. Bit `SIDE * row + column` of `empty_windows` is set for each output whose window holds
    /// only zeros.
    Transformed { empty_windows: u16 },
    /// By the direct method.
    Direct,
}

/// The location of a patch's input, for one group of channels.
pub struct Patch {
    /// The address that the top left pixel would have if the input extended into the padding.
    pub corner: *const f32,
    pub strides: [isize; 2],
    /// Two masks, of the rows and of the columns that are inside the input.
    pub inside: [u8; 2],
    pub channels: usize,
    /// The numbers of output rows and columns, which are smaller at the edges of the image.
    pub outputs: [usize; 2],
}

/// The energies of parts of a patch, which are accumulated while its inputs are loaded for the transform.
///
/// Apart from its border, a patch consists of blocks of 2x2 pixels, and every window contains one whole block. A
/// block's energy is therefore a lower bound for those windows, and costs only one multiply-add for each load.
pub struct Energies<V> {
    /// Indexed by pair of rows and pair of columns. The first and the last entry each hold a single row of the border.
    blocks: [[V; 2]; MAX_POINTS / 2 + 1],
    /// The energy of the first and the last column.
    sides: V,
}

impl<V: Vector> Energies<V> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { blocks: [[V::zero(); 2]; MAX_POINTS / 2 + 1], sides: V::zero() }
    }

    /// Adds one vector of channels from each of the `W` pixels in a row.
    #[inline(always)]
    pub fn add<const W: usize>(&mut self, row: usize, line: &[V; MAX_POINTS]) {
        for (pair, block) in self.blocks[row.div_ceil(2)].iter_mut().enumerate().take(W / 2 - 1) {
            let (left, right) = (line[2 * pair + 1], line[2 * pair + 2]);
            *block = left.mul_add(left, right.mul_add(right, *block));
        }
        self.sides = self.sides + line[0].mul_add(line[0], line[W - 1] * line[W - 1]);
    }

    /// Chooses the patch's method from the lower bounds, and measures every window if those do not settle it.
    ///
    /// # Safety
    /// `patch.channels` floats must be readable at every pixel that `patch.inside` marks.
    #[inline(always)]
    pub unsafe fn choose<const H: usize, const W: usize>(&self, patch: &Patch) -> PatchMethod {
        let (mut total, mut least) = (self.sides, f32::INFINITY);
        for (down, pair) in self.blocks.iter().enumerate().take(H / 2 + 1) {
            for (across, &block) in pair.iter().enumerate().take(W / 2 - 1) {
                total = total + block;
                if (1..H / 2).contains(&down) && 2 * (down - 1) < patch.outputs[0] && 2 * across < patch.outputs[1] {
                    let energy = block.fold(V::add);
                    least = if energy < least { energy } else { least };
                }
            }
        }
        let total = total.fold(V::add);
        if total >= TINY_ENERGY && total < MAX_ENERGY_RATIO * least {
            PatchMethod::Transformed { empty_windows: 0 }
        } else if total.is_finite() {
            let scale = if total < TINY_ENERGY { TINY_SCALE } else { 1.0 };
            // SAFETY: `patch` is passed on unchanged, to a function with the same requirements.
            V::enable(inlined!(|| unsafe { measure_windows::<V, H, W>(patch, scale) }))
        } else {
            PatchMethod::Direct
        }
    }
}

/// Chooses a patch's method from the exact energy of each window, with the inputs multiplied by `scale`.
///
/// # Safety
/// The requirements of [`Energies::choose`] apply.
#[inline(always)]
unsafe fn measure_windows<V: Vector, const H: usize, const W: usize>(patch: &Patch, scale: f32) -> PatchMethod {
    let (mut triples, mut total) = ([[V::zero(); SIDE]; H], V::zero());
    for (row, triples) in triples.iter_mut().enumerate().filter(|(row, _)| patch.inside[0] >> row & 1 == 1) {
        let (first, mut pixels) = (patch.corner.wrapping_offset(row as isize * patch.strides[0]), [V::zero(); W]);
        for channel in (0..patch.channels).step_by(V::LANES) {
            unroll!(column < W => {
                if patch.inside[1] >> column & 1 == 1 {
                    let source = first.wrapping_offset(column as isize * patch.strides[1]).wrapping_add(channel);
                    // SAFETY: both masks mark this pixel as inside and the load ends at `patch.channels`, which is what
                    // the caller guarantees.
                    let size = unsafe { V::load_some(source, patch.channels - channel) }.abs();
                    // A square may underflow to zero. Adding `trace` ensures that only true zeros have no energy.
                    let (scaled, trace) = (size * V::splat(scale), size.min(V::splat(f32::MIN_POSITIVE)));
                    pixels[column] = pixels[column] + scaled.mul_add(scaled, trace);
                }
            });
        }
        unroll!(column < W => { total = total + pixels[column] });
        for (triple, three) in triples.iter_mut().zip(pixels.windows(3)) {
            *triple = three[0] + three[1] + three[2];
        }
    }
    let (total, mut empty_windows) = (total.fold(V::add), 0);
    if total == 0.0 {
        return PatchMethod::Transformed { empty_windows: u16::MAX };
    }
    for (row, three) in triples.windows(3).enumerate().take(patch.outputs[0]) {
        for (column, &top) in three[0].iter().enumerate().take(patch.outputs[1]) {
            let energy = (top + three[1][column] + three[2][column]).fold(V::add);
            if energy == 0.0 {
                empty_windows |= 1 << (SIDE * row + column);
            } else if total > MAX_ENERGY_RATIO * energy {
                return PatchMethod::Direct;
            }
        }
    }
    PatchMethod::Transformed { empty_windows }
}
