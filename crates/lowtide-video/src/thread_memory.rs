//! Charges the memory that a feed's thread uses apart from the ring's slots.
//!
//! That is the decoder and, on the CPU, the thread itself and the access units on their way to the decoder. The charge
//! for access units follows the largest one so far, and is raised before a larger one is read.

use std::cell::Cell;

use lowtide_error::Result;

use crate::context::FeedContext;

/// An allowance for the resident part of the thread's stack, and for the buffers of its file or socket.
const THREAD_BYTES: usize = 512 << 10;
/// An access unit is copied from its source to the parser, and then to the decoder, which also keeps a copy without
/// emulation prevention bytes. Each stage frees the copy before its own, so at most this many exist at once.
const UNIT_COPIES: usize = 3;
/// An access unit up to this size may be read before anything is charged. It is charged together with the decoder, so
/// that a feed that does not fit is refused with its whole need in the message.
const SMALL_UNIT_BYTES: usize = 128 << 10;

/// The amounts that the thread has charged. They are in cells because the source and the pipeline share them.
pub(crate) struct ThreadMemory<'a> {
    context: &'a FeedContext,
    decoder_bytes: Cell<usize>,
    unit_bytes: Cell<usize>,
}

impl<'a> ThreadMemory<'a> {
    pub fn new(context: &'a FeedContext) -> Self {
        Self { context, decoder_bytes: Cell::new(0), unit_bytes: Cell::new(SMALL_UNIT_BYTES) }
    }

    /// Charges a new decoder, its ring and its access units in one step, in place of the previous ones.
    pub fn reserve(&self, decoder_bytes: usize, frame_bytes: usize, unit_bytes: usize, what: &str) -> Result<()> {
        self.context.ring.reserve(frame_bytes, decoder_bytes + self.host_bytes(unit_bytes), what)?;
        self.decoder_bytes.set(decoder_bytes);
        self.unit_bytes.set(unit_bytes);
        Ok(())
    }

    /// Raises the charge to cover an access unit of `unit_bytes`. It must be called before a unit grows to that size.
    pub fn charge_unit(&self, unit_bytes: usize) -> Result<()> {
        if unit_bytes > self.unit_bytes.get() {
            let bytes = self.decoder_bytes.get() + self.host_bytes(unit_bytes);
            self.context.ring.charge_beside_slots(bytes)?;
            self.unit_bytes.set(unit_bytes);
        }
        Ok(())
    }

    fn host_bytes(&self, unit_bytes: usize) -> usize {
        if self.context.host.hardware.is_host() { THREAD_BYTES + UNIT_COPIES * unit_bytes } else { 0 }
    }
}
