//! Decodes on the CPU: libavcodec decodes each picture, and lowtide converts it straight into the ring.
//!
//! [`library`] loads libavcodec and [`decoder`] drives it. [`newest`] and [`marks`] detect damage that it does not
//! report in time. [`convert`] and [`scale`] make the frame.

mod convert;
mod decoder;
mod library;
mod marks;
mod newest;
mod scale;

use std::any::Any;
use std::path::PathBuf;

use lowtide_error::{Result, error};
use lowtide_memory::{Bytes, Memory};
use lowtide_os::{Mapping, page_size};

use self::library::Library;
use crate::decoder::{Decoder, DecoderSetup, FrameMemory, Hardware};

/// The [`Hardware`] that decodes with libavcodec and keeps frames in host memory.
pub struct Cpu {
    library: &'static Library,
}

impl Cpu {
    /// Loads libavcodec: the one that `LOWTIDE_LIBAVCODEC` names, or else one in `folders`, or else the system's.
    pub fn new(folders: &[PathBuf]) -> Result<Self> {
        Library::find(folders).map(|library| Self { library })
    }
}

impl Hardware for Cpu {
    fn is_host(&self) -> bool {
        true
    }

    fn notices_missing_slices(&self) -> bool {
        self.library.is_known_version
    }

    fn decoder_bytes(&self, setup: &DecoderSetup) -> Result<usize> {
        Ok(decoder::bytes(&setup.format) + convert::Converter::bytes(&setup.conversion))
    }

    fn open_decoder(&self, setup: &DecoderSetup) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(decoder::Libavcodec::open(self.library, setup)?))
    }

    fn allocation_bytes(&self, bytes: usize) -> usize {
        bytes.next_multiple_of(page_size())
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn FrameMemory>> {
        let refused = |cause| error!(MemoryLimit, "the system refused {} for a frame: {cause}", Bytes(bytes));
        Ok(Box::new(HostFrame(Mapping::new(bytes).map_err(refused)?)))
    }

    unsafe fn stack(&self, frames: &[&dyn FrameMemory], bytes: usize, batch: &mut dyn FrameMemory) -> Result<()> {
        let rows = HostFrame::bytes_of(batch)?.chunks_exact_mut(bytes);
        frames.iter().zip(rows).try_for_each(|(frame, row)| frame.read(0, row))
    }
}

/// A frame or batch in a mapping of its own, so that dropping it returns its pages to the system.
struct HostFrame(Mapping);

impl HostFrame {
    fn bytes_of(memory: &mut dyn FrameMemory) -> Result<&mut [u8]> {
        let frame = (memory as &mut dyn Any).downcast_mut::<Self>();
        Ok(&mut frame.ok_or_else(|| error!(Internal, "a frame is on another device"))?.0)
    }
}

impl Memory for HostFrame {
    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let source = self.0.get(offset..).and_then(|rest| rest.get(..bytes.len()));
        source.map(|source| bytes.copy_from_slice(source)).ok_or_else(|| error!(Internal, "a read leaves its frame"))
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let target = self.0.get_mut(offset..).and_then(|rest| rest.get_mut(..bytes.len()));
        target.map(|target| target.copy_from_slice(bytes)).ok_or_else(|| error!(Internal, "a write leaves its frame"))
    }
}
