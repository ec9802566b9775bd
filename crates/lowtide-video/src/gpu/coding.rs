//! How a stream is coded, and the hardware decoder that serves it.

use std::ffi::{c_int, c_short, c_uint, c_ulong};
use std::fmt;
use std::sync::Arc;

use lowtide_error::{Result, ensure};
use lowtide_nvidia::cuvid::{self, Capabilities, Cuvid, DecoderSettings, Sequence};
use lowtide_nvidia::driver::Driver;
use lowtide_nvidia::{Context, Owned};

use super::memory::allocation_bytes;
use crate::format::{Chroma, Codec};

const MACROBLOCK: usize = 16;
const REMEDY: &str = "Decode it on the CPU, or have it encoded otherwise";

/// What a decoder is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    pub codec: Codec,
    pub chroma: Chroma,
    /// Of a sample, from 8.
    pub bits: usize,
    /// Of the coded picture.
    pub width: usize,
    pub height: usize,
    /// The size of the decoded picture buffer: what the stream declares, or else what its level allows.
    pub kept_pictures: usize,
}

impl Coding {
    /// Width and height in whole macroblocks, as NVIDIA's parser gives them.
    pub fn size(&self) -> [usize; 2] {
        [self.width, self.height].map(|side| side.next_multiple_of(MACROBLOCK))
    }

    /// What the parser of release 580 states as its minimum. It says so only once it has seen the stream.
    pub fn surfaces(&self) -> usize {
        self.kept_pictures.max(1) + if self.codec == Codec::H264 { 1 } else { 3 }
    }

    /// Three whole planes, and not luma followed by halved and interleaved chroma.
    pub fn is_planar(&self) -> bool {
        self.chroma == Chroma::Yuv444
    }

    /// A wide sample has its bits at the top.
    pub fn sample_bytes(&self) -> usize {
        self.bits.div_ceil(8)
    }

    /// The codec as a `cudaVideoCodec`.
    pub fn codec_number(&self) -> c_int {
        match self.codec {
            Codec::H264 => 4,
            Codec::H265 => 8,
        }
    }

    /// The chroma subsampling as a `cudaVideoChromaFormat`.
    fn chroma_number(&self) -> c_int {
        match self.chroma {
            Chroma::Gray => 0,
            Chroma::Yuv420 => 1,
            Chroma::Yuv422 => 2,
            Chroma::Yuv444 => 3,
        }
    }

    /// `cudaVideoSurfaceFormat`.
    fn output_format(&self) -> c_int {
        2 * c_int::from(self.is_planar()) + c_int::from(self.bits > 8)
    }

    pub fn describes(&self, sequence: &Sequence) -> bool {
        let size =
            [sequence.coded_width, sequence.coded_height].map(|side| (side as usize).next_multiple_of(MACROBLOCK));
        (size, sequence.chroma, 8 + usize::from(sequence.extra_luma_bits))
            == (self.size(), self.chroma_number(), self.bits)
    }

    /// The driver does not say beforehand what a decoder takes. This covers what it took on an H100 with release 580,
    /// from 360p to 2160p: the surfaces, one more for output, and working buffers.
    pub fn decoder_bytes(&self, surfaces: usize, page_bytes: usize) -> usize {
        let pixels = self.width.next_multiple_of(64) * self.height.next_multiple_of(64);
        let surface = pixels * self.sample_bytes() * if self.is_planar() { 6 } else { 3 } / 2;
        let working = match self.codec {
            Codec::H264 => (7 << 20) + pixels,
            Codec::H265 => (8 << 20) + surface * 7 / 6 + pixels * 3,
        };
        (surfaces + 1) * allocation_bytes(surface, page_bytes) + working
    }

