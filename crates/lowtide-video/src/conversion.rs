//! Works out how a stream's pictures become frames: which region, at what size, which way up and with what colours.
//!
//! Three parties have a say: the stream's [`Format`], the container's [`Presentation`] and the user's [`FeedOptions`].
//! They are combined here into one [`Conversion`], which each device then only has to carry out.

use lowtide_error::{Result, bail, ensure};

use crate::format::{Chroma, ColourTags, Format, Pixels, Region};
use crate::options::FeedOptions;
use crate::orientation::Orientation;

/// How a decoded picture becomes a frame. Every device applies these steps in this order:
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
