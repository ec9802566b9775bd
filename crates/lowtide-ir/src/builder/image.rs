//! Image preprocessing: resizes, crops and normalises decoded pictures inside the graph.
//!
//! It runs as part of the model, so its memory is planned with the model's and it runs on the same device. The
//! arithmetic follows Pillow or OpenCV, whichever the model was trained with.

use lowtide_error::{Result, bail, ensure};

use super::Builder;
use super::resize::{Coordinates, Interpolation, Rounding};
use crate::graph::NodeId;
use crate::op::Span;
use crate::types::{DType, Scalar, ShapeText};

/// The weights of red, green and blue in a grey value, from ITU-R BT.601.
const LUMA: [f64; 3] = [0.299, 0.587, 0.114];

/// The colour channels of a picture, and their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChannelOrder {
    /// Red, green and blue.
    #[default]
    Rgb,
    /// Blue, green and red, as in OpenCV.
    Bgr,
    /// One grey channel, computed as 0.299 R + 0.587 G + 0.114 B.
    Gray,
}

/// The order of axes in which a model takes its pictures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ImageLayout {
    /// Batch, channels, height, width, as PyTorch models take it.
    #[default]
    Nchw,
    /// Batch, height, width, channels, as TensorFlow models take it.
    Nhwc,
}

/// Describes how a picture of shape `[H, W, C]` or `[N, H, W, C]` becomes a model's input.
///
/// The picture is RGB or grey, unless its tensor is marked as BGR, as the frames of a BGR feed are. It is resized,
/// cropped, and then normalised to `(pixel * scale - mean) / std` in f32. Pixels are u8, or f32 on the same scale of 0
/// to 255. Pixels of u16 are first brought to that scale.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// The height and width of the result. `None` leaves the picture at its own size.
    pub size: Option<(usize, usize)>,
    /// If set, the picture is resized so that its shorter side has this length and its proportions stay, and `size` is
    /// then cropped from the centre. With `None`, the picture is stretched to `size`.
    pub shorter_side: Option<usize>,
    /// The resampling filter. Pillow's filters are `Nearest(Rounding::HalfUp)`, `Linear` and `Cubic(-0.5)`. OpenCV's
    /// cubic filter is `Cubic(-0.75)`.
    pub interpolation: Interpolation,
    /// If true, resizing follows Pillow and torchvision, which average all the pixels that shrink into one. Otherwise
    /// it follows OpenCV.
    pub antialias: bool,
    /// The factor that pixel values are multiplied by first.
    pub scale: f32,
    /// The mean to subtract from each channel, in the model's channel order.
    pub mean: [f32; 3],
    /// The standard deviation to divide each channel by, in the model's channel order.
    pub std: [f32; 3],
    /// The channels that the model takes. The picture is converted if its own are different.
    pub channels: ChannelOrder,
    /// The order of axes that the model takes.
    pub layout: ImageLayout,
}

impl Default for Image {
    fn default() -> Self {
        Self {
            size: None,
            shorter_side: None,
            interpolation: Interpolation::Linear,
            antialias: true,
            scale: 1.0 / 255.0,
            mean: [0.0; 3],
            std: [1.0; 3],
            channels: ChannelOrder::Rgb,
            layout: ImageLayout::Nchw,
        }
    }
}

impl Image {
    /// Refuses settings that no picture could satisfy.
    pub fn check(&self) -> Result<()> {
        let sides = self.size.into_iter().flat_map(|(height, width)| [height, width]).chain(self.shorter_side);
        ensure!(sides.into_iter().all(|side| (1..1 << 20).contains(&side)), Input, "an image size is 0 or too large");
        let numbers = self.mean.iter().chain(&self.std).chain([&self.scale]);
        ensure!(
            numbers.into_iter().all(|number| number.is_finite()) && !self.std.contains(&0.0),
            Input,
            "an image's scale, mean and std must be finite, and its std must not be 0"
        );
        Ok(())
    }
}

