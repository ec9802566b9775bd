//! Turns decoded pictures into a model's input, inside the graph.

use crate::{Builder, Coordinates, DType, Interpolation, NodeId, Result, Scalar, ShapeText, Span, bail, ensure};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChannelOrder {
    #[default]
    Rgb,
    Bgr,
    /// One channel: 0.299 R + 0.587 G + 0.114 B.
    Gray,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ImageLayout {
    /// Batch, channels, height, width, as PyTorch models take it.
    #[default]
    Nchw,
    /// Batch, height, width, channels, as TensorFlow models take it.
    Nhwc,
}

/// How a picture of `[H, W, C]` or `[N, H, W, C]` pixels, RGB or grey, becomes a model's input.
///
/// It is resized, cropped, and normalised to `(pixel * scale - mean) / std` in f32. Pixels are u8, or f32 on the same
/// scale of 0 to 255; u16 is brought to that scale.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// Height and width of the result. `None` keeps the picture's.
    pub size: Option<(usize, usize)>,
    /// Resize the shorter side to this, keeping the proportions, and crop `size` from the centre. With `None` the
    /// picture is stretched to `size`.
    pub shorter_side: Option<usize>,
    pub interpolation: Interpolation,
    /// Average over all the pixels that shrink into one, as Pillow and torchvision do and OpenCV does not.
    pub antialias: bool,
    pub scale: f32,
    /// For each of the model's channels, in its order.
    pub mean: [f32; 3],
    pub std: [f32; 3],
    pub channels: ChannelOrder,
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
    pub fn prepare_image(&mut self, pixels: NodeId, image: &Image) -> Result<NodeId> {
        image.check()?;
        let (batch, height, width, channels) = match *self.shape(pixels) {
            [height @ (1..), width @ (1..), channels @ (1 | 3)] => (1, height, width, channels),
            [batch, height @ (1..), width @ (1..), channels @ (1 | 3)] => (batch, height, width, channels),
            ref other => bail!(Input, "a picture has shape HxWx3 or NxHxWx3 (or x1 if grey), not {}", ShapeText(other)),
        };
        let mut x = self.reshape(pixels, &[batch, height, width, channels])?;
        let mut scale = f64::from(image.scale);
        match self.dtype(x) {
            DType::U8 | DType::F32 => {}
            DType::U16 => (x, scale) = (self.cast(x, DType::F32)?, scale / 257.0),
            other => bail!(Input, "a picture's pixels are u8, u16 or f32, not {other}"),
        }
        let resized = match image.shorter_side {
            Some(side) => [height, width].map(|length| length * side / height.min(width)),
            None => image.size.map_or([height, width], Into::into),
        };
        let kept = image.size.map_or(resized, Into::into);
        // Rows first: that pass reads whole lines of the picture, and leaves less for the other.
        for (axis, length) in [(1, height), (2, width)] {
            let (resized, kept) = (resized[axis - 1], kept[axis - 1]);
            ensure!(kept <= resized, Input, "the crop of {kept} pixels is larger than the resized side of {resized}");
            let coordinates = Coordinates::HalfPixel { scale: length as f64 / resized as f64 };
            x =
                self.resize_axis(x, axis, resized, coordinates, image.interpolation, image.antialias, image.antialias)?;
            let start = ((resized - kept) as f64 / 2.0).round_ties_even() as usize;
            x = self.slice(x, axis, Span::new(start, kept))?;
        }
        x = match (image.channels, channels) {
            (ChannelOrder::Gray, 3) => self.resample(x, 3, 1, 3, |_| vec![(0, 0.299), (1, 0.587), (2, 0.114)])?,
            (ChannelOrder::Bgr, _) => self.flip(x, 3)?,
            _ => x,
        };
        let count = if image.channels == ChannelOrder::Gray { 1 } else { 3 };
        let (mean, std) = (image.mean.map(f64::from), image.std.map(f64::from));
        let factor = self.tabulate(DType::F32, &[count], |channel| Scalar::Float(scale / std[channel]))?;
        let shift = self.tabulate(DType::F32, &[count], |channel| Scalar::Float(-mean[channel] / std[channel]))?;
        let x = self.cast(x, DType::F32)?;
        let x = self.mul(x, factor)?;
        let x = self.add(x, shift)?;
        if image.layout == ImageLayout::Nchw { self.permute(x, &[0, 3, 1, 2]) } else { Ok(x) }
    }
}
