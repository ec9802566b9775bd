//! The coding of a stream, and what follows from it: whether the GPU can decode it, the decoder's size, and the
//! decoder.
//!
//! A surface is NVDEC's buffer for one decoded picture. A decoder has a fixed number of them, enough for the pictures
//! that the stream refers to or reorders.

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

/// The properties of a stream that a decoder is created for. If any of them changes, it needs a new decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    pub codec: Codec,
    pub chroma: Chroma,
    /// The bits in a sample, at least 8.
    pub bits: usize,
    /// The width of the coded picture, before cropping. The height follows.
    pub width: usize,
    pub height: usize,
    /// The size of the decoded picture buffer: what the stream declares, or else what its level allows.
    pub dpb_frames: usize,
}

impl Coding {
    /// The width and the height, rounded up to whole macroblocks as NVIDIA's parser reports them.
    pub fn size(&self) -> [usize; 2] {
        [self.width, self.height].map(|side| side.next_multiple_of(MACROBLOCK))
    }

    /// Predicts the fewest surfaces that the parser will accept. The parser says so only once it has seen the stream,
    /// which is after the feed has to charge its memory. These are the numbers of driver release 580.
    pub fn surfaces(&self) -> usize {
        self.dpb_frames.max(1) + if self.codec == Codec::H264 { 1 } else { 3 }
    }

    /// Whether a surface has three full planes. Otherwise it is laid out as NV12: a plane of luma, then one of
    /// interleaved chroma at half the resolution.
    pub fn is_planar(&self) -> bool {
        self.chroma == Chroma::Yuv444
    }

    /// The bytes in which a sample is stored. A sample of more than 8 bits is in the high bits of its two bytes.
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

    /// The layout of the decoder's output as a `cudaVideoSurfaceFormat`.
    fn output_format(&self) -> c_int {
        2 * c_int::from(self.is_planar()) + c_int::from(self.bits > 8)
    }

    /// Whether a sequence that the parser has found has this size, chroma subsampling and bit depth.
    pub fn describes(&self, sequence: &Sequence) -> bool {
        let size =
            [sequence.coded_width, sequence.coded_height].map(|side| (side as usize).next_multiple_of(MACROBLOCK));
        (size, sequence.chroma, 8 + usize::from(sequence.extra_luma_bits))
            == (self.size(), self.chroma_number(), self.bits)
    }

    /// An upper estimate of a decoder's GPU memory: its surfaces, one more for output, and working buffers.
    ///
    /// The driver does not tell the size beforehand. This covers what an H100 with release 580 took, from 360p to
    /// 2160p.
    pub fn decoder_bytes(&self, surfaces: usize, page_bytes: usize) -> usize {
        let pixels = self.width.next_multiple_of(64) * self.height.next_multiple_of(64);
        let surface = pixels * self.sample_bytes() * if self.is_planar() { 6 } else { 3 } / 2;
        let working = match self.codec {
            Codec::H264 => (7 << 20) + pixels,
            Codec::H265 => (8 << 20) + surface * 7 / 6 + pixels * 3,
        };
        (surfaces + 1) * allocation_bytes(surface, page_bytes) + working
    }

    /// Fails if this GPU cannot decode the coding. The context must be current.
    pub fn check(&self, cuvid: &Cuvid, driver: &Driver) -> Result<()> {
        let (codec, chroma, extra_bits) = (self.codec_number(), self.chroma_number(), self.bits as c_uint - 8);
        let mut capabilities = Capabilities { codec, chroma, extra_bits, ..Capabilities::default() };
        // SAFETY: the call reads the query in `capabilities`, and writes the answer to the same structure.
        unsafe { cuvid.capabilities(driver, &mut capabilities) }?;
        ensure!(
            capabilities.is_supported != 0 && capabilities.output_formats >> self.output_format() & 1 != 0,
            Unsupported,
            "this GPU cannot decode {self}. {REMEDY}"
        );
        let (Capabilities { min_width, min_height, max_width, max_height, .. }, [width, height]) =
            (&capabilities, self.size());
        ensure!(
            (usize::from(*min_width)..=*max_width as usize).contains(&width)
                && (usize::from(*min_height)..=*max_height as usize).contains(&height)
                && width * height / MACROBLOCK.pow(2) <= capabilities.max_macroblocks as usize,
            Unsupported,
            "this GPU cannot decode {self}: it takes sizes from {min_width}x{min_height} to {max_width}x{max_height}. \
             {REMEDY}"
        );
        Ok(())
    }

    /// Creates a decoder whose output is the whole coded picture, neither cropped nor scaled.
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
        // SAFETY: `cuvidDestroyDecoder` is the destructor of what `cuvidCreateDecoder` makes.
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
        for (codec, dpb_frames, asked) in [(H264, 1, 2), (H264, 16, 17), (H265, 3, 6), (H265, 5, 8), (H265, 15, 18)] {
            let coding = Coding { codec, chroma: Chroma::Yuv420, bits: 8, width: 1920, height: 1088, dpb_frames };
            assert_eq!(coding.surfaces(), asked);
        }
    }

    #[test]
    fn the_allowance_covers_what_an_h100_took() {
        use {Chroma::*, Codec::*};
        for (codec, chroma, bits, [width, height], dpb_frames, mib) in [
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
            let coding = Coding { codec, chroma, bits, width, height, dpb_frames };
            let allowed = coding.decoder_bytes(dpb_frames + 1, 2 << 20) as f64 / f64::from(1 << 20);
            assert!(allowed > mib - 0.5 && allowed < mib * 1.1 + 4.0, "{coding}: {allowed} MiB for {mib}");
        }
    }
}
