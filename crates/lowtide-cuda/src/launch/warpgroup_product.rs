//! Launches `warpgroup_product.cu`, the convolution for sm_90, if tensor maps can describe all of its tensors.
//!
//! A tensor whose pixels are evenly spaced is mapped as a matrix `[channels, pixels]`. An input with a real window, and
//! an output with gaps between its rows, are mapped with four axes in the im2col mode.

use lowtide_compile::{Operand, Precision};
use lowtide_error::Result;
use lowtide_ir::WindowAxis;

use super::product::{Product, activation};
use super::tiling::ROW_BYTES;
use super::warpgroup_tiling::{WarpgroupTiling, Work};
use super::{Args, Grid, Launch, Site, at_precision, is_vectorizable, shape};
use crate::card::Card;
use crate::pack::{CHUNK_BYTES, factor_type};
use crate::tensor_map::{CopyMode, Corners, TensorMap};

/// The rows of results that a warp stores with one copy.
pub const PATCH_ROWS: u32 = 16;

// The limits of the im2col mode.
const MAX_WINDOW_STRIDE: usize = 8;
const MAX_WINDOW_REACH: usize = 256;

/// A tensor's sizes and its strides in bytes, as in [`TensorMap`].
#[derive(Clone)]
struct Axes(Vec<u64>, Vec<u64>);

impl Axes {
    fn is_4d(&self) -> bool {
        self.0.len() == 4
    }
}

/// A product, with the axes of its tensor maps.
pub struct WarpgroupProduct<'a> {
    product: &'a Product,
    input: Axes,
    /// The windows of the im2col mode, or `None` if the input is mapped as a matrix.
    corners: Option<Corners>,
    output: Axes,
    residual: Option<Axes>,
}

impl<'a> WarpgroupProduct<'a> {
    /// Gives `None` if the kernel cannot run the product. It also needs operands that are not in the caller's memory,
    /// which this does not check.
    pub fn new(card: &Card, product: &'a Product) -> Option<Self> {
        let Product { input, output, window, precision, .. } = product;
        let factor = factor_type(*precision);
        let is_aligned =
            |operand: &Operand| operand.dtype == factor && is_vectorizable(operand, 3, CHUNK_BYTES / factor.size());
        let is_supported = card.has_warpgroups()
            && *precision != Precision::F32
            && product.is_packed
            && product.problem().groups == 1
            && [input, output].into_iter().chain(&product.epilogue.residual).all(is_aligned);
        if !is_supported {
            return None;
        }
        let is_pointwise = window.iter().all(|axis| axis.size == 1 && axis.stride == 1 && axis.padding[0] == 0)
            && shape::<3>(input) == shape(output);
        let (input, corners) = match matrix(input).filter(|_| is_pointwise) {
            Some(matrix) => (matrix, None),
            None => (images(input)?, Some(corners(product)?)),
        };
        let residual = product.epilogue.residual.as_ref().map_or(Some(None), |residual| matrix(residual).map(Some))?;
        Some(Self { product, input, corners, output: matrix(output).or_else(|| images(output))?, residual })
    }

    fn steps_per_tap(&self) -> usize {
        (self.product.input.layout.shape[3] * self.product.input.dtype.size()).div_ceil(ROW_BYTES)
    }

    /// The sizes that the choice of a tile depends on.
    pub fn work(&self) -> Work {
        let (problem, [vertical, horizontal]) = (self.product.problem(), self.product.window);
        Work {
            pixels: problem.pixels,
            channels: problem.channels,
            steps: vertical.size * horizontal.size * self.steps_per_tap(),
            element_bytes: self.product.input.dtype.size(),
            has_residual: self.residual.is_some(),
        }
    }

