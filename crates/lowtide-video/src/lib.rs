//! Turns cameras and video files into frames on a device, within a known amount of memory.
//!
//! ```text
//! rtsp or file --access units--> bitstream --> decoder --pictures--> ring of frames --> reader, or a group's batch
//! ```
//!
//! Each feed has one thread, which does everything up to the ring. Sources read a little at a time and put a limit on
//! every length, so a feed's memory depends only on the size of its pictures.
//!
//! A *picture* is what the stream codes and the decoder outputs, and a *frame* is what the caller receives after
//! conversion. An *access unit* is the coded data of one picture. A picture is *intact* if neither it nor any picture
//! that it depends on was lost or damaged, and only intact pictures become frames.
//!
//! Each module uses only those before it in this list, which is also the order in which to read them:
//!
//! 1. The vocabulary: `orientation`, `format`, `options`, `conversion`, `stats`, `address` and `source`.
//! 2. `decoder` is the interface to a device. `cpu` implements it with libavcodec, and `gpu` with NVDEC.
//! 3. What a feed's thread shares with its readers: `deadline`, `stop`, `host`, `charge`, `slots`, `ring`, `context`
//!    and `thread_memory`.
//! 4. `bitstream` parses the headers of H.264 and H.265. `file` and `rtsp` are the sources of access units.
//! 5. `pipeline` decodes access units into the ring and withholds damaged pictures. `worker` is the thread's loop.
//! 6. `feed` and `group` are the handles that a runtime uses.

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

/// The moment at which a wait ends. `None` means that it never does.
#[derive(Clone, Copy)]
struct Deadline(Option<Instant>);

impl Deadline {
    fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    fn has_passed(self) -> bool {
        self.0.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Waits on `condition` until it is notified or the deadline passes. The caller must check its state again.
    fn wait<'a, T>(self, condition: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        match self.0.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(left) => condition.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0,
            None => condition.wait(guard).unwrap_or_else(PoisonError::into_inner),
        }
    }
}
