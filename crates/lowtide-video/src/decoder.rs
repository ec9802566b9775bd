//! What a device provides to feeds: decoders, and memory for frames.
//!
//! As with back ends, sizes are stated beforehand. The feed charges them to the ledger, and only then allocates.

use std::any::Any;

use lowtide_compile::Memory;
use lowtide_error::Result;

use crate::{Conversion, Format};

/// The processor or a GPU.
pub trait Hardware: Send + Sync {
    /// Whether the ledger counts the host's memory, and so a feed's packets and thread.
    fn is_host(&self) -> bool;

    /// Whether its decoders always know when a slice of a picture is missing.
    fn notices_missing_slices(&self) -> bool;

    /// All that such a decoder will hold on the device. Refuses a format that the device cannot decode.
    fn decoder_bytes(&self, setup: &DecoderSetup) -> Result<usize>;

    /// A decoder serves one format. When the stream's changes, the feed drains it, drops it and opens another.
    fn open_decoder(&self, setup: &DecoderSetup) -> Result<Box<dyn Decoder>>;

    /// What [`Hardware::allocate`] really takes for `bytes`.
    fn allocation_bytes(&self, bytes: usize) -> usize;

    /// For a frame or a batch. It may outlive everything else.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn FrameMemory>>;

    /// Copies the first `bytes` of each frame to `batch`, one after the other, and waits for the end.
    ///
    /// # Safety
    /// All came from [`Hardware::allocate`], the frames with `bytes` at least and the batch with room for them all.
    unsafe fn stack(&self, frames: &[&dyn FrameMemory], bytes: usize, batch: &mut dyn FrameMemory) -> Result<()>;
}

/// Memory whose own type its hardware can get back.
pub trait FrameMemory: Memory + Any {}

impl<T: Memory + Any> FrameMemory for T {}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DecoderSetup {
    pub format: Format,
    /// That of the first picture. A later one may be turned otherwise, which leaves a frame's bytes the same.
    pub conversion: Conversion,
    /// Pictures are wanted as early as possible.
    pub is_live: bool,
}

/// Takes each picture, in the order of display. It may wait for the consumer. Its error is passed on unchanged.
pub type Sink<'a> = dyn FnMut(&mut dyn Picture) -> Result<()> + 'a;

/// It is opened, used and dropped on its feed's thread.
pub trait Decoder {
    /// Decodes one whole access unit (a frame or a field) in Annex B form, whose `ticket` comes back with its picture.
    /// The first, and the first after a drain, is a key frame with its parameter sets.
    ///
    /// An error of kind `Feed` means that the unit is damaged: the feed counts it, drains, and goes on from the next
    /// key frame. Any other kind is a failure.
    fn decode(&mut self, unit: &[u8], ticket: i64, sink: &mut Sink) -> Result<()>;

    /// Whether part of the unit that was just decoded is known to be made up. Its picture would tell too late, since
    /// B-frames that depend on it come out first.
    fn has_concealed_damage(&self) -> bool;

    /// Gives out the pictures that are still waiting, and gets ready for a new stream of the same format.
    fn drain(&mut self, sink: &mut Sink) -> Result<()>;
}

/// A decoded picture. One that is dropped or hidden is never converted.
pub trait Picture {
    fn ticket(&self) -> i64;

    /// Whether the decoder had to make up part of it, or of a picture that it may depend on. It waits for the answer,
    /// which costs least once the picture has been written.
    fn is_damaged(&mut self) -> Result<bool>;

    /// Writes the frame that `conversion` describes, with no gaps, and waits for the end.
    ///
    /// # Safety
    /// `slot` came from the same hardware's [`Hardware::allocate`], with [`Conversion::bytes`] at least.
    unsafe fn write(&mut self, conversion: &Conversion, slot: &mut dyn FrameMemory) -> Result<()>;
}
