//! What a feed's thread claims beside its ring: the decoder, and on the CPU the access units on their way to it.

use std::cell::Cell;

use lowtide_error::Result;

use crate::worker::Worker;

/// The touched part of the thread's stack, and the buffers of a file or socket.
const THREAD_BYTES: usize = 512 << 10;
/// A unit is copied from its source to the parser and on to the decoder, which keeps a copy without escapes. Each step
/// lets go of the one before.
const UNIT_COPIES: usize = 3;
/// Such a unit waits for the decoder's claim, so that a feed that does not fit is refused with its whole need.
const SMALL_UNIT_BYTES: usize = 128 << 10;

pub(crate) struct Budget<'a> {
    worker: &'a Worker,
    decoder_bytes: Cell<usize>,
    unit_bytes: Cell<usize>,
}

impl<'a> Budget<'a> {
    pub fn new(worker: &'a Worker) -> Self {
        Self { worker, decoder_bytes: Cell::new(0), unit_bytes: Cell::new(SMALL_UNIT_BYTES) }
    }

    /// Claims a new decoder, its ring and its units at once, in place of the old.
    pub fn reserve(&self, decoder_bytes: usize, frame_bytes: usize, unit_bytes: usize, what: &str) -> Result<()> {
        self.worker.ring.reserve(frame_bytes, decoder_bytes + self.host_bytes(unit_bytes), what)?;
        self.decoder_bytes.set(decoder_bytes);
        self.unit_bytes.set(unit_bytes);
        Ok(())
    }

    /// Called before a unit grows to `unit_bytes`.
    pub fn make_room(&self, unit_bytes: usize) -> Result<()> {
        if unit_bytes > self.unit_bytes.get() {
            let bytes = self.decoder_bytes.get() + self.host_bytes(unit_bytes);
            self.worker.ring.claim_beside_slots(bytes)?;
            self.unit_bytes.set(unit_bytes);
        }
        Ok(())
    }

    fn host_bytes(&self, unit_bytes: usize) -> usize {
        if self.worker.host.hardware.is_host() { THREAD_BYTES + UNIT_COPIES * unit_bytes } else { 0 }
    }
}
