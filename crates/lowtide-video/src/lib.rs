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
mod charge;
mod context;
mod conversion;
mod cpu;
mod deadline;
mod decoder;
mod feed;
mod file;
mod format;
#[doc(hidden)]
pub mod fuzzing;
#[cfg(feature = "cuda")]
mod gpu;
mod group;
mod host;
mod options;
mod orientation;
mod pipeline;
mod ring;
mod rtsp;
mod slots;
mod source;
mod stats;
mod stop;
mod thread_memory;
mod worker;

pub use address::{Address, is_camera};
pub use conversion::Conversion;
pub use cpu::Cpu;
pub use decoder::{Decoder, DecoderSetup, FrameMemory, Hardware, Picture, Sink};
pub use feed::Feed;
pub use file::is_video;
pub use format::{Chroma, Codec, ColourTags, Format, Pixels, Region};
#[cfg(feature = "cuda")]
pub use gpu::Gpu;
pub use group::{Batch, BatchRow, Group};
pub use host::Host;
pub use options::{FeedOptions, Transport};
pub use orientation::Orientation;
pub use ring::{Frame, Label};
pub use slots::Lease;
pub use stats::{FeedState, FeedStats};
