//! Decides how pictures become a model's input. The user's flags come first, and the model's declared shape fills in
//! the size, the channels and the layout.

use clap::{Args, ValueEnum};
use lowtide::{ChannelOrder, Dimension, Image, ImageLayout, Interpolation, Parameter, Rounding};

use crate::shape::parse_sizes;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Pictures: resized, cropped, then (pixel * scale - mean) / std")]
pub struct ImageFlags {
    /// Height and width, as in 112x96 or 224 [default: what the model declares, or else the picture's]
    #[arg(long, value_name = "HxW", value_parser = parse_size)]
    size: Option<(usize, usize)>,
    /// Resize the shorter side to this and crop --size from the centre, in place of stretching
    #[arg(long, value_name = "PIXELS")]
    shorter_side: Option<usize>,
    /// Multiplies pixels of 0 to 255, as in 1 or 1/127.5 [default: 1/255]
    #[arg(long, value_parser = parse_number)]
    scale: Option<f32>,
    /// One number, or one for each channel [default: 0]
    #[arg(long, value_name = "R,G,B", value_parser = parse_channels, allow_hyphen_values = true)]
    mean: Option<[f32; 3]>,
    /// One number, or one for each channel [default: 1]
    #[arg(long, value_name = "R,G,B", value_parser = parse_channels)]
    std: Option<[f32; 3]>,
    /// The channels that the model takes [default: gray if it declares one, or else rgb]
    #[arg(long, ignore_case = true)]
    channels: Option<Channels>,
    /// The order of the model's axes [default: what it declares, or else nchw]
    #[arg(long, ignore_case = true)]
    layout: Option<Layout>,
    /// [default: linear]
    #[arg(long, ignore_case = true)]
    interpolation: Option<Filter>,
    /// Resize as OpenCV does, not as Pillow and torchvision do
    #[arg(long)]
    no_antialias: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Channels {
    Rgb,
    Bgr,
    #[value(alias = "grey")]
    Gray,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layout {
    Nchw,
    Nhwc,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Filter {
    Nearest,
    #[value(alias = "bilinear")]
    Linear,
    #[value(alias = "bicubic")]
    Cubic,
}

impl ImageFlags {
    pub fn any_given(&self) -> bool {
        *self != Self::default()
    }

    pub fn image(&self, parameter: &Parameter) -> Image {
        let declared = match parameter.shape.as_deref() {
            Some([_, first, second, third]) => [first, second, third].map(|dimension| match dimension {
                Dimension::Fixed(size) => Some(*size),
                Dimension::Free(_) => None,
            }),
            _ => [None; 3],
        };
        let channels_last = matches!(declared[2], Some(1 | 3)) && !matches!(declared[0], Some(1 | 3));
        let (layout, [channels, height, width]) = match (self.layout, channels_last) {
            (Some(Layout::Nhwc), _) | (None, true) => (ImageLayout::Nhwc, [declared[2], declared[0], declared[1]]),
            _ => (ImageLayout::Nchw, declared),
        };
        let default = Image::default();
        Image {
            size: self.size.or(height.zip(width)),
            shorter_side: self.shorter_side,
            interpolation: match self.interpolation {
                Some(Filter::Nearest) => Interpolation::Nearest(Rounding::HalfUp),
                Some(Filter::Cubic) => Interpolation::Cubic(if self.no_antialias { -0.75 } else { -0.5 }),
                Some(Filter::Linear) | None => Interpolation::Linear,
            },
            antialias: !self.no_antialias,
            scale: self.scale.unwrap_or(default.scale),
            mean: self.mean.unwrap_or(default.mean),
            std: self.std.unwrap_or(default.std),
            channels: match (self.channels, channels) {
                (Some(Channels::Gray), _) | (None, Some(1)) => ChannelOrder::Gray,
                (Some(Channels::Bgr), _) => ChannelOrder::Bgr,
                _ => ChannelOrder::Rgb,
            },
            layout,
        }
    }
}

/// Describes what is done to pictures. No model file says how it was trained, so the user must be able to check these
/// values.
pub fn describe(image: &Image) -> String {
    let size = match (image.shorter_side, image.size) {
        (None, None) => "at their own size".to_owned(),
        (None, Some((height, width))) => format!("resized to {height}x{width}"),
        (Some(side), None) => format!("with the shorter side resized to {side}"),
        (Some(side), Some((height, width))) => format!("resized to {side} and cropped to {height}x{width}"),
    };
    let numbers = |[r, g, b]: [f32; 3]| if r == g && g == b { r.to_string() } else { format!("[{r}, {g}, {b}]") };
    let scale = if image.scale == Image::default().scale { "/ 255".to_owned() } else { format!("* {}", image.scale) };
    let (mean, std) = (numbers(image.mean), numbers(image.std));
    format!("pictures {size}, {:?}, {:?}, (pixel {scale} - {mean}) / {std}", image.channels, image.layout)
        .to_lowercase()
}

fn parse_size(text: &str) -> Result<(usize, usize), &'static str> {
    match parse_sizes(text).as_deref() {
        Ok(&[side]) => Ok((side, side)),
        Ok(&[height, width]) => Ok((height, width)),
        _ => Err("write the height and width, as in 112x96, or one number for a square"),
    }
}

fn parse_number(text: &str) -> Result<f32, &'static str> {
    let (top, bottom) = text.split_once('/').unwrap_or((text, "1"));
    match (top.trim().parse::<f32>(), bottom.trim().parse::<f32>()) {
        (Ok(top), Ok(bottom)) => Ok(top / bottom),
        _ => Err("write a number such as 0.5, or a fraction such as 1/255"),
    }
}

fn parse_channels(text: &str) -> Result<[f32; 3], &'static str> {
    let words = text.split([',', ' ', '(', ')', '[', ']']).filter(|word| !word.is_empty());
    match words.map(parse_number).collect::<Result<Vec<_>, _>>()?[..] {
        [all] => Ok([all; 3]),
        [r, g, b] => Ok([r, g, b]),
        _ => Err("write one number, or three between commas, with a point for decimals"),
    }
}
