//! Turns decoded pictures into a model's input, inside the graph.

use lowtide_error::{Result, bail, ensure};

use crate::{Builder, Coordinates, DType, Interpolation, NodeId, Rounding, Scalar, ShapeText, Span};

/// The shares of red, green and blue in grey, from ITU-R BT.601.
const LUMA: [f64; 3] = [0.299, 0.587, 0.114];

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

/// How a picture of `[H, W, C]` or `[N, H, W, C]` pixels becomes a model's input. It is RGB or grey, or BGR if its
/// tensor says so, as the frames of a BGR feed do.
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
    /// Pillow has `Nearest(Rounding::HalfUp)`, `Linear` and `Cubic(-0.5)`. OpenCV differs in having `Cubic(-0.75)`.
    pub interpolation: Interpolation,
    /// Resize as Pillow and torchvision do, which average all the pixels that shrink into one. Otherwise resize as
    /// OpenCV does.
    pub antialias: bool,
    pub scale: f32,
    /// For each of the model's channels, in its order.
    pub mean: [f32; 3],
    pub std: [f32; 3],
    /// What the model takes, whatever the picture holds.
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
    /// `order` is that of the picture's own channels, if it has three.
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

    /// Sizes and offsets are rounded as in torchvision's `Resize` and `CenterCrop`. `white` is the largest value of
    /// integer pixels.
    fn resize_and_crop(&mut self, mut x: NodeId, image: &Image, white: Option<f64>) -> Result<NodeId> {
        let (height, width) = (self.shape(x)[1], self.shape(x)[2]);
        let resized = match image.shorter_side {
            Some(side) => [height, width].map(|length| length * side / height.min(width)),
            None => image.size.map_or([height, width], Into::into),
        };
        let kept = image.size.map_or(resized, Into::into);
        // A cubic filter overshoots at edges. OpenCV clamps integer pixels once, at the end. Pillow clamps after each
        // pass, so the order of its passes shows in the result. Pillow 13 resizes the width first, unless the height
        // loses over twice as many pixels. Otherwise the height goes first, since that pass reads whole rows.
        let ceiling = white.filter(|_| matches!(image.interpolation, Interpolation::Cubic(_)));
        let clamps_each_pass = ceiling.is_some() && image.antialias;
        let [lost_rows, lost_columns] = [height as i64 - resized[0] as i64, width as i64 - resized[1] as i64];
        let is_width_first = clamps_each_pass && lost_rows <= (2 * lost_columns).max(0);
        for axis in if is_width_first { [2, 1] } else { [1, 2] } {
            let (resized, kept) = (resized[axis - 1], kept[axis - 1]);
            ensure!(kept <= resized, Input, "the crop of {kept} pixels is larger than the resized side of {resized}");
            x = self.resize_side(x, axis, resized, image)?;
            let start = ((resized - kept) as f64 / 2.0).round_ties_even() as usize;
            x = self.slice(x, axis, Span::new(start, kept))?;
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
        // Many positions fall exactly between two pixels, where the last bit of the arithmetic chooses one. So each
        // library's position is computed as that library computes it.
        let (is_deep, mut running_centre) = (self.dtype(x) == DType::U16, scale / 2.0);
        let indices = self.tabulate(DType::I32, &[size], |index| {
            let position = match (image.antialias, is_deep) {
                // OpenCV takes the pixel under the corner, by the reciprocal of the zoom.
                (false, _) => index as f64 * (1.0 / (size as f64 / length as f64)),
                // Pillow takes the pixel under the centre, by a running sum unless the picture has 16 bits.
                (true, false) => running_centre,
                (true, true) => (index as f64 + 0.5) * scale,
            };
            running_centre += scale;
            Scalar::Int((position as i64).min(length as i64 - 1))
        })?;
        self.gather(x, indices, axis, false)
    }
}
