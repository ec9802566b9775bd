//! Camera and video feeds.
//!
//! ```text
//! rtsp | file --access units--> bitstream --> decoder --pictures--> ring of frames --> reader, or a group's batch
//! ```
//!
//! Each feed has one thread, which does everything up to the ring. Sources read a little at a time and put a limit on
//! every length, so that a feed's memory depends on the size of its pictures alone.

mod address;
mod bitstream;
mod budget;
mod claim;
mod cpu;
mod decoder;
mod feed;
mod file;
mod format;
#[doc(hidden)]
pub mod fuzzing;
#[cfg(feature = "cuda")]
mod gpu;
mod group;
mod options;
mod orientation;
mod pipeline;
mod ring;
mod rtsp;
mod slots;
mod source;
mod stats;
mod stop;
mod worker;

use std::sync::{Condvar, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use lowtide_os::lock;

pub use address::{Address, is_camera};
pub use cpu::Cpu;
pub use decoder::{Decoder, DecoderSetup, FrameMemory, Hardware, Picture, Sink};
pub use feed::{Feed, Host};
pub use file::is_video;
pub use format::{Chroma, Codec, ColourTags, Conversion, Format, Pixels, Region};
#[cfg(feature = "cuda")]
pub use gpu::Gpu;
pub use group::{Batch, BatchRow, Group};
pub use options::{FeedOptions, Transport};
pub use orientation::Orientation;
pub use ring::{Frame, Label};
pub use slots::Lease;
pub use stats::{FeedState, FeedStats};

/// The end of a timeout. `None` never comes.
#[derive(Clone, Copy)]
struct Deadline(Option<Instant>);

impl Deadline {
    fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    fn has_passed(self) -> bool {
        self.0.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Waits for one notification at most.
    fn wait<'a, T>(self, condition: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        match self.0.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(left) => condition.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0,
            None => condition.wait(guard).unwrap_or_else(PoisonError::into_inner),
        }
    }
}
