//! What a stream's pictures are, and how they become frames.

use std::fmt;

use lowtide_error::{Result, bail, ensure};
pub use lowtide_ir::Pixels;

use crate::{FeedOptions, Orientation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    H264,
    H265,
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["H.264", "H.265"][*self as usize])
    }
}

/// In the order of `chroma_format_idc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chroma {
    Gray,
    Yuv420,
    Yuv422,
    Yuv444,
}

impl Chroma {
    /// How many pixels across and down share a sample of colour.
    pub fn subsampling(self) -> (usize, usize) {
        [(1, 1), (2, 2), (2, 1), (1, 1)][self as usize]
    }
}

/// A part of a picture, in pixels from its top left corner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub left: usize,
    pub top: usize,
    pub width: usize,
    pub height: usize,
}

impl Region {
    /// What remains of a picture without its left, right, top and bottom margins, if anything does.
    pub(crate) fn within(width: usize, height: usize, [left, right, top, bottom]: [usize; 4]) -> Option<Self> {
        let remainder = |side: usize, a: usize, b| side.checked_sub(a.checked_add(b)?).filter(|&rest| rest > 0);
        Some(Self { left, top, width: remainder(width, left, right)?, height: remainder(height, top, bottom)? })
    }
}

/// What a stream or its container says about colour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ColourTags {
    /// `MatrixCoefficients` of ITU-T H.273, unless it is unspecified.
    pub matrix: Option<u8>,
    pub is_full_range: Option<bool>,
}

impl ColourTags {
    pub(crate) fn matrix_of(code: u64) -> Option<u8> {
        const UNSPECIFIED: u8 = 2;
        u8::try_from(code).ok().filter(|&code| code != UNSPECIFIED)
    }
}

/// From a sequence parameter set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub codec: Codec,
    pub coded_width: usize,
    pub coded_height: usize,
    /// The side of a macroblock or coding tree block, which is what slices are made of.
    pub block_side: usize,
    /// The part of the coded picture that is shown.
    pub visible: Region,
    pub chroma: Chroma,
    pub bit_depth: u8,
    pub is_interlaced: bool,
    /// The most pictures that are kept for reference.
    pub reference_frames: usize,
    /// The most pictures that wait for their turn to be shown.
    pub reordered_frames: usize,
    /// The size of the picture buffer that the stream declares, or else that its level allows.
    pub dpb_frames: usize,
    pub colour: ColourTags,
    pub frame_rate: Option<f64>,
}

/// From a picture to a frame, in this order:
///
/// 1. Each pixel of `region` takes the chroma sample that covers it, and becomes RGB, rounded and clamped to bytes.
/// 2. That is scaled to `width` by `height` with a triangle filter that widens when shrinking, as Pillow's bilinear
///    one does. Taps outside the region are left out.
/// 3. That is mirrored and turned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conversion {
    /// Within the visible picture.
    pub region: Region,
    /// Before turning.
    pub width: usize,
    pub height: usize,
    pub orientation: Orientation,
    pub pixels: Pixels,
    /// The shares of red and blue in luma: Kr and Kb.
    pub luma_weights: (f32, f32),
    pub is_full_range: bool,
}

/// What a container adds to its stream.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Presentation {
    pub colour: ColourTags,
    /// The left, right, top and bottom margins that are cut off before the picture is turned.
    pub margins: [usize; 4],
    pub orientation: Orientation,
}

impl Conversion {
    pub(crate) fn new(format: &Format, presentation: Presentation, options: &FeedOptions) -> Result<Self> {
        let is_nv12 = options.pixels == Pixels::Nv12;
        ensure!(
            !is_nv12 || (format.chroma == Chroma::Yuv420 && format.bit_depth == 8),
            Feed,
            "NV12 frames need an 8-bit 4:2:0 stream, which this is not. Ask for RGB or BGR"
        );
        let Presentation { margins, orientation, .. } = if is_nv12 { Presentation::default() } else { presentation };
        let (Region { width, height, .. }, quarter_turns) = (format.visible, orientation.quarter_turns);
        // Margins that leave nothing are ignored, as in FFmpeg.
        let aperture = Region::within(width, height, margins).unwrap_or(Region { left: 0, top: 0, width, height });
        let turned = |(a, b)| if quarter_turns % 2 == 1 { (b, a) } else { (a, b) };
        let (mut width, mut height) = turned((aperture.width, aperture.height));
        let mut region = options.crop.unwrap_or(Region { left: 0, top: 0, width, height });
        ensure!(
            region.left.saturating_add(region.width) <= width && region.top.saturating_add(region.height) <= height,
            Input,
            "the crop of {}x{} at ({}, {}) reaches outside the picture, which is {width} wide and {height} high",
            region.width,
            region.height,
            region.left,
            region.top
        );
        // The crop is given upright, so it is turned back.
        for _ in 0..quarter_turns {
            let top = width - region.left - region.width;
            region = Region { left: region.top, top, width: region.height, height: region.width };
            (width, height) = (height, width);
        }
        if orientation.is_mirrored {
            region.left = width - region.left - region.width;
        }
        (region.left, region.top) = (aperture.left + region.left, aperture.top + region.top);
        let (height, width) = options.size.map_or((region.height, region.width), turned);
        let luma_weights = match format.colour.matrix.or(presentation.colour.matrix) {
            Some(1) => (0.2126, 0.0722),
            Some(4) => (0.30, 0.11),
            Some(7) => (0.212, 0.087),
            Some(9) => (0.2627, 0.0593),
            // 0 means planes of green, blue and red, but cameras that fill in nothing send it too.
            Some(matrix @ (0 | 8 | 10..=17)) if !is_nv12 && (matrix != 0 || format.chroma == Chroma::Yuv444) => {
                bail!(Feed, "its colour matrix (number {matrix}) is not BT.601, 709 or 2020. Encode it in one")
            }
            _ => (0.299, 0.114),
        };
        let is_full_range = format.colour.is_full_range.or(presentation.colour.is_full_range).unwrap_or(false);
        Ok(Self { region, width, height, orientation, pixels: options.pixels, luma_weights, is_full_range })
    }

    /// The frame's height and width, once it is turned.
    pub fn size(&self) -> (usize, usize) {
        if self.orientation.quarter_turns % 2 == 1 { (self.width, self.height) } else { (self.height, self.width) }
    }

    pub fn bytes(&self) -> usize {
        self.width * self.height * 3 / if self.pixels == Pixels::Nv12 { 2 } else { 1 }
    }
}
