//! x

use lowtide_compile::{BufferId, Conv};
use lowtide_ir::{Window, WindowAxis};

use super::packing::Packing;
use crate::buffers::{Buffers, View};
use crate::epilogue::{EpilogueSpec, Pixels};
use crate::machine::Machine;

/// Up to [`TILE_ROWS`] output pixels of one row, which are the window's dilation apart.
#[derive(Clone, Copy)]
pub struct Line {
    /// The image, row and column.
    pub first: [usize; 3],
    pub count: usize,
}

/// What every method of convolution needs.
#[derive(Clone, Copy)]
pub struct Layer {
    pub input: View<4>,
    pub output: View<4>,
    pub residual: View<4>,
    pub window: Window,
    pub packed: BufferId,
    pub packing: Packing,
    pub epilogue_spec: EpilogueSpec,
    /// The output and the residual go on from row to row as they do from pixel to pixel.
    pub rows_are_joined: bool,
}

impl Layer {
    pub fn new(conv: &Conv, machine: Machine) -> Self {
        let (epilogue_spec, mut residual) = EpilogueSpec::new(conv);
        let (input, mut output) = (View::<4>::new(&conv.input), View::<4>::new(&conv.output));

        if output.shape[2] == 1 {
            // Any stride is right for one column, and this one lets rows join.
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

    /// Makes a pointwise layer's rows as long as its strides allow.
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

    #[inline(always)]
    pub fn line(&self, buffers: &Buffers, line: Line) -> Pixels {
        self.pixels(buffers, line.first, line.count).spaced(self.window[1].dilation)
    }

    /// `count` output pixels along a row, from image, row and column.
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
