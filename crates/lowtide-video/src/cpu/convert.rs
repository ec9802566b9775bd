//! Converts a decoded YCbCr picture to a frame, as a [`Conversion`] describes.
//!
//! The work is done one row at a time, so that no whole picture is held between the decoder and the ring:
//!
//! ```text
//! Y, Cb, Cr planes --upsample chroma--> i32 samples --matrix--> RGB row --scale--> mirror, rotate --> frame
//! ```
//!
//! The scaler asks for source rows as it needs them. The colour matrix is applied in fixed point.

use super::scale::Scaler;
use crate::conversion::Conversion;
use crate::format::{Chroma, Format, Pixels, Region};
use crate::orientation::Orientation;

/// The number of fractional bits in the colour matrix's coefficients.
const PRECISION: u32 = 20;

/// One plane of a decoded picture. Its rows are `stride` bytes apart.
pub(super) struct Plane<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
}

pub(super) struct Converter {
    pub conversion: Conversion,
    colours: Colours,
    scaler: Option<Scaler>,
    /// One row of the frame, before rotation. It is used only if the frame is rotated.
    row: Vec<u8>,
}

/// Converts one row of the picture's region at a time to RGB or BGR.
struct Colours {
    region: Region,
    chroma: Chroma,
    /// Whether each sample takes two bytes.
    is_wide: bool,
    is_bgr: bool,
    /// The luma value of black, and the chroma value of grey.
    zeros: [i32; 2],
    /// The matrix's coefficients, in this order: luma, Cr in red, Cb in green, Cr in green, and Cb in blue.
    gains: [i32; 5],
    /// The Y, Cb and Cr values of each pixel in the current row.
    samples: [Vec<i32>; 3],
}

impl Converter {
    /// Returns the heap memory that a converter for `conversion` holds.
    pub fn bytes(conversion: &Conversion) -> usize {
        let scaler = if is_scaled(conversion) { Scaler::bytes(conversion) } else { 0 };
        3 * size_of::<i32>() * conversion.region.width + 3 * conversion.width + scaler
    }

    pub fn new(format: &Format, conversion: &Conversion) -> Self {
        let scaler = is_scaled(conversion).then(|| Scaler::new(conversion));
        Self {
            conversion: *conversion,
            colours: Colours::new(format, conversion),
            scaler,
            row: vec![0; 3 * conversion.width],
        }
    }

    pub fn convert(&mut self, planes: &[Plane; 3], frame: &mut [u8]) {
        let Conversion { width, height, orientation: Orientation { is_mirrored, quarter_turns }, pixels, .. } =
            self.conversion;
        if pixels == Pixels::Nv12 {
            return interleave(planes, width, height, frame);
        }
        for y in 0..height {
            let row = if quarter_turns == 0 { &mut frame[3 * width * y..][..3 * width] } else { &mut self.row[..] };
            match &mut self.scaler {
                Some(scaler) => scaler.row(y, &mut |y, row| self.colours.row(planes, y, row), row),
                None => self.colours.row(planes, y, row),
            }
            if is_mirrored {
                row.as_chunks_mut::<3>().0.reverse();
            }
            for (x, pixel) in self.row.as_chunks::<3>().0.iter().enumerate().take_while(|_| quarter_turns > 0) {
                let at = match quarter_turns {
                    1 => x * height + height - 1 - y,
                    2 => (height - y) * width - 1 - x,
                    _ => (width - 1 - x) * height + y,
                };
                frame[3 * at..][..3].copy_from_slice(pixel);
            }
        }
    }
}

fn is_scaled(conversion: &Conversion) -> bool {
    (conversion.width, conversion.height) != (conversion.region.width, conversion.region.height)
}

/// Writes NV12, which is the luma plane followed by rows of alternating Cb and Cr samples.
fn interleave([luma, blue, red]: &[Plane; 3], width: usize, height: usize, frame: &mut [u8]) {
    let mut rows = frame.chunks_exact_mut(width);
    for (source, row) in luma.bytes.chunks(luma.stride).zip(rows.by_ref().take(height)) {
        row.copy_from_slice(&source[..width]);
    }
    for ((blue, red), row) in blue.bytes.chunks(blue.stride).zip(red.bytes.chunks(red.stride)).zip(rows) {
        row.as_chunks_mut()
            .0
            .iter_mut()
            .zip(blue.iter().zip(red))
            .for_each(|(pair, (blue, red))| *pair = [*blue, *red]);
    }
}

