//! The epilogue of a convolution or matrix product: adding the bias and the residual, applying the activation, and
//! storing the sums.
//!
//! Sums arrive in registers as `[pixel][vector of channels]`, and the output has each pixel's channels side by side.
//! [`Epilogue::store`] does the cheap operations in those registers. Activations such as the sigmoid have too much code
//! to repeat in every microkernel, so [`Epilogue::finish`] applies them in a second pass, while the stored values are
//! still in cache.

use std::ptr::null;

use lowtide_compile::{Activation, BufferId, Conv};
use lowtide_ir::{BinaryOp, UnaryOp};
use lowtide_os::FloatMode;

use crate::buffers::{Buffers, View};
use crate::elementwise;
use crate::matrix::Matrix;
use crate::simd::{Simd, Vector, lines, math, prefetch_near, prefetch_owned, unroll};

/// An epilogue as a job stores it, with buffer ids in place of addresses.
#[derive(Clone, Copy)]
pub struct EpilogueSpec {
    bias: Option<BufferId>,
    activation: Option<Activation>,
    activate_first: bool,
    pub has_residual: bool,
}

impl EpilogueSpec {
    /// Also returns a view of the residual. If there is none, the output takes its place, so that callers can compute
    /// addresses without testing for it.
    pub fn new(conv: &Conv) -> (Self, View<4>) {
        let lowtide_compile::Epilogue { bias, ref residual, activation, activate_first } = conv.epilogue;
        let epilogue_spec = Self { bias, activation, activate_first, has_residual: residual.is_some() };
        (epilogue_spec, View::new(residual.as_ref().unwrap_or(&conv.output)))
    }

    pub fn without_residual(bias: Option<BufferId>, activation: Option<Activation>) -> Self {
        Self { bias, activation, activate_first: false, has_residual: false }
    }

    /// Looks up the addresses for one call, and assigns each operation to the first or the second pass.
    pub fn resolve(self, buffers: &Buffers) -> Epilogue {
        let late = self.activate_first && self.activation.is_some();
        let mut epilogue = Epilogue {
            bias: self.bias.map_or(null(), |bias| buffers.address(bias)),
            early_residual: self.has_residual && !late,
            late_residual: self.has_residual && late,
            ..Epilogue::NONE
        };
        match self.activation {
            None => {}
            Some(Activation::Clamp(low, high)) => epilogue.clamp = Some([low, high]),
            Some(Activation::PRelu(slopes)) => epilogue.slopes = buffers.address(slopes),
            Some(Activation::Sigmoid) => epilogue.late_activation = Some(UnaryOp::Sigmoid),
            Some(Activation::Tanh) => epilogue.late_activation = Some(UnaryOp::Tanh),
            Some(Activation::Silu) => epilogue.late_activation = Some(UnaryOp::Silu),
            Some(Activation::Gelu) => epilogue.late_activation = Some(UnaryOp::Gelu),
            Some(Activation::GeluTanh) => epilogue.late_activation = Some(UnaryOp::GeluTanh),
            Some(Activation::HardSigmoid) => epilogue.late_activation = Some(UnaryOp::HardSigmoid),
            Some(Activation::HardSwish) => epilogue.hard_swish = true,
        }
        epilogue
    }
}

/// The operations of an epilogue, in the order in which they are applied. An absent bias or vector of slopes is null.
#[derive(Clone, Copy)]
pub struct Epilogue {
    /// Whether to add the partial sums that the output already holds.
    accumulate: bool,
    bias: *const f32,
    early_residual: bool,
    clamp: Option<[f32; 2]>,
    slopes: *const f32,
    hard_swish: bool,
    /// This field and the next make up the second pass.
    late_activation: Option<UnaryOp>,
    late_residual: bool,
}

/// A run of evenly spaced output pixels, and their residuals. Each pointer is to channel 0 of the first pixel.
#[derive(Clone, Copy)]
pub struct Pixels {
    pub count: usize,
    pub output: *mut f32,
    pub output_stride: isize,
    /// It is read only if the epilogue has a residual.
    pub residual: *const f32,
    pub residual_stride: isize,
}

