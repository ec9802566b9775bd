//! The arrangements of a picture's bytes that feeds deliver and tensors can be marked with.

/// How a frame's bytes are arranged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pixels {
    /// Red, green and blue, with shape `[H, W, 3]`.
    #[default]
    Rgb,
    /// Blue, green and red as in OpenCV, with shape `[H, W, 3]`.
    Bgr,
    /// The decoder's own samples, with shape `[H * 3 / 2, W]`: the luma plane, and then interleaved chroma. It is for
    /// 8-bit 4:2:0 streams, and is never cropped, scaled or rotated.
    Nv12,
}
