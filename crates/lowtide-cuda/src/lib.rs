//! The CUDA back end, which runs plans on an NVIDIA GPU with lowtide's own kernels.
//!
//! It needs only the driver and NVRTC, both of which `lowtide-nvidia` loads at run time. A step becomes machine code
//! like this:
//!
//! ```text
//! step --choose--> method --lower--> launches --NVRTC--> modules --record--> CUDA graph --replay--> results
//!      (planning, with no GPU)       (once for each lane that prepares the plan)          (each call)
//! ```
//!
//! Read the files in this order:
//!
//! 1. `card` describes a GPU, `pack` lays out filters, and `kernels` embeds the CUDA sources of the folder `kernels/`.
//! 2. `launch` chooses each step's kernel and computes its grid and arguments, with `tensor_map` for sm_90.
//! 3. `target` tells the planner the sizes of everything. Up to here, nothing needs a GPU.
//! 4. `graph` records a plan's launches, and `lane` runs one call at a time, in its arena.
//! 5. `tenancy` decides which runtime pays for a shared context, `backend` opens a GPU, and `planning` finds the cards
//!    to plan for without opening one.

mod backend;
mod card;
mod graph;
#[cfg(test)]
mod kernel_tests;
mod kernels;
mod lane;
mod launch;
mod pack;
mod planning;
mod target;
mod tenancy;
mod tensor_map;

pub use backend::{CudaBackend, CudaOptions};
pub use lowtide_nvidia::{copy_to_host, device_of_pointer};
pub use planning::PlanningTargets;
