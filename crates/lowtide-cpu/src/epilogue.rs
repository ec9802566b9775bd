//! What happens to a convolution's sums on their way to memory.
//!
//! The cheap parts are done in registers. The rest are a second pass over what has just been stored, so that their code
//! is not repeated in every microkernel.

use std::ptr::null;

use lowtide_compile::{Activation, BufferId, Conv};
use lowtide_ir::{BinaryOp, UnaryOp};

use crate::elementwise;
use crate::job::{Buffers, View};
use crate::simd::{Simd, Vector, math, unroll};

/// An epilogue before its buffers have addresses.
#[derive(Clone, Copy)]
pub struct Recipe {
    bias: Option<BufferId>,
    activation: Option<Activation>,
    activate_first: bool,
    has_residual: bool,
}

impl Recipe {
    /// Also gives the residual, for which the output stands in if there is none.
    pub fn new(conv: &Conv) -> (Self, View<4>) {
        let lowtide_compile::Epilogue { bias, ref residual, activation, activate_first } = conv.epilogue;
        let recipe = Self { bias, activation, activate_first, has_residual: residual.is_some() };
        (recipe, View::new(residual.as_ref().unwrap_or(&conv.output)))
    }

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
            Some(Activation::Sigmoid) => epilogue.curve = Some(UnaryOp::Sigmoid),
            Some(Activation::Tanh) => epilogue.curve = Some(UnaryOp::Tanh),
            Some(Activation::Silu) => epilogue.curve = Some(UnaryOp::Silu),
            Some(Activation::Gelu) => epilogue.curve = Some(UnaryOp::Gelu),
            Some(Activation::GeluTanh) => epilogue.curve = Some(UnaryOp::GeluTanh),
            Some(Activation::HardSigmoid) => epilogue.curve = Some(UnaryOp::HardSigmoid),
            Some(Activation::HardSwish) => epilogue.curve = Some(UnaryOp::HardSwish),
        }
        epilogue
    }
}

/// In the order of application. Vectors that are absent are null.
#[derive(Clone, Copy)]
pub struct Epilogue {
    /// Adds what the output holds already.
    accumulate: bool,
    bias: *const f32,
    early_residual: bool,
    clamp: Option<[f32; 2]>,
    slopes: *const f32,
    curve: Option<UnaryOp>,
    late_residual: bool,
}

/// Where the first channel of each of some pixels is.
#[derive(Clone, Copy)]
pub struct Pixels<const N: usize> {
    pub count: usize,
    pub output: [*mut f32; N],
    /// Unused unless the epilogue has a residual.
    pub residual: [*const f32; N],
}

impl<const N: usize> Pixels<N> {
    /// Evenly spaced pixels, from the first's address and their stride.
    #[inline(always)]
    pub fn spaced(count: usize, output: (*mut f32, isize), residual: (*const f32, isize)) -> Self {
        Self {
            count,
            output: std::array::from_fn(|pixel| output.0.wrapping_offset(pixel as isize * output.1)),
            residual: std::array::from_fn(|pixel| residual.0.wrapping_offset(pixel as isize * residual.1)),
        }
    }
}

impl Epilogue {
    pub const NONE: Self = Self {
        accumulate: false,
        bias: null(),
        early_residual: false,
        clamp: None,
        slopes: null(),
        curve: None,
        late_residual: false,
    };

    /// For one block of the terms of a long sum. The output holds the sum so far.
    pub fn for_block(self, is_first: bool, is_last: bool) -> Self {
        Self { accumulate: !is_first, ..if is_last { self } else { Self::NONE } }
    }

    /// Stores `width` channels from `channel` on, of the first `count` pixels. Only the last vector may be partial.
    /// [`Epilogue::finish`] must follow.
    ///
    /// # Safety
    /// Here and in `finish`, the pixels and the epilogue's vectors have those channels, and no other thread uses them.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize, const N: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
        (pixels, count): (&Pixels<N>, usize),
        channel: usize,
        width: usize,
    ) {
        macro_rules! each {
            ($row:ident, $at:ident, $lanes:ident, $sum:ident => $body:expr) => {
                for $row in 0..ROWS {
                    if $row < count {
                        unroll!(vector < VECTORS => {
                            let $at = channel + vector * V::LANES;
                            let $lanes = if vector + 1 < VECTORS { V::LANES } else { width - vector * V::LANES };
                            let $sum = &mut sums[$row][vector];
                            $body;
                        });
                    }
                }
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            if self.accumulate {
                each!(row, at, lanes, sum => *sum = *sum + V::load_some(pixels.output[row].add(at), lanes));
            }
            if !self.bias.is_null() {
                each!(row, at, lanes, sum => *sum = *sum + V::load_some(self.bias.add(at), lanes));
            }
            if self.early_residual {
                each!(row, at, lanes, sum => *sum = *sum + V::load_some(pixels.residual[row].add(at), lanes));
            }
            if let Some([low, high]) = self.clamp {
                each!(row, _at, _lanes, sum => *sum = math::clamp(*sum, low, high));
            }
            if !self.slopes.is_null() {
                each!(row, at, lanes, sum => *sum = math::prelu(*sum, V::load_some(self.slopes.add(at), lanes)));
            }
            each!(row, at, lanes, sum => sum.store_some(pixels.output[row].add(at), lanes));
        }
    }

    #[inline(always)]
    pub unsafe fn finish<const N: usize>(&self, simd: Simd, pixels: &Pixels<N>, channel: usize, width: usize) {
        if self.curve.is_none() && !self.late_residual {
            return;
        }
        let targets = pixels.output.map(|pixel| pixel.wrapping_add(channel));
        let (sources, targets) = (targets.map(<*mut f32>::cast_const), &targets[..pixels.count]);
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(curve) = self.curve {
                elementwise::unary(simd, curve, &sources, targets, width);
            }
            if self.late_residual {
                for (&target, residual) in targets.iter().zip(pixels.residual) {
                    elementwise::binary(simd, BinaryOp::Add, [target, residual.add(channel)], target, width);
                }
            }
        }
    }
}