    pub fn lower(&self, site: &Site, tiling: WarpgroupTiling) -> Result<Launch> {
        let Product { input, filter, output, window, epilogue, precision, .. } = self.product;
        let (work, tile, (activation, [low, high], slopes)) = (self.work(), tiling.tile, activation(epilogue));
        let source = at_precision("warpgroup_product.cu", *precision)
            .with("TILE_M", tile.pixels)
            .with("TILE_N", tile.channels)
            .with("GROUPS", tile.groups)
            .with("RESIDENT", tile.resident)
            .with("SPLITS", tile.splits())
            .with("REALLOCATES_REGISTERS", tile.reallocates_registers())
            .with("ACTIVATION", format!("Activation({activation})"));
        let grid = Grid {
            blocks: tiling.blocks,
            parts: tiling.parts,
            is_clustered: tiling.parts > 1,
            threads: tile.threads(),
            shared_bytes: tiling.shared_bytes,
        };

        let (depth, pixels) = ((ROW_BYTES / work.element_bytes) as u32, tile.pixels as u32);
        let map = |element, Axes(sizes, strides), mode| TensorMap { element, sizes, strides, mode };
        let stored = if *precision == Precision::F16 { Precision::F16 } else { Precision::F32 };
        let patches = |axes: &Axes| {
            let every_pixel = CopyMode::Im2col { channels: depth, pixels: PATCH_ROWS, corners: Corners::EVERY_PIXEL };
            map(stored, axes.clone(), if axes.is_4d() { every_pixel } else { CopyMode::Tiled(vec![depth, PATCH_ROWS]) })
        };
        let panels = match self.corners {
            Some(corners) => CopyMode::Im2col { channels: depth, pixels, corners },
            None => CopyMode::Tiled(vec![depth, pixels]),
        };
        let [inputs, taps] = [input.layout.shape[3], window[0].size * window[1].size].map(|size| size as u64);
        let tap_bytes = inputs * work.element_bytes as u64;
        let rows = Axes(vec![inputs, taps, work.channels as u64], vec![tap_bytes, taps * tap_bytes]);
        let [_, height, width] = shape(output);
        Args::default()
            .tensor_map(Some((input, map(*precision, self.input.clone(), panels))))
            .tensor_map(Some((filter, map(*precision, rows, CopyMode::Tiled(vec![depth, 1, tile.channels as u32])))))
            .tensor_map(Some((output, patches(&self.output))))
            .tensor_map(epilogue.residual.as_ref().zip(self.residual.as_ref().map(patches)))
            .buffer(epilogue.bias)
            .buffer(slopes)
            .window(window, input)
            .divisors([work.channels.div_ceil(tile.channels), width, height, self.steps_per_tap(), window[1].size])
            .divisors([tiling.parts])
            .counts([tiling.stages, work.tiles(&tile), work.channels, work.steps, tiling.steps_per_part])
            .counts([self.corners.is_some(), self.output.is_4d()].map(usize::from))
            .counts([work.has_residual, epilogue.activate_first, site.is_independent].map(usize::from))
            .float(low)
            .float(high)
            .indexing(work.pixels)
            .launch(source, grid)
            .map(|launch| Launch { waits: !site.is_independent, ..launch })
    }
}

/// Maps `[N, H, W, C]` as `[C, pixels]`, if its pixels are evenly spaced.
fn matrix(operand: &Operand) -> Option<Axes> {
    let [images, height, width, channels] = shape(operand);
    let layout = operand.layout.reshaped(&[images * height * width, channels])?;
    axes(operand, &layout.shape, &layout.strides)
}

/// Maps `[N, H, W, C]` with all four of its axes.
fn images(operand: &Operand) -> Option<Axes> {
    axes(operand, &operand.layout.shape[..4], &operand.layout.strides[..4])
}

/// Reverses the axes and gives the strides in bytes. Fails unless each axis steps over the whole of the one inside it,
/// as a tensor map requires.
fn axes(operand: &Operand, shape: &[usize], strides: &[isize]) -> Option<Axes> {
    let (mut bytes, mut inside) = (Vec::new(), *shape.last()?);
    for (&size, &stride) in shape.iter().zip(strides).rev().skip(1) {
        let stride = if size == 1 { inside } else { usize::try_from(stride).ok().filter(|&it| it >= inside)? };
        bytes.push((stride * operand.dtype.size()) as u64);
        inside = stride * size;
    }
    Some(Axes(shape.iter().rev().map(|&size| size as u64).collect(), bytes))
}

/// The windows' corners for the im2col mode, if they are within its limits. Their offsets must fit in eight bits.
fn corners(Product { input, output, window, .. }: &Product) -> Option<Corners> {
    let along = |axis: usize| {
        let window: WindowAxis = window[axis];
        let [extent, count] = [input, output].map(|operand| operand.layout.shape[axis + 1]);
        let narrow = |offset: isize| i8::try_from(offset).ok().map(i32::from);
        let ends = [narrow(window.source(0, 0))?, narrow(window.source(count - 1, 0) - (extent as isize - 1))?];
        (window.stride <= MAX_WINDOW_STRIDE && window.reach() <= MAX_WINDOW_REACH)
            .then_some((ends, window.stride as u32))
    };
    let both = [along(1)?, along(0)?];
    Some(Corners { first: both.map(|it| it.0[0]), last: both.map(|it| it.0[1]), strides: both.map(|it| it.1) })
}