    /// Refuses what this card cannot decode.
    pub fn check(&self, cuvid: &Cuvid, driver: &Driver) -> Result<()> {
        let (codec, chroma, extra_bits) = (self.codec_number(), self.chroma_number(), self.bits as c_uint - 8);
        let mut able = Capabilities { codec, chroma, extra_bits, ..Capabilities::default() };
        // SAFETY: it only writes the result.
        unsafe { cuvid.capabilities(driver, &mut able) }?;
        ensure!(
            able.is_supported != 0 && able.output_formats >> self.output_format() & 1 != 0,
            Unsupported,
            "this GPU cannot decode {self}. {REMEDY}"
        );
        let (Capabilities { min_width, min_height, max_width, max_height, .. }, [width, height]) = (&able, self.size());
        ensure!(
            (usize::from(*min_width)..=*max_width as usize).contains(&width)
                && (usize::from(*min_height)..=*max_height as usize).contains(&height)
                && width * height / MACROBLOCK.pow(2) <= able.max_macroblocks as usize,
            Unsupported,
            "this GPU cannot decode {self}: it takes sizes from {min_width}x{min_height} to {max_width}x{max_height}. \
             {REMEDY}"
        );
        Ok(())
    }

    /// Its output is the whole coded picture, unscaled.
    pub fn create_decoder(&self, cuvid: &Cuvid, context: &Arc<Context>, surfaces: usize) -> Result<Owned> {
        self.check(cuvid, &*context.enter()?)?;
        let [width, height] = self.size();
        let mut settings = DecoderSettings {
            width: width as c_ulong,
            height: height as c_ulong,
            surfaces: surfaces as c_ulong,
            codec: self.codec_number(),
            chroma: self.chroma_number(),
            flags: cuvid::CREATE_ON_VIDEO_ENGINE,
            extra_bits: self.bits as c_ulong - 8,
            max_width: width as c_ulong,
            max_height: height as c_ulong,
            display_area: [0, 0, width as c_short, height as c_short],
            output_format: self.output_format(),
            output_width: width as c_ulong,
            output_height: height as c_ulong,
            output_surfaces: 1,
            ..DecoderSettings::default()
        };
        // SAFETY: the two functions are a pair.
        unsafe {
            Owned::new(
                context,
                |driver, decoder| cuvid.create_decoder(driver, decoder, &mut settings),
                |driver, decoder| Cuvid::get()?.destroy_decoder(driver, decoder),
            )
        }
    }
}

impl fmt::Display for Coding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let codec = if self.codec == Codec::H264 { "H.264" } else { "H.265" };
        let chroma = ["grey", "4:2:0", "4:2:2", "4:4:4"][self.chroma_number() as usize];
        write!(f, "{}-bit {chroma} {codec} at {}x{}", self.bits, self.width, self.height)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decoder_has_the_surfaces_that_the_parser_of_release_580_asked_for() {
        use Codec::*;
        for (codec, kept_pictures, asked) in [(H264, 1, 2), (H264, 16, 17), (H265, 3, 6), (H265, 5, 8), (H265, 15, 18)]
        {
            let coding = Coding { codec, chroma: Chroma::Yuv420, bits: 8, width: 1920, height: 1088, kept_pictures };
            assert_eq!(coding.surfaces(), asked);
        }
    }

    #[test]
    fn the_allowance_covers_what_an_h100_took() {
        use {Chroma::*, Codec::*};
        for (codec, chroma, bits, [width, height], kept_pictures, mib) in [
            (H264, Yuv420, 8, [640, 368], 16, 10.4),
            (H264, Yuv420, 8, [1280, 720], 5, 21.5),
            (H264, Yuv420, 8, [1920, 1088], 5, 35.5),
            (H264, Yuv420, 8, [3840, 2160], 16, 229.6),
            (H265, Yuv420, 8, [640, 368], 5, 9.6),
            (H265, Yuv420, 8, [1920, 1088], 5, 45.4),
            (H265, Yuv420, 8, [3840, 2160], 2, 87.4),
            (H265, Yuv420, 10, [1920, 1088], 5, 63.3),
            (H265, Yuv444, 8, [1920, 1088], 5, 61.4),
        ] {
            let coding = Coding { codec, chroma, bits, width, height, kept_pictures };
            let allowed = coding.decoder_bytes(kept_pictures + 1, 2 << 20) as f64 / f64::from(1 << 20);
            assert!(allowed > mib - 0.5 && allowed < mib * 1.1 + 4.0, "{coding}: {allowed} MiB for {mib}");
        }
    }
}
