//! The types that describe a stream's pictures and a frame's pixels.

use std::fmt;

pub use lowtide_ir::Pixels;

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
