//! Computes the arguments of `picture.cu`, the kernel that turns a decoded picture into RGB. This needs no GPU.
//!
//! Rotation and mirroring become an origin and two steps in the output, and the colour matrix and range become the
//! coefficients of one affine map.

use lowtide_error::{Result, ensure};
use lowtide_nvidia::{Source, SourceFiles};

use super::coding::Coding;
use crate::format::{Chroma, Region};

/// The threads in a block, as in the kernel's launch bounds.
pub const THREADS: u32 = 256;
/// The kernel indexes pixels with signed 32-bit numbers.
const MAX_PIXELS: usize = 1 << 30;

/// The location of a picture's planes while its surface is mapped.
#[derive(Clone, Copy)]
pub struct Planes {
    /// The GPU address of the luma plane.
    pub address: usize,
    /// The bytes from one row to the next.
    pub pitch: usize,
    /// The rows from the start of one plane to the start of the next.
    pub rows: usize,
}

/// How a picture becomes a frame of RGB or BGR bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RgbConversion {
    /// The part of the coded picture to convert.
    pub crop: Region,
    /// The frame's height and width before rotation.
    pub size: [usize; 2],
    /// Whether left and right are swapped. That happens before rotation.
    pub is_mirrored: bool,
    /// The clockwise rotation.
    pub quarter_turns: u8,
    /// The weights of red and blue in luma, such as 0.299 and 0.114 for BT.601.
    pub kr: f32,
    pub kb: f32,
    /// Whether samples use their whole range. Otherwise 8-bit luma runs from 16 to 235, and chroma to 240.
    pub full_range: bool,
    pub bgr: bool,
}

/// The kernel's `Axis`.
#[repr(C)]
struct Axis {
    start: u32,
    source: u32,
    size: u32,
    step: i32,
    scale: f32,
}

/// The kernel's `Args`, where the fields are described.
#[repr(C)]
pub struct Args {
    planes: [usize; 3],
    output: usize,
    axes: [Axis; 2],
    pitch: u32,
    is_wide: u32,
    chroma_step: u32,
    chroma_shift: u32,
    black: f32,
    grey: f32,
    gain: f32,
    from_blue: [f32; 3],
    from_red: [f32; 3],
    origin: i32,
    pub threads: u32,
}

/// The kernel's source. It asserts that its `Args` has the size of the one here.
pub fn source() -> Source {
    static FILES: SourceFiles = SourceFiles::new(&[("picture.cu", include_str!("picture.cu"))]);
    FILES.source("picture.cu").with("ARGS_BYTES", size_of::<Args>())
}

/// Checks that `crop` lies in the coded picture. A stray access would ruin the context for everyone who shares it.
pub fn check_crop(crop: Region, coding: &Coding) -> Result<()> {
    let is_inside = |start: usize, len, side| len > 0 && start.saturating_add(len) <= side;
    ensure!(
        is_inside(crop.top, crop.height, coding.height) && is_inside(crop.left, crop.width, coding.width),
        Internal,
        "{crop:?} lies outside a picture of {coding}"
    );
    Ok(())
}

impl RgbConversion {
    /// Checks what the kernel relies on: the frame's size, and that the crop lies in the picture.
    pub fn check(&self, coding: &Coding) -> Result<()> {
        let pixels = self.size[0].saturating_mul(self.size[1]);
        ensure!((1..=MAX_PIXELS).contains(&pixels), Input, "a frame cannot have {pixels} pixels");
        check_crop(self.crop, coding)
    }

    /// The arguments that convert the picture at `planes` into the frame at the address `output`.
    pub fn arguments(&self, coding: &Coding, planes: Planes, output: usize) -> Args {
        let (Self { crop, kr, kb, .. }, Planes { address, pitch, .. }) = (*self, planes);
        let [rows, columns] = self.size.map(|side| side as i32);
        let (origin, row_step, column_step) = match self.quarter_turns % 4 {
            0 => (0, columns, 1),
            1 => (rows - 1, -1, rows),
            2 => (rows * columns - 1, -columns, -1),
            _ => ((columns - 1) * rows, 1, -rows),
        };
        let (origin, column_step) =
            if self.is_mirrored { (origin + (columns - 1) * column_step, -column_step) } else { (origin, column_step) };
        let axis = |start: usize, source: usize, size: usize, step| Axis {
            step,
            start: start as u32,
            source: source as u32,
            size: size as u32,
            scale: source as f32 / size as f32,
        };
        let (plane, sample_bytes) = (pitch * planes.rows, coding.sample_bytes());
        // `step` is the stored value of one 8-bit level, and `white` is the highest stored value.
        let step = (1 << (8 * sample_bytes - 8)) as f32;
        let white = (((1 << coding.bits) - 1) << (8 * sample_bytes - coding.bits)) as f32;
        let (black, luma_span, chroma_span) =
            if self.full_range { (0.0, white, white) } else { (16.0 * step, 219.0 * step, 224.0 * step) };
        let gain = if coding.chroma != Chroma::Gray { 2.0 * 255.0 / chroma_span } else { 0.0 };
        let (blue, red, kg) = (gain * (1.0 - kb), gain * (1.0 - kr), 1.0 - kr - kb);
        let (mut from_blue, mut from_red) = ([0.0, -blue * kb / kg, blue], [red, -red * kr / kg, 0.0]);
        if self.bgr {
            from_blue.reverse();
            from_red.reverse();
        }
        Args {
            planes: [0, plane, plane + if coding.is_planar() { plane } else { sample_bytes }].map(|at| address + at),
            output,
            axes: [
                axis(crop.top, crop.height, self.size[0], row_step),
                axis(crop.left, crop.width, self.size[1], column_step),
            ],
            pitch: pitch as u32,
            is_wide: u32::from(sample_bytes == 2),
            chroma_step: if coding.is_planar() { 1 } else { 2 },
            chroma_shift: u32::from(!coding.is_planar()),
            black,
            grey: 128.0 * step,
            gain: 255.0 / luma_span,
            from_blue,
            from_red,
            origin,
            threads: (self.size[0] * self.size[1]) as u32,
        }
    }
}
