//! Feeds on a GPU: NVDEC decodes, and a kernel converts.

use lowtide_cuda::video::{self, Coding, Crop, Nvdec, VideoDevice};
use lowtide_error::{Error, ErrorKind, Result, ensure};

use crate::{
    Chroma, Codec, Conversion, Decoder, DecoderSetup, Format, FrameMemory, Hardware, Picture, Pixels, Region, Sink,
};

pub struct Gpu(pub VideoDevice);

impl Hardware for Gpu {
    fn is_host(&self) -> bool {
        false
    }

    fn notices_missing_slices(&self) -> bool {
        false
    }

    fn decoder_bytes(&self, setup: &DecoderSetup) -> Result<usize> {
        self.0.decoder_bytes(&coding(&setup.format)).map_err(|error| match error.kind() {
            // As any other stream that cannot be played.
            ErrorKind::Unsupported => Error::new(ErrorKind::Feed, error.message()),
            _ => error,
        })
    }

    fn open_decoder(&self, setup: &DecoderSetup) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(GpuDecoder { nvdec: Nvdec::new(&self.0, coding(&setup.format))?, setup: *setup }))
    }

    fn allocation_bytes(&self, bytes: usize) -> usize {
        self.0.allocation_bytes(bytes)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn FrameMemory>> {
        Ok(Box::new(self.0.allocate(bytes)?))
    }

    unsafe fn stack(&self, frames: &[&dyn FrameMemory], bytes: usize, batch: &mut dyn FrameMemory) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.stack(frames.iter().map(|frame| frame.address()), bytes, batch) }
    }
}

fn coding(format: &Format) -> Coding {
    let codec = match format.codec {
        Codec::H264 => video::Codec::H264,
        Codec::H265 => video::Codec::H265,
    };
    let chroma = match format.chroma {
        Chroma::Gray => video::Chroma::Gray,
        Chroma::Yuv420 => video::Chroma::Yuv420,
        Chroma::Yuv422 => video::Chroma::Yuv422,
        Chroma::Yuv444 => video::Chroma::Yuv444,
    };
    let (width, height) = (format.coded_width, format.coded_height);
    Coding { codec, chroma, bits: format.bit_depth.into(), width, height, kept_pictures: format.dpb_frames }
}

struct GpuDecoder {
    nvdec: Nvdec,
    setup: DecoderSetup,
}

impl Decoder for GpuDecoder {
    fn decode(&mut self, unit: &[u8], ticket: i64, sink: &mut Sink) -> Result<()> {
        let is_sound =
            self.nvdec.decode(unit, ticket, &mut |picture| sink(&mut GpuPicture::new(picture, &self.setup)))?;
        ensure!(is_sound, Feed, "NVDEC rejected a picture");
        Ok(())
    }

    fn has_concealed_damage(&self) -> bool {
        // It is still decoding. The next picture to be shown tells.
        false
    }

    fn drain(&mut self, sink: &mut Sink) -> Result<()> {
        self.nvdec.flush(&mut |picture| sink(&mut GpuPicture::new(picture, &self.setup)))
    }
}

struct GpuPicture<'a> {
    picture: video::Picture<'a>,
    setup: &'a DecoderSetup,
    is_written: bool,
}

impl<'a> GpuPicture<'a> {
    fn new(picture: video::Picture<'a>, setup: &'a DecoderSetup) -> Self {
        Self { picture, setup, is_written: false }
    }
}

impl Picture for GpuPicture<'_> {
    fn ticket(&self) -> i64 {
        self.picture.time
    }

    fn is_damaged(&mut self) -> Result<bool> {
        if !self.is_written {
            self.picture.wait()?;
        }
        Ok(self.picture.is_damaged())
    }

    unsafe fn write(&mut self, conversion: &Conversion, slot: &mut dyn FrameMemory) -> Result<()> {
        let visible = self.setup.format.visible;
        let Conversion { region: Region { left, top, width, height }, luma_weights: (kr, kb), pixels, .. } =
            *conversion;
        let crop = Crop { left: visible.left + left, top: visible.top + top, width, height };
        let to_rgb = video::Conversion {
            crop,
            size: [conversion.height, conversion.width],
            is_mirrored: conversion.orientation.is_mirrored,
            quarter_turns: conversion.orientation.quarter_turns,
            kr,
            kb,
            full_range: conversion.is_full_range,
            bgr: pixels == Pixels::Bgr,
        };
        self.is_written = true;
        // SAFETY: the caller vouches for the slot's device and size.
        unsafe {
            if pixels == Pixels::Nv12 {
                self.picture.copy_nv12(crop, slot)
            } else {
                self.picture.convert(&to_rgb, slot)
            }
        }
    }
}
