//! The CUDA back end of lowtide, on the driver and NVRTC alone. Both are found at run time, so building needs neither.
//!
//! `launch` turns each kernel of a plan into launches of the sources in `kernels/`, without a device. `compiler` makes
//! machine code of them, `graph` records the launches once, and a lane replays them.

mod arena;
mod backend;
mod card;
mod compiler;
mod context;
mod device;
mod driver;
mod foreign;
mod graph;
mod lane;
mod launch;
mod memory;
mod modules;
mod nvml;
mod owned;
mod pack;
mod planning;
mod target;
mod tenancy;
mod tensor_map;
pub mod video;

pub use backend::{CudaBackend, CudaOptions};
pub use foreign::{bus_id, copy_to_host, device_of_pointer};
pub use nvml::{Gpu, GpuProcess, Nvml};
pub use planning::PlanningTargets;
