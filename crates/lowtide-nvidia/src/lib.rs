//! NVIDIA's libraries, and safe ownership of what they hand out. It knows nothing of models or plans.
//!
//! All four libraries are loaded at run time, so building needs none of them, and one binary serves machines with and
//! without a GPU. The CUDA back end, the video decoder and the memory watcher all stand on this crate.
//!
//! Read the files in this order:
//!
//! 1. The tables of functions: [`driver`] (libcuda), [`cuvid`] (NVDEC) and `nvml` (the figures of `nvidia-smi`).
//! 2. `device`, which asks about a GPU, and `context`, which shares the GPU's context with the rest of the process.
//! 3. What lives in a context: `owned` (streams, events and other handles), `memory`, `arena` and `green_context`.
//!    `foreign` deals with memory that other code allocated.
//! 4. Kernels: `compiler` turns sources into machine code with NVRTC and caches it, and `modules` loads that code.
//! 5. `open_device`, which bundles what the users of one GPU share.

mod arena;
mod compiler;
mod context;
pub mod cuvid;
mod device;
pub mod driver;
mod foreign;
mod green_context;
mod memory;
mod modules;
mod nvml;
mod open_device;
mod owned;

pub use arena::Arena;
pub use compiler::{Compiler, Source, SourceFiles};
pub use context::{Context, Current};
pub use device::{Device, Properties, bus_id};
pub use foreign::{copy_to_host, device_of_pointer};
pub use green_context::GreenContext;
pub use memory::{Allocation, Region};
pub use modules::{Module, Modules};
pub use nvml::{Gpu, GpuProcess, Nvml};
pub use open_device::OpenDevice;
pub use owned::Owned;
