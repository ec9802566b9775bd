//! The arrangements of a picture's bytes that feeds deliver and tensors can be marked with.

/// How a frame's bytes are arranged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pixels {
    /// `[H, W, 3]`.
    #[default]
    Rgb,
    /// `[H, W, 3]`, as OpenCV has it.
    Bgr,
    /// `[H * 3 / 2, W]`: the decoder's own samples, luma and then interleaved chroma. It is for 8-bit 4:2:0 streams,
    /// and is never cropped, scaled or turned.
    Nv12,
}
