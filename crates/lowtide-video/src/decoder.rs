//! The interface between feeds and a device, which provides decoders and the memory for frames.
//!
//! As with the compute back ends, a device states every size beforehand. The feed charges that size to the ledger, and
//! only then asks the device to allocate.

use std::any::Any;

use lowtide_error::Result;
use lowtide_memory::Memory;

use crate::conversion::Conversion;
use crate::format::Format;

/// A device that decodes video, which is the CPU or a GPU.
pub trait Hardware: Send + Sync {
    /// Whether the device's memory is the host's. If so, a feed's packets and thread are charged too.
    fn is_host(&self) -> bool;

    /// Whether its decoders always detect that a slice of a picture is missing.
    fn notices_missing_slices(&self) -> bool;

    /// Returns all the device memory that such a decoder will hold. Fails if the device cannot decode the format.
    fn decoder_bytes(&self, setup: &DecoderSetup) -> Result<usize>;

    /// Opens a decoder for one format. When the stream's format changes, the feed drains and drops it, and opens
    /// another.
    fn open_decoder(&self, setup: &DecoderSetup) -> Result<Box<dyn Decoder>>;

    /// Returns the memory that [`Hardware::allocate`] really takes for `bytes`, after rounding up.
    fn allocation_bytes(&self, bytes: usize) -> usize;

    /// Allocates a frame or a batch. The memory stays valid even after the feed and this device are dropped.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn FrameMemory>>;

    /// Copies the first `bytes` of each frame to consecutive rows of `batch`, and waits until the copies are done.
    ///
    /// # Safety
    ///
    /// The frames and the batch must come from this device's [`Hardware::allocate`]. Each frame must have at least
    /// `bytes`, and the batch must have room for all of them.
    unsafe fn stack(&self, frames: &[&dyn FrameMemory], bytes: usize, batch: &mut dyn FrameMemory) -> Result<()>;
}

/// Device memory that the [`Hardware`] which allocated it can downcast to its concrete type.
pub trait FrameMemory: Memory + Any {}

impl<T: Memory + Any> FrameMemory for T {}

/// Everything that determines a decoder and its size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DecoderSetup {
    /// The format of the stream's pictures.
    pub format: Format,
    /// The conversion of the first picture. Later pictures may have another orientation, but their frames take the same
    /// number of bytes.
    pub conversion: Conversion,
    /// Whether the decoder should output pictures as early as possible, because the source is a camera.
    pub is_live: bool,
}

/// A callback that receives each decoded picture in display order. It may block until the reader frees a slot. The
/// decoder must return its errors unchanged.
pub type Sink<'a> = dyn FnMut(&mut dyn Picture) -> Result<()> + 'a;

/// A decoder for one stream. It is opened, used and dropped on its feed's thread.
pub trait Decoder {
    /// Decodes one whole access unit (a frame or a field) in Annex B form. The `ticket` identifies the unit, and comes
    /// back with its picture. The first unit, and the first after a drain, is a key frame with its parameter sets.
    ///
    /// An error of kind `Feed` means that the unit is damaged. The feed then counts it, drains the decoder, and resumes
    /// at the next key frame. An error of any other kind ends the feed.
    fn decode(&mut self, unit: &[u8], ticket: i64, sink: &mut Sink) -> Result<()>;

    /// Whether the decoder is known to have concealed an error in the unit that it has just decoded. Asking the picture
    /// would be too late, because the B-frames that depend on it are output first.
    fn has_concealed_damage(&self) -> bool;

    /// Outputs the pictures that are still buffered, and resets the decoder for a new stream of the same format.
    fn drain(&mut self, sink: &mut Sink) -> Result<()>;
}

/// A decoded picture that has not been converted yet. A picture that is dropped or hidden never pays for conversion.
pub trait Picture {
    /// Returns the ticket that was passed to [`Decoder::decode`] with this picture's access unit.
    fn ticket(&self) -> i64;

    /// Whether the decoder concealed an error in this picture, or in one that it may depend on. This waits for decoding
    /// to finish, so it is cheapest after [`Picture::write`].
    fn is_damaged(&mut self) -> Result<bool>;

    /// Writes the frame that `conversion` describes, with no padding between rows, and waits until it is done.
    ///
    /// # Safety
    ///
    /// `slot` must come from the same device's [`Hardware::allocate`], and have at least [`Conversion::bytes`].
    unsafe fn write(&mut self, conversion: &Conversion, slot: &mut dyn FrameMemory) -> Result<()>;
}
