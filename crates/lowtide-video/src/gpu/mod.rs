//! Feeds on an NVIDIA GPU. NVDEC decodes in the runtime's context and a kernel converts, so no pixel visits the host.
//!
//! ```text
//! access unit --> NVIDIA's parser --> decoder's surface --picture.cu, or a copy--> frame in the ring
//! ```
//!
//! This file implements the feed's [`Hardware`], [`Decoder`] and [`Picture`] traits. Below it, in reading order:
//! `memory` sizes frames, `coding` sizes and creates a decoder, `convert` makes the kernel's arguments, `picture`
//! gets a picture out of a surface, and `parser` drives it all from NVIDIA's parser.

mod coding;
mod convert;
mod memory;
mod parser;
mod picture;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use lowtide_error::{Error, ErrorKind, Result, ensure};
use lowtide_memory::{Charge, Ledger, Purpose};
use lowtide_nvidia::cuvid::Cuvid;
use lowtide_nvidia::{Allocation, GreenContext, OpenDevice};
use lowtide_os::lock;

use crate::conversion::Conversion;
use crate::decoder::{Decoder, DecoderSetup, FrameMemory, Hardware, Picture, Sink};
use crate::format::{Format, Pixels, Region};
use coding::Coding;
use convert::RgbConversion;
use memory::allocation_bytes;
use parser::Nvdec;
use picture::DecodedPicture;

/// A GPU as the hardware of feeds. It keeps the GPU's context alive.
#[derive(Clone)]
pub struct Gpu {
    device: OpenDevice,
    ledger: Ledger,
    green_contexts: Arc<Mutex<GreenContexts>>,
}

/// Accounts for the decoders' green contexts. The driver keeps their memory when they end, so the charge is for the most
/// that have been open at once.
struct GreenContexts {
    charge: Charge,
    /// Each open decoder holds a clone.
    token: Arc<()>,
}

impl GreenContexts {
    fn add(&mut self) -> Result<Arc<()>> {
        let bytes = (Arc::strong_count(&self.token) * GreenContext::BYTES).max(self.charge.bytes());
        let remedy = "Raise the memory limit, or close a feed";
        self.charge.resize(bytes).map_err(|over| over.refuse("another decoder", remedy))?;
        Ok(self.token.clone())
    }
}

impl Gpu {
    /// The GPU memory that stays in a context once it has decoded anything: NVDEC's code, and the pages that the driver
    /// retains for small buffers.
    pub const SHARED_BYTES: usize = 16 << 20;

    /// A decoder charges `ledger` for any surfaces that the driver wants beyond those that its feed has charged.
    pub fn new(device: &OpenDevice, ledger: &Ledger) -> Self {
        let green_contexts =
            GreenContexts { charge: ledger.open(&"NVDEC".into(), Purpose::Device), token: Arc::new(()) };
        Self { device: device.clone(), ledger: ledger.clone(), green_contexts: Arc::new(Mutex::new(green_contexts)) }
    }
}

impl Hardware for Gpu {
    fn is_host(&self) -> bool {
        false
    }

    fn notices_missing_slices(&self) -> bool {
        false
    }

    fn decoder_bytes(&self, setup: &DecoderSetup) -> Result<usize> {
        let coding = coding(&setup.format);
        coding.check(Cuvid::get()?, &*self.device.stream.context.enter()?).map_err(|error| match error.kind() {
            // To the user this is a stream that cannot be played, and those are errors of kind `Feed`.
            ErrorKind::Unsupported => Error::new(ErrorKind::Feed, error.message()),
            _ => error,
        })?;
        Ok(coding.decoder_bytes(coding.surfaces(), self.device.page_bytes))
    }

    fn open_decoder(&self, setup: &DecoderSetup) -> Result<Box<dyn Decoder>> {
        let green_context = lock(&self.green_contexts).add()?;
        Ok(Box::new(GpuDecoder {
            nvdec: Nvdec::new(&self.device, &self.ledger, coding(&setup.format))?,
            setup: *setup,
            _green_context: green_context,
        }))
    }

    fn allocation_bytes(&self, bytes: usize) -> usize {
        allocation_bytes(bytes, self.device.page_bytes)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn FrameMemory>> {
        Ok(Box::new(Allocation::new(&self.device.stream, bytes)?))
    }

    unsafe fn stack(&self, frames: &[&dyn FrameMemory], bytes: usize, batch: &mut dyn FrameMemory) -> Result<()> {
        batch.await_readers()?;
        let (current, stream) = (self.device.stream.context.enter()?, self.device.stream.raw());
        let sources = frames.iter().map(|frame| frame.address());
        // SAFETY: the caller of `Hardware::stack` guarantees that the frames and the batch are this device's and large
        // enough. The stream is waited for even after a failure, so no copy outlives the borrows.
        unsafe {
            let copy = |(row, from)| current.copy_on_device(batch.address() + row * bytes, from, bytes, stream);
            sources.enumerate().try_for_each(copy).and(current.synchronize_stream(stream))
        }
    }
}

fn coding(format: &Format) -> Coding {
    let (codec, chroma) = (format.codec, format.chroma);
    let (width, height) = (format.coded_width, format.coded_height);
    Coding { codec, chroma, bits: format.bit_depth.into(), width, height, dpb_frames: format.dpb_frames }
}

struct GpuDecoder {
    nvdec: Nvdec,
    setup: DecoderSetup,
    _green_context: Arc<()>,
}

impl Decoder for GpuDecoder {
    fn decode(&mut self, unit: &[u8], ticket: i64, sink: &mut Sink) -> Result<()> {
        let is_intact =
            self.nvdec.decode(unit, ticket, &mut |picture| sink(&mut GpuPicture::new(picture, &self.setup)))?;
        ensure!(is_intact, Feed, "NVDEC rejected a picture");
        Ok(())
    }

    fn has_concealed_damage(&self) -> bool {
        // NVDEC decodes asynchronously, so the answer is not known yet. `is_damaged` gives it for the next picture to
        // be displayed.
        false
    }

    fn drain(&mut self, sink: &mut Sink) -> Result<()> {
        self.nvdec.flush(&mut |picture| sink(&mut GpuPicture::new(picture, &self.setup)))
    }
}

struct GpuPicture<'a> {
    picture: DecodedPicture<'a>,
    setup: &'a DecoderSetup,
    /// Whether it has been written to a frame, which also waited for its decoding to end.
    is_written: bool,
}

impl<'a> GpuPicture<'a> {
    fn new(picture: DecodedPicture<'a>, setup: &'a DecoderSetup) -> Self {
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
        let crop = Region { left: visible.left + left, top: visible.top + top, width, height };
        let to_rgb = RgbConversion {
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
        // SAFETY: the caller of `Picture::write` guarantees that `slot` is on this device and has `Conversion::bytes`.
        unsafe {
            if pixels == Pixels::Nv12 {
                self.picture.copy_nv12(crop, slot)
            } else {
                self.picture.convert(&to_rgb, slot)
            }
        }
    }
}