impl Colours {
    fn new(format: &Format, conversion: &Conversion) -> Self {
        let (step, (kr, kb)) = (1 << (format.bit_depth - 8), conversion.luma_weights);
        let (black, luma_range, chroma_range) = match conversion.is_full_range {
            true => (0, 256 * step - 1, 256 * step - 1),
            false => (16 * step, 219 * step, 224 * step),
        };
        let gain = |factor: f32, range: i32| {
            (f64::from(factor) * f64::from(255 << PRECISION) / f64::from(range)).round() as i32
        };
        let (red, blue, kg) = (2.0 * (1.0 - kr), 2.0 * (1.0 - kb), 1.0 - kr - kb);
        let [red, green_blue, green_red, blue] =
            [red, -blue * kb / kg, -red * kr / kg, blue].map(|factor| gain(factor, chroma_range));
        Self {
            region: conversion.region,
            chroma: format.chroma,
            is_wide: format.bit_depth > 8,
            is_bgr: conversion.pixels == Pixels::Bgr,
            zeros: [black, 128 * step],
            gains: [gain(1.0, luma_range), red, green_blue, green_red, blue],
            samples: std::array::from_fn(|_| vec![0; conversion.region.width]),
        }
    }

    fn row(&mut self, planes: &[Plane; 3], y: usize, row: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the function requires only AVX2, which was detected on the line above.
            return unsafe { self.row_with_avx2(planes, y, row) };
        }
        self.plain_row(planes, y, row);
    }

    /// The same code as `plain_row`, which is inlined here so that the compiler vectorises it with AVX2.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn row_with_avx2(&mut self, planes: &[Plane; 3], y: usize, row: &mut [u8]) {
        self.plain_row(planes, y, row);
    }

    #[inline(always)]
    fn plain_row(&mut self, planes: &[Plane; 3], y: usize, row: &mut [u8]) {
        let ([black, grey], Region { left, top, .. }) = (self.zeros, self.region);
        for (index, (plane, samples)) in planes.iter().zip(&mut self.samples).enumerate() {
            let (across, down) = if index == 0 { (1, 1) } else { self.chroma.subsampling() };
            let source = &plane.bytes[(top + y) / down * plane.stride..];
            if index > 0 && self.chroma == Chroma::Gray {
                samples.fill(grey);
            } else if self.is_wide {
                upsample(source.as_chunks().0, left, across, samples, |pair| u16::from_le_bytes(pair).into());
            } else {
                upsample(source, left, across, samples, i32::from);
            }
        }
        let ([luma, blue, red], [luma_gain, red_gain, green_blue, green_red, blue_gain]) = (&self.samples, self.gains);
        // BGR is RGB with the two chroma planes and their gains exchanged.
        let ((first, last), gains) = match self.is_bgr {
            true => ((blue, red), [blue_gain, green_blue, green_red, red_gain]),
            false => ((red, blue), [red_gain, green_red, green_blue, blue_gain]),
        };
        for (pixel, (luma, (first, last))) in
            row.as_chunks_mut().0.iter_mut().zip(luma.iter().zip(first.iter().zip(last)))
        {
            // Samples are within their bit depth, so nothing overflows. Wrapping arithmetic lets builds with overflow
            // checks vectorise this loop too.
            let luma = luma.wrapping_sub(black).wrapping_mul(luma_gain).wrapping_add(1 << (PRECISION - 1));
            let (first, last) = (first.wrapping_sub(grey), last.wrapping_sub(grey));
            let byte = |colour: i32| (luma.wrapping_add(colour) >> PRECISION).clamp(0, 255) as u8;
            let green = first.wrapping_mul(gains[1]).wrapping_add(last.wrapping_mul(gains[2]));
            *pixel = [byte(first.wrapping_mul(gains[0])), byte(green), byte(last.wrapping_mul(gains[3]))];
        }
    }
}

/// Fills `samples` with the value of each pixel from column `left` on. The source has one value for every `across`
/// pixels, which is 1 or 2.
#[inline(always)]
fn upsample<T: Copy>(source: &[T], left: usize, across: usize, samples: &mut [i32], widen: impl Fn(T) -> i32) {
    if across == 1 {
        return samples.iter_mut().zip(&source[left..]).for_each(|(sample, value)| *sample = widen(*value));
    }
    let last = samples.len() - 1;
    (samples[0], samples[last]) = (widen(source[left / 2]), widen(source[(left + last) / 2]));
    let pairs = samples[left % 2..].as_chunks_mut().0.iter_mut();
    pairs.zip(&source[left.div_ceil(2)..]).for_each(|(pair, value)| *pair = [widen(*value); 2]);
}