impl Pixels {
    /// Treats the first `count` rows of a matrix as pixels. Its column stride must be 1.
    pub fn without_residual(count: usize, output: Matrix<f32>) -> Self {
        Self { count, output: output.start, output_stride: output.row_stride, residual: null(), residual_stride: 0 }
    }

    /// The run of `count` pixels that starts at number `first`.
    #[inline(always)]
    pub fn part(self, first: usize, count: usize) -> Self {
        Self {
            count,
            output: self.output.wrapping_offset(first as isize * self.output_stride),
            residual: self.residual.wrapping_offset(first as isize * self.residual_stride),
            ..self
        }
    }

    /// A run of the same length and start, whose pixels are `spacing` times as far apart.
    #[inline(always)]
    pub fn spaced(self, spacing: usize) -> Self {
        let [output_stride, residual_stride] =
            [self.output_stride, self.residual_stride].map(|it| it * spacing as isize);
        Self { output_stride, residual_stride, ..self }
    }
}

impl Epilogue {
    /// Stores the sums unchanged.
    pub const NONE: Self = Self {
        accumulate: false,
        bias: null(),
        early_residual: false,
        clamp: None,
        slopes: null(),
        hard_swish: false,
        late_activation: None,
        late_residual: false,
    };

    /// The epilogue for one block of a sum that is computed in several. Every block but the first adds to the output,
    /// and only the last applies the other operations.
    pub fn for_block(self, is_first: bool, is_last: bool) -> Self {
        Self { accumulate: !is_first, ..if is_last { self } else { Self::NONE } }
    }

    /// Prefetches the cache lines that [`Epilogue::store`] will access.
    #[inline(always)]
    pub fn prefetch<const ROWS: usize>(&self, pixels: Pixels, channel: usize, width: usize) {
        let rows = (0..ROWS).map(|row| pixels.part(row, 1));
        rows.clone().for_each(|row| lines(row.output.wrapping_add(channel), width).for_each(prefetch_owned));
        if self.early_residual || self.late_residual {
            rows.for_each(|row| lines(row.residual.wrapping_add(channel), width).for_each(prefetch_near));
        }
    }

