//! The arguments of `picture.cu`. This needs no device.

use lowtide_error::{Result, ensure};
use lowtide_nvidia::{Source, SourceFiles};

use super::coding::Coding;
use crate::format::{Chroma, Region};

pub const THREADS: u32 = 256;
const MAX_PIXELS: usize = 1 << 30;

/// Where a mapped picture is.
#[derive(Clone, Copy)]
pub struct Planes {
    pub address: usize,
    /// Bytes from one row to the next.
    pub pitch: usize,
    /// From the start of one plane to the next.
    pub rows: usize,
}

/// How a picture becomes a frame of RGB or BGR bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RgbConversion {
    pub crop: Region,
    /// The frame's height and width, before it is turned.
    pub size: [usize; 2],
    /// Left and right change places before it is turned.
    pub is_mirrored: bool,
    /// Clockwise.
    pub quarter_turns: u8,
    /// The shares of red and blue in luma: 0.299 and 0.114 for BT.601.
    pub kr: f32,
    pub kb: f32,
    pub full_range: bool,
    pub bgr: bool,
}

#[repr(C)]
struct Axis {
    start: u32,
    source: u32,
    size: u32,
    step: i32,
    scale: f32,
}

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
    pub fn check(&self, coding: &Coding) -> Result<()> {
        let pixels = self.size[0].saturating_mul(self.size[1]);
        ensure!((1..=MAX_PIXELS).contains(&pixels), Input, "a frame cannot have {pixels} pixels");
        check_crop(self.crop, coding)
    }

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
        // One step of an 8-bit sample, and the highest value, as they are stored.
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
