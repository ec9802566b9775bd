//! Convolution on channels-last tensors.

mod block;
mod dense;
mod expanded;
mod in_place;
mod lanewise;
mod packing;
mod strip;
mod winograd;

use lowtide_compile::{BufferId, Conv};
use lowtide_ir::{Summation, Window, WindowAxis};

use crate::epilogue::{Pixels, Recipe};
use crate::job::{Buffers, Job, Machine, View};

pub use expanded::ExpandedJob;
pub use in_place::pack_in_place;
pub use packing::Packing;

pub fn prepare(conv: &Conv, machine: Machine) -> Box<dyn Job> {
    if let Some(expansion) = conv.expansion {
        return Box::new(ExpandedJob::new(conv, expansion, machine));
    }
    let layer = Layer::new(conv, machine);
    if layer.packing.is_lanewise {
        Box::new(lanewise::LanewiseJob::new(layer, machine))
    } else if conv.summation == Summation::Rounded
        && let Some(job) = winograd::WinogradJob::new(layer, machine)
    {
        Box::new(job)
    } else {
        Box::new(dense::DenseJob::new(layer, machine))
    }
}

/// What every method of convolution needs.
#[derive(Clone, Copy)]
struct Layer {
    input: View<4>,
    output: View<4>,
    residual: View<4>,
    window: Window,
    packed: BufferId,
    packing: Packing,
    recipe: Recipe,
    /// The output and the residual go on from row to row as they do from pixel to pixel.
    rows_join: bool,
}

impl Layer {
    fn new(conv: &Conv, machine: Machine) -> Self {
        let (recipe, mut residual) = Recipe::new(conv);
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
            recipe,
            rows_join: false,
        };
        let is_pointwise = conv.window.iter().enumerate().all(|(axis, window)| {
            let last = window.source(output.shape[axis + 1] - 1, 0);
            window.size == 1 && window.padding[0] == 0 && last < input.shape[axis + 1] as isize
        });
        if is_pointwise {
            layer.flatten();
        }
        layer.rows_join = [&layer.output, &layer.residual].into_iter().all(|view| {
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

    fn pixel_count(&self) -> usize {
        self.output.shape[..3].iter().product()
    }

    #[inline(always)]
    fn line(&self, buffers: &Buffers, line: block::Line) -> Pixels {
        self.pixels(buffers, line.first, line.count).spaced(self.window[1].dilation)
    }

    /// `count` output pixels along a row, from image, row and column.
    #[inline(always)]
    fn pixels(&self, buffers: &Buffers, first: [usize; 3], count: usize) -> Pixels {
        Pixels {
            count,
            output: self.output.at(buffers, first),
            output_stride: self.output.strides[2],
            residual: self.residual.at(buffers, first),
            residual_stride: self.residual.strides[2],
        }
    }
}
