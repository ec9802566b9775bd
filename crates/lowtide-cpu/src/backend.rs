//! The crate's entry point: the processor as a [`Backend`] that opens lanes, and as a [`Target`] for planning.

use std::sync::Arc;

use lowtide_compile::{
    Backend, Conv, FilterShape, Kernel, Lane, Memory, Method, Plan, Precision, ReadRows, Target, WriteBytes,
};
use lowtide_error::{Result, bail, ensure};
use lowtide_os::page_size;

use crate::conv::{ExpandedJob, Packing};
use crate::isa::Isa;
use crate::lane::{self, CpuLane};
use crate::machine::Machine;
use crate::memory::HostMemory;
use crate::method;
use crate::simd::Simd;

/// The most threads that a lane may have. It is more than any processor needs, and low enough that a mistyped number
/// cannot exhaust the system.
pub const MAX_THREADS: usize = 1024;
/// The part of a worker's stack that becomes resident: its control block, its thread-local variables and the frames of
/// the deepest kernel.
const WORKER_BYTES: usize = 48 << 10;

/// The settings of a [`CpuBackend`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuOptions {
    /// The number of threads in each lane, including the calling thread.
    pub threads: usize,
    /// The instruction set. `None` selects the one that `LOWTIDE_ISA` names (`portable`, `avx2` or `avx512`), or the
    /// fastest available if that variable is not set.
    pub isa: Option<Isa>,
}

/// The host's processor as a device. Memory and threads belong to the lanes that it opens.
#[derive(Clone, Copy, Debug)]
pub struct CpuBackend {
    machine: Machine,
}

impl CpuBackend {
    /// Fails if the thread count is out of range, or if the processor lacks the instruction set.
    pub fn new(options: CpuOptions) -> Result<Self> {
        let CpuOptions { threads, isa } = options;
        ensure!((1..=MAX_THREADS).contains(&threads), Input, "threads is {threads}. Choose from 1 to {MAX_THREADS}");
        Ok(Self { machine: Machine { simd: Simd::new(isa)?, threads, is_frugal: false } })
    }

    /// The instruction set that the kernels will use.
    pub fn isa(&self) -> Isa {
        self.machine.simd.isa()
    }
}

impl Backend for CpuBackend {
    fn name(&self) -> String {
        let threads = self.machine.threads;
        format!("CPU ({}, {threads} thread{})", self.isa(), if threads == 1 { "" } else { "s" })
    }

    fn target(&self, precision: Option<Precision>) -> Result<Arc<dyn Target>> {
        match precision {
            None | Some(Precision::F32) => Ok(Arc::new(self.machine)),
            Some(other) => bail!(Input, "the CPU computes in f32, not {other}. Leave the precision out, or use a GPU"),
        }
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::new(bytes)?))
    }

    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        Ok(Box::new(CpuLane::new(self.machine)?))
    }
}

impl Target for Machine {
    fn precision(&self) -> Precision {
        Precision::F32
    }

    fn page_bytes(&self) -> usize {
        page_size()
    }

    fn packed_filter_bytes(&self, shape: &FilterShape) -> usize {
        Packing::new(shape, self.simd).bytes()
    }

    fn pack_filter(&self, shape: &FilterShape, read: &mut ReadRows, write: &mut WriteBytes) -> Result<()> {
        Packing::new(shape, self.simd).pack(read, write)
    }

    fn packing_bytes(&self, shape: &FilterShape) -> usize {
        Packing::new(shape, self.simd).working_bytes()
    }

    fn choose(&self, kernel: &Kernel) -> Arc<dyn Method> {
        method::choose(kernel, *self)
    }

    fn takes_expansion(&self, conv: &Conv) -> bool {
        ExpandedJob::is_worthwhile(conv, *self)
    }

    fn frugal(&self) -> Option<Arc<dyn Target>> {
        Some(Arc::new(Self { is_frugal: true, ..*self }))
    }

    fn executable_bytes(&self, plan: &Plan) -> usize {
        lane::executable_bytes(plan)
    }

    fn device_bytes(&self) -> usize {
        0
    }

    fn lane_bytes(&self) -> usize {
        (self.threads - 1) * WORKER_BYTES.next_multiple_of(page_size())
    }
}
