//! The description of a convolution that all the methods share: its operands, window, filter and epilogue.
//!
//! The shapes are simplified here where that gives longer runs of evenly spaced pixels, because the microkernels are
//! faster on those.

use lowtide_compile::{BufferId, Conv};
use lowtide_ir::{Window, WindowAxis};

use super::packing::Packing;
use crate::buffers::{Buffers, View};
use crate::epilogue::{EpilogueSpec, Pixels};
use crate::machine::Machine;

/// Up to [`TILE_ROWS`](crate::tile::TILE_ROWS) output pixels in one row, spaced by the window's dilation.
#[derive(Clone, Copy)]
pub struct Line {
    /// The image, row and column of the first pixel.
    pub first: [usize; 3],
    pub count: usize,
}

/// A convolution's operands and parameters. The three views are `[N, H, W, C]`, with contiguous channels.
#[derive(Clone, Copy)]
pub struct Layer {
    pub input: View<4>,
    pub output: View<4>,
    /// This is a copy of `output` if the layer has no residual.
    pub residual: View<4>,
    pub window: Window,
    /// The buffer of the packed filter.
    pub packed: BufferId,
    pub packing: Packing,
    pub epilogue_spec: EpilogueSpec,
    /// Whether the pixels of the output and of the residual stay evenly spaced across the ends of rows and images, so
    /// that a tile may span them.
    pub rows_are_joined: bool,
}

impl Layer {
    pub fn new(conv: &Conv, machine: Machine) -> Self {
        let (epilogue_spec, mut residual) = EpilogueSpec::new(conv);
        let (input, mut output) = (View::<4>::new(&conv.input), View::<4>::new(&conv.output));

        if output.shape[2] == 1 {
            // With one column, the column stride is never used. Choosing this one lets the rows be joined.
            let axis = usize::from(output.shape[1] > 1);
            (output.strides[2], residual.strides[2]) = (output.strides[axis], residual.strides[axis]);
        }
        let mut layer = Self {
            input,
            output,
            residual,
            window: conv.window,
            packed: conv.packed,
            packing: Packing::new(&conv.filter, machine.simd),
            epilogue_spec,
            rows_are_joined: false,
        };
        let is_pointwise = conv.window.iter().enumerate().all(|(axis, window)| {
            let last = window.source(output.shape[axis + 1] - 1, 0);
            window.size == 1 && window.padding[0] == 0 && last < input.shape[axis + 1] as isize
        });
        if is_pointwise {
            layer.flatten();
        }
        layer.rows_are_joined = [&layer.output, &layer.residual].into_iter().all(|view| {
            let ([images, height, width, _], [image_stride, row_stride, stride, _]) = (view.shape, view.strides);
            (height == 1 || row_stride == stride * width as isize)
                && (images == 1 || image_stride == stride * (height * width) as isize)
        });
        layer
    }

    /// Merges the rows and images of a 1x1 convolution into one long row, as far as the strides allow.
    fn flatten(&mut self) {
        for axis in 1..3 {
            self.input.shape[axis] = self.output.shape[axis];
            self.input.strides[axis] *= self.window[axis - 1].stride as isize;
        }
        self.window = [WindowAxis::POINT; 2];
        let mut views = [&mut self.input, &mut self.output, &mut self.residual];
        for axis in [1, 0] {
            let len = views[0].shape[2];
            if len == 1 || views.iter().all(|view| view.strides[axis] == view.strides[2] * len as isize) {
                for view in &mut views {
                    view.strides[2] = view.strides[if len == 1 { axis } else { 2 }];
                    (view.shape[2], view.shape[axis]) = (len * view.shape[axis], 1);
                }
            }
        }
    }

    pub fn pixel_count(&self) -> usize {
        self.output.shape[..3].iter().product()
    }

    /// The addresses of a line's output pixels.
    #[inline(always)]
    pub fn line(&self, buffers: &Buffers, line: Line) -> Pixels {
        self.pixels(buffers, line.first, line.count).spaced(self.window[1].dilation)
    }

    /// The addresses of `count` consecutive output pixels, starting at the given image, row and column.
    #[inline(always)]
    pub fn pixels(&self, buffers: &Buffers, first: [usize; 3], count: usize) -> Pixels {
        Pixels {
            count,
            output: self.output.at(buffers, first),
            output_stride: self.output.strides[2],
            residual: self.residual.at(buffers, first),
            residual_stride: self.residual.strides[2],
        }
    }
}