    /// Applies the first pass to channels `channel..channel + width` of up to `ROWS` pixels, and stores them. The
    /// caller must run [`Epilogue::finish`] on them afterwards.
    ///
    /// # Safety
    /// `width` must reach into the last of the `VECTORS` vectors. Those channels must exist in each pixel's output, and
    /// in the residual, bias and slopes if the epilogue has them. No other thread may use those outputs.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
        pixels: Pixels,
        channel: usize,
        width: usize,
    ) {
        let last_lanes = width - (VECTORS - 1) * V::LANES;
        // Runs `$body` on each sum. The first form also loads the matching element of a matrix, and the second gives
        // its address.
        macro_rules! each {
            ($sum:ident, $other:ident in $first:expr, $stride:expr => $body:expr) => {
                each!($sum, address, lanes in $first, $stride => {
                    let $other = V::load_some(address, lanes);
                    $body
                })
            };
            ($sum:ident, $address:ident, $lanes:ident in $first:expr, $stride:expr => $body:expr) => {{
                let (first, stride): (_, isize) = ($first.wrapping_add(channel), $stride);
                for vector in 0..VECTORS {
                    let $lanes = if vector + 1 < VECTORS { V::LANES } else { last_lanes };
                    unroll!(row < ROWS => {
                        if row < pixels.count {
                            let $address = first.wrapping_offset(row as isize * stride).wrapping_add(vector * V::LANES);
                            let $sum = &mut sums[row][vector];
                            $body;
                        }
                    });
                }
            }};
        }
        // SAFETY: `each!` visits only rows below `pixels.count`, and `last_lanes` ends every access at `width`. The
        // caller guarantees those channels in the output, the residual, the bias and the slopes.
        unsafe {
            if self.accumulate {
                each!(sum, earlier in pixels.output, pixels.output_stride => *sum = *sum + earlier);
            }
            if !self.bias.is_null() {
                let bias = load_row::<V, VECTORS>(self.bias.add(channel), last_lanes);
                for row in &mut sums {
                    unroll!(vector < VECTORS => { row[vector] = row[vector] + bias[vector] });
                }
            }
            if self.early_residual {
                each!(sum, residual in pixels.residual, pixels.residual_stride => *sum = *sum + residual);
            }
            if let Some([low, high]) = self.clamp {
                for row in &mut sums {
                    unroll!(vector < VECTORS => { row[vector] = math::clamp(row[vector], low, high) });
                }
            }
            if !self.slopes.is_null() {
                let slopes = load_row::<V, VECTORS>(self.slopes.add(channel), last_lanes);
                for row in &mut sums {
                    unroll!(vector < VECTORS => { row[vector] = math::prelu(row[vector], slopes[vector]) });
                }
            }
            if self.hard_swish {
                for row in &mut sums {
                    unroll!(vector < VECTORS => { row[vector] = row[vector] * math::hard_sigmoid(row[vector]) });
                }
            }
            each!(sum, address, lanes in pixels.output, pixels.output_stride => sum.store_some(address, lanes));
        }
    }

    pub fn has_second_pass(&self) -> bool {
        self.late_activation.is_some() || self.late_residual
    }

    /// Applies the second pass, if there is one, to channels `channel..channel + width` of each run of pixels.
    ///
    /// # Safety
    /// Those channels must exist in each pixel's output, and in the residual if the epilogue has one. No other thread
    /// may use those outputs.
    #[inline(always)]
    pub unsafe fn finish(&self, simd: Simd, runs: impl IntoIterator<Item = Pixels>, channel: usize, width: usize) {
        if self.has_second_pass() {
            // Products flush subnormal numbers, but an activation must keep its subnormal results, as it does when it
            // is not fused.
            let _mode = FloatMode::Standard.enter();
            // SAFETY: the caller guarantees these channels in every run, and that no other thread uses them.
            runs.into_iter().for_each(|pixels| unsafe { self.second_pass(simd, pixels, channel, width) });
        }
    }

    /// Applies the second pass to one run of pixels.
    ///
    /// # Safety
    /// The requirements of [`Epilogue::finish`] apply.
    unsafe fn second_pass(&self, simd: Simd, pixels: Pixels, channel: usize, width: usize) {
        let output = Matrix::new(pixels.output, pixels.output_stride, 1).from(0, channel);
        let residual = Matrix::new(pixels.residual.cast_mut(), pixels.residual_stride, 1).from(0, channel);
        let extent = [pixels.count, width];
        let is_dense = output.is_dense(extent) && (!self.late_residual || residual.is_dense(extent));
        let [rows, len] = if is_dense { [1, pixels.count * width] } else { extent };
        // SAFETY: `[rows, len]` covers exactly the channels that the caller guarantees, because rows are merged only
        // when they have no gaps. The residual is an input, so it does not overlap the output.
        unsafe {
            if let Some(late_activation) = self.late_activation {
                elementwise::unary(simd, late_activation, output, output, [rows, len]);
            }
            if self.late_residual {
                for row in 0..rows {
                    let target = output.at(row, 0);
                    elementwise::binary(simd, BinaryOp::Add, [target, residual.at(row, 0)], target, len);
                }
            }
        }
    }
}

/// Loads the bias or the slopes for the channels of a tile.
///
/// # Safety
/// `first` must be readable for `VECTORS - 1` whole vectors, and `min(last_lanes, LANES)` floats after them.
#[inline(always)]
unsafe fn load_row<V: Vector, const VECTORS: usize>(first: *const f32, last_lanes: usize) -> [V; VECTORS] {
    let mut row = [V::zero(); VECTORS];
    for (index, vector) in row.iter_mut().enumerate() {
        let lanes = if index + 1 < VECTORS { V::LANES } else { last_lanes };
        // SAFETY: only the last vector is partial, and the caller guarantees the floats up to its `last_lanes`.
        *vector = unsafe { V::load_some(first.add(index * V::LANES), lanes) };
    }
    row
}