impl Builder {
    /// Adds the preprocessing that `image` describes. `order` is the order of the picture's own channels, if it has
    /// three.
    pub fn prepare_image(&mut self, pixels: NodeId, order: ChannelOrder, image: &Image) -> Result<NodeId> {
        image.check()?;
        let (batch, height, width, channels) = match *self.shape(pixels) {
            [height @ (1..), width @ (1..), channels @ (1 | 3)] => (1, height, width, channels),
            [batch, height @ (1..), width @ (1..), channels @ (1 | 3)] => (batch, height, width, channels),
            ref other => bail!(Input, "a picture has shape HxWx3 or NxHxWx3 (or x1 if grey), not {}", ShapeText(other)),
        };
        let white = match self.dtype(pixels) {
            DType::U8 => Some(255.0),
            DType::U16 => Some(65535.0),
            DType::F32 => None,
            other => bail!(Input, "a picture's pixels are u8, u16 or f32, not {other}"),
        };
        let x = self.reshape(pixels, &[batch, height, width, channels])?;
        let x = self.resize_and_crop(x, image, white)?;
        let x = match image.channels {
            _ if channels == 1 => x,
            ChannelOrder::Gray => {
                let positions = if order == ChannelOrder::Bgr { [2, 1, 0] } else { [0, 1, 2] };
                self.resample(x, 3, 1, 3, |_| positions.into_iter().zip(LUMA).collect())?
            }
            wanted if wanted == order => x,
            _ => self.flip(x, 3)?,
        };
        let count = if image.channels == ChannelOrder::Gray { 1 } else { 3 };
        let scale = f64::from(image.scale) / white.map_or(1.0, |white| white / 255.0);
        let (mean, std) = (image.mean.map(f64::from), image.std.map(f64::from));
        let factor = self.tabulate(DType::F32, &[count], |channel| Scalar::Float(scale / std[channel]))?;
        let shift = self.tabulate(DType::F32, &[count], |channel| Scalar::Float(-mean[channel] / std[channel]))?;
        let x = self.cast(x, DType::F32)?;
        let x = self.mul(x, factor)?;
        let x = self.add(x, shift)?;
        if image.layout == ImageLayout::Nchw { self.permute(x, &[0, 3, 1, 2]) } else { Ok(x) }
    }

    /// Resizes and crops `x [N, H, W, C]`, rounding sizes and offsets as torchvision's `Resize` and `CenterCrop` do.
    /// `white` is the largest pixel value, if the pixels are integers.
    fn resize_and_crop(&mut self, mut x: NodeId, image: &Image, white: Option<f64>) -> Result<NodeId> {
        let (height, width) = (self.shape(x)[1], self.shape(x)[2]);
        let resized = match image.shorter_side {
            Some(side) => [height, width].map(|length| length * side / height.min(width)),
            None => image.size.map_or([height, width], Into::into),
        };
        let cropped = image.size.map_or(resized, Into::into);
        // A cubic filter overshoots at edges. OpenCV clamps integer pixels once, at the end. Pillow clamps after each
        // pass, so the order of its passes affects the result: Pillow 13 resizes the width first, unless the height
        // loses more than twice as many pixels. Where the order does not matter, the height goes first, because that
        // pass reads whole rows.
        let ceiling = white.filter(|_| matches!(image.interpolation, Interpolation::Cubic(_)));
        let clamps_each_pass = ceiling.is_some() && image.antialias;
        let [lost_rows, lost_columns] = [height as i64 - resized[0] as i64, width as i64 - resized[1] as i64];
        let is_width_first = clamps_each_pass && lost_rows <= (2 * lost_columns).max(0);
        for axis in if is_width_first { [2, 1] } else { [1, 2] } {
            let (resized, cropped) = (resized[axis - 1], cropped[axis - 1]);
            ensure!(
                cropped <= resized,
                Input,
                "the crop of {cropped} pixels is larger than the resized side of {resized}"
            );
            x = self.resize_side(x, axis, resized, image)?;
            let start = ((resized - cropped) as f64 / 2.0).round_ties_even() as usize;
            x = self.slice(x, axis, Span::new(start, cropped))?;
            if let Some(ceiling) = ceiling.filter(|_| (clamps_each_pass || axis == 2) && self.dtype(x).is_float()) {
                x = self.clamp(x, 0.0, ceiling)?;
            }
        }
        Ok(x)
    }

    fn resize_side(&mut self, x: NodeId, axis: usize, size: usize, image: &Image) -> Result<NodeId> {
        let length = self.shape(x)[axis];
        let scale = length as f64 / size as f64;
        if image.interpolation != Interpolation::Nearest(Rounding::HalfUp) || size == length {
            let coordinates = Coordinates::HalfPixel { scale };
            return self.resize_axis(x, axis, size, coordinates, image.interpolation, image.antialias, image.antialias);
        }
        // Many positions fall exactly between two pixels, and then the last bit of the arithmetic decides which one is
        // taken. Each library's position is therefore computed exactly as that library computes it.
        let (is_16_bit, mut running_centre) = (self.dtype(x) == DType::U16, scale / 2.0);
        let indices = self.tabulate(DType::I32, &[size], |index| {
            let position = match (image.antialias, is_16_bit) {
                // OpenCV takes the pixel under the output's corner, and multiplies by the reciprocal of the zoom.
                (false, _) => index as f64 * (1.0 / (size as f64 / length as f64)),
                // Pillow takes the pixel under the output's centre. It finds the centre by a running sum, except in
                // 16-bit pictures.
                (true, false) => running_centre,
                (true, true) => (index as f64 + 0.5) * scale,
            };
            running_centre += scale;
            Scalar::Int((position as i64).min(length as i64 - 1))
        })?;
        self.gather(x, indices, axis, false)
    }
}
