//! Decides for each patch whether Winograd's method is accurate enough for it.
//!
//! The transforms mix all of a patch's inputs, so every output's rounding error is in proportion to the Euclidean norm of
//! the whole patch, where the direct method's follows only its own window. A patch is therefore transformed only if its
//! norm is at most [`MAX_CONTRAST`] times that of each of its windows. Windows of zeros are exempt, since their sums are
//! known. The code compares *energies*, which are the squares of the norms, over all the channels of a group.

use super::transform::MAX_POINTS;
use crate::simd::{Vector, inlined, unroll};

/// Even data has 2. The feature maps of the benchmark's networks stay below 7, letterboxed pictures included.
const MAX_CONTRAST: f32 = 16.0;
const MAX_ENERGY_RATIO: f32 = MAX_CONTRAST * MAX_CONTRAST;

/// A smaller energy may have lost terms to underflow.
const TINY_ENERGY: f32 = 1e-20;
/// Brings the square of any normal number into range, and leaves a tiny energy finite.
const TINY_SCALE: f32 = (1u128 << 66) as f32;

/// The most outputs along a side of a patch.
pub const SIDE: usize = MAX_POINTS - 2;

#[derive(Clone, Copy, PartialEq)]
pub enum PatchMethod {
    /// Bit `SIDE * row + column` is set for each output whose window holds only zeros.
    Transformed {
        empty_windows: u16,
    },
    Direct,
}

/// Where one group of a patch's inputs lies.
pub struct Patch {
    /// As if the input went on into the padding.
    pub corner: *const f32,
    pub strides: [isize; 2],
    /// A bit for each row, and for each column, that is inside the input.
    pub inside: [u8; 2],
    pub channels: usize,
    /// The rows and columns of its outputs, which are fewer where the image ends.
    pub outputs: [usize; 2],
}

/// The energies of a patch's parts, which are gathered while its inputs are loaded for the transform.
///
/// Inside its rim a patch is made of blocks of 2x2 pixels, and every window holds one whole block. That bounds the
/// windows' energies from below, at one multiply-add for each load.
pub struct Energies<V> {
    /// By pairs of rows and of columns. The first and the last pair of rows have only a row of the rim.
    blocks: [[V; 2]; MAX_POINTS / 2 + 1],
    sides: V,
}

impl<V: Vector> Energies<V> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { blocks: [[V::zero(); 2]; MAX_POINTS / 2 + 1], sides: V::zero() }
    }

    /// Adds some channels of the `W` pixels in a row.
    #[inline(always)]
    pub fn add<const W: usize>(&mut self, row: usize, line: &[V; MAX_POINTS]) {
        for (pair, block) in self.blocks[row.div_ceil(2)].iter_mut().enumerate().take(W / 2 - 1) {
            let (left, right) = (line[2 * pair + 1], line[2 * pair + 2]);
            *block = left.mul_add(left, right.mul_add(right, *block));
        }
        self.sides = line[0].mul_add(line[0], line[W - 1].mul_add(line[W - 1], self.sides));
    }

    /// # Safety
    /// The pixels of `patch` that are inside the input can be read, and are those that were added.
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
            // SAFETY: the caller vouches for the patch's pixels.
            V::enable(inlined!(|| unsafe { measure_windows::<V, H, W>(patch, scale) }))
        } else {
            PatchMethod::Direct
        }
    }
}

/// Measures every window, for the few patches that their blocks leave in doubt.
#[inline(always)]
unsafe fn measure_windows<V: Vector, const H: usize, const W: usize>(patch: &Patch, scale: f32) -> PatchMethod {
    let (mut triples, mut total) = ([[V::zero(); SIDE]; H], V::zero());
    for (row, triples) in triples.iter_mut().enumerate().filter(|(row, _)| patch.inside[0] >> row & 1 == 1) {
        let (first, mut pixels) = (patch.corner.wrapping_offset(row as isize * patch.strides[0]), [V::zero(); W]);
        for channel in (0..patch.channels).step_by(V::LANES) {
            unroll!(column < W => {
                if patch.inside[1] >> column & 1 == 1 {
                    let source = first.wrapping_offset(column as isize * patch.strides[1]).wrapping_add(channel);
                    // SAFETY: this pixel is inside the input, and the load ends with the group's channels.
                    let size = unsafe { V::load_some(source, patch.channels - channel) }.abs();
                    // A square may underflow. The second term sees to it that only zeros have no energy.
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
