//! The CUDA back end of lowtide, on the driver and NVRTC alone. Both are found at run time, so building needs neither.
//!
//! `launch` turns each kernel of a plan into launches of the sources in `kernels/`, without a device. `compiler` makes
//! machine code of them, `graph` records the launches once, and a lane replays them.

mod backend;
mod card;
mod graph;
#[cfg(test)]
mod kernel_tests;
mod kernels;
mod lane;
mod launch;
mod memory;
mod pack;
mod planning;
mod target;
mod tenancy;
mod tensor_map;

pub use backend::{CudaBackend, CudaOptions};
pub use lowtide_nvidia::{copy_to_host, device_of_pointer};
pub use planning::PlanningTargets;
