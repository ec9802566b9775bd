//! The types that describe a stream's pictures and a frame's pixels.

use std::fmt;

use lowtide_error::{Result, bail, ensure};
pub use lowtide_ir::Pixels;

use crate::{FeedOptions, Orientation};

/// A video codec that lowtide decodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// H.264, also called AVC.
    H264,
    /// H.265, also called HEVC.
    H265,
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["H.264", "H.265"][*self as usize])
    }
}

/// A chroma format. The variants are in the order of the standards' `chroma_format_idc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chroma {
    /// There is only luma.
    Gray,
    /// Chroma has half the width and half the height of luma.
    Yuv420,
    /// Chroma has half the width of luma.
    Yuv422,
    /// Chroma has the same size as luma.
    Yuv444,
}

impl Chroma {
    /// Returns how many pixels across and down share one chroma sample.
    pub fn subsampling(self) -> (usize, usize) {
        [(1, 1), (2, 2), (2, 1), (1, 1)][self as usize]
    }
}

/// A rectangle within a picture, measured in pixels from the picture's top left corner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The first column.
    pub left: usize,
    /// The first row.
    pub top: usize,
    /// The number of columns.
    pub width: usize,
    /// The number of rows.
    pub height: usize,
}

impl Region {
    /// Returns what remains of a picture without its left, right, top and bottom margins, or `None` if nothing does.
    pub(crate) fn within(width: usize, height: usize, [left, right, top, bottom]: [usize; 4]) -> Option<Self> {
        let remainder = |side: usize, a: usize, b| side.checked_sub(a.checked_add(b)?).filter(|&rest| rest > 0);
        Some(Self { left, top, width: remainder(width, left, right)?, height: remainder(height, top, bottom)? })
    }
}

/// What a stream or its container says about colour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ColourTags {
    /// The `MatrixCoefficients` code of ITU-T H.273, or `None` if it is unspecified.
    pub matrix: Option<u8>,
    /// Whether the samples use their full range, as opposed to 16 to 235 for 8-bit luma.
    pub is_full_range: Option<bool>,
}

impl ColourTags {
    pub(crate) fn matrix_of(code: u64) -> Option<u8> {
        const UNSPECIFIED: u8 = 2;
        u8::try_from(code).ok().filter(|&code| code != UNSPECIFIED)
    }
}

/// The properties of a stream's pictures, as its sequence parameter set states them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    /// The codec that the pictures are coded in.
    pub codec: Codec,
    /// The width before cropping.
    pub coded_width: usize,
    /// The height before cropping.
    pub coded_height: usize,
    /// The side in pixels of a macroblock or coding tree block, which are the units that slices consist of.
    pub block_side: usize,
    /// The part of the coded picture that is shown.
    pub visible: Region,
    /// How the chroma is subsampled.
    pub chroma: Chroma,
    /// The bits in a sample of luma or chroma, whichever has more.
    pub bit_depth: u8,
    /// Whether pictures may be coded as fields.
    pub is_interlaced: bool,
    /// The most pictures that are kept for reference.
    pub reference_frames: usize,
    /// The most pictures that can be decoded before a picture and yet be displayed after it.
    pub reordered_frames: usize,
    /// The size in frames of the decoded picture buffer, as the stream declares it or else as its level allows.
    pub dpb_frames: usize,
    /// The stream's own colour tags, which take precedence over the container's.
    pub colour: ColourTags,
    /// The frames per second, if the stream states them.
    pub frame_rate: Option<f64>,
}

/// From a picture to a frame, in this order:
///
/// 1. Each pixel of `region` takes the chroma sample that covers it, and becomes RGB, rounded and clamped to bytes.
/// 2. The result is scaled to `width` by `height` with a triangle filter that widens when shrinking, as Pillow's
///    bilinear filter does. Taps outside the region are left out.
/// 3. The result is mirrored and then rotated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conversion {
    /// The part to convert, measured from the corner of the visible picture.
    pub region: Region,
    /// The width after scaling and before rotation.
    pub width: usize,
    /// The height after scaling and before rotation.
    pub height: usize,
    /// The mirroring and rotation.
    pub orientation: Orientation,
    /// The layout of the frame's bytes.
    pub pixels: Pixels,
    /// The weights of red and blue in luma, which the standards call Kr and Kb.
    pub luma_weights: (f32, f32),
    /// Whether the picture's samples use their full range.
    pub is_full_range: bool,
}

/// What a container says about how to display its stream.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Presentation {
    pub colour: ColourTags,
    /// The left, right, top and bottom margins that are cut off before the picture is rotated.
    pub margins: [usize; 4],
    pub orientation: Orientation,
}

impl Conversion {
    /// Combines the stream's format, the container's presentation and the user's options.
    pub(crate) fn new(format: &Format, presentation: Presentation, options: &FeedOptions) -> Result<Self> {
        let is_nv12 = options.pixels == Pixels::Nv12;
        ensure!(
            !is_nv12 || (format.chroma == Chroma::Yuv420 && format.bit_depth == 8),
            Feed,
            "NV12 frames need an 8-bit 4:2:0 stream, which this is not. Ask for RGB or BGR"
        );
        let Presentation { margins, orientation, .. } = if is_nv12 { Presentation::default() } else { presentation };
        let (Region { width, height, .. }, quarter_turns) = (format.visible, orientation.quarter_turns);
        // Margins that would leave no picture are ignored, as in FFmpeg.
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
        // The user gives the crop in the upright picture, so the rotation and mirroring are undone to find it in the
        // source.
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
            // Code 0 means that the planes are green, blue and red. Cameras that leave the field blank send it too, so
            // it is believed only for 4:4:4.
            Some(matrix @ (0 | 8 | 10..=17)) if !is_nv12 && (matrix != 0 || format.chroma == Chroma::Yuv444) => {
                bail!(Feed, "its colour matrix (number {matrix}) is not BT.601, 709 or 2020. Encode it in one")
            }
            _ => (0.299, 0.114),
        };
        let is_full_range = format.colour.is_full_range.or(presentation.colour.is_full_range).unwrap_or(false);
        Ok(Self { region, width, height, orientation, pixels: options.pixels, luma_weights, is_full_range })
    }

    /// Returns the frame's height and width, after rotation.
    pub fn size(&self) -> (usize, usize) {
        if self.orientation.quarter_turns % 2 == 1 { (self.width, self.height) } else { (self.height, self.width) }
    }

    /// Returns the frame's size in bytes.
    pub fn bytes(&self) -> usize {
        self.width * self.height * 3 / if self.pixels == Pixels::Nv12 { 2 } else { 1 }
    }
}
