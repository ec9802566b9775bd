//! The processor, as a device and as a target for planning.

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

/// Far beyond any machine, and low enough that a typing slip cannot exhaust one.
pub const MAX_THREADS: usize = 1024;
/// What a worker touches of its stack: its control block, thread-local variables and the deepest kernel's frames.
const WORKER_BYTES: usize = 48 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuOptions {
    /// For each lane, the calling thread included.
    pub threads: usize,
    /// `None` takes what `LOWTIDE_ISA` names (`portable`, `avx2` or `avx512`), or else the best that there is.
    pub isa: Option<Isa>,
}

/// The host's processor. It holds no memory and no threads: its lanes do.
#[derive(Clone, Copy, Debug)]
pub struct CpuBackend {
    machine: Machine,
}

impl CpuBackend {
    /// Refuses an instruction set that the processor lacks.
    pub fn new(options: CpuOptions) -> Result<Self> {
        let CpuOptions { threads, isa } = options;
        ensure!((1..=MAX_THREADS).contains(&threads), Input, "threads is {threads}. Choose from 1 to {MAX_THREADS}");
        Ok(Self { machine: Machine { simd: Simd::new(isa)?, threads, is_frugal: false } })
    }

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
