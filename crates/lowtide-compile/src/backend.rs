//! What a back end provides.
//!
//! Back ends never decide how much memory to take. A [`Target`] states sizes beforehand, without a device; the runtime
//! charges them to its ledger, and only then asks the [`Backend`] to allocate.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use lowtide_error::Result;
use lowtide_ir::Array;

use crate::method::Method;
use crate::{Conv, FilterPart, FilterShape, Kernel, Plan};

/// The arithmetic of convolutions and matrix products. Sums are always kept in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    F32,
    /// Factors are rounded to 10 bits of mantissa, for tensor cores.
    Tf32,
    /// Weights and intermediate tensors are stored as f16.
    F16,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["f32", "tf32", "f16"][*self as usize])
    }
}

/// Gives some rows of a filter as f32 `[rows, inputs, height, width]`.
pub type ReadRows<'a> = dyn FnMut(Range<usize>) -> Result<Array> + 'a;

/// Appends bytes to a weight.
pub type WriteBytes<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

/// All that planning needs to know about a device, at one precision.
pub trait Target: Send + Sync {
    fn precision(&self) -> Precision;

    /// Arenas and weights take memory in multiples of this.
    fn page_bytes(&self) -> usize;

    fn packed_filter_bytes(&self, shape: &FilterShape) -> usize;

    /// Writes exactly [`Target::packed_filter_bytes`]. It reads each row once, in ascending order and about 256 KiB at
    /// a time, so that loading has no peak of its own.
    fn pack_filter(&self, shape: &FilterShape, read: &mut ReadRows, write: &mut WriteBytes) -> Result<()>;

    /// The most host memory that [`Target::pack_filter`] holds at once: by default, some rows as read and as packed.
    fn packing_bytes(&self, shape: &FilterShape) -> usize {
        let row_bytes = shape.row_len() * size_of::<f32>();
        2 * row_bytes.max(256 << 10).min(shape.rows().next_multiple_of(32) * row_bytes)
    }

    /// Decides how to run a kernel. The plan stores the answer as [`Step::method`](crate::Step::method).
    fn choose(&self, kernel: &Kernel) -> Arc<dyn Method>;

    /// Whether it would rather run this convolution with its [`Expansion`](crate::Expansion) than as two steps.
    fn takes_expansion(&self, _: &Conv) -> bool {
        false
    }

    /// The same device and packing, with kernels that are slower but take less memory.
    fn frugal(&self) -> Option<Arc<dyn Target>> {
        None
    }

    /// What one [`Executable`] of this plan holds on the device, beside the plan and its methods.
    fn executable_bytes(&self, plan: &Plan) -> usize;

    /// What the open device holds before it has any lane or model: a GPU's context and code.
    fn device_bytes(&self) -> usize;

    /// What one [`Lane`] holds beside its arena, such as the stacks of its threads.
    fn lane_bytes(&self) -> usize;
}

/// An open device. It goes back to the system when it, its lanes and its memory have all been dropped.
pub trait Backend: Any + Send + Sync {
    /// Such as `CPU (AVX-512, 2 threads)`.
    fn name(&self) -> String;

    /// Refuses a precision that the device lacks. `None` is its default.
    fn target(&self, precision: Option<Precision>) -> Result<Arc<dyn Target>>;

    /// Memory for weights and results, aligned to [`ALIGNMENT`](crate::ALIGNMENT). It may outlive the back end, and
    /// then keeps no more of it than it must.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    fn open_lane(&self) -> Result<Box<dyn Lane>>;

    /// What the driver says that this process holds on the device, if it is not the host and the driver can tell.
    fn reported_bytes(&self) -> Option<usize> {
        None
    }

    /// Likewise, for all the programs on the device together.
    fn card_bytes(&self) -> Option<usize> {
        None
    }
}

/// Bytes on a device. Reads and writes are complete when they return, and fail if they reach outside it.
pub trait Memory: Send + Sync {
    fn address(&self) -> usize;
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// All of it, if the host can write it directly.
    fn on_host(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Notes that the work which anyone has queued on the device so far may still use it. A framework lets go of a
    /// tensor as soon as that work is queued.
    fn note_readers(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for that work, so that it can be filled again.
    fn await_readers(&self) -> Result<()> {
        Ok(())
    }
}

/// A plan made ready for one lane.
pub trait Executable: Any + Send {}

/// Where one call's tensors are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Call<'a> {
    /// The address of each port's buffer: on the host where the port is staged, and otherwise on the device.
    pub inputs: &'a [usize],
    pub outputs: &'a [usize],
    /// Device streams whose work so far must finish first. 0 is the default stream.
    pub streams: &'a [usize],
}

/// Runs one call at a time, for any of a runtime's models, in its own arena. Any thread may use it.
pub trait Lane: Send {
    /// Grows or shrinks the arena, which starts empty, to a multiple of [`Target::page_bytes`]. Its contents are lost,
    /// and executables stay valid. After a failure the arena keeps its size.
    fn resize_arena(&mut self, bytes: usize) -> Result<()>;

    fn arena(&mut self) -> &mut dyn Memory;

    /// Writes a part's share of what [`Target::pack_filter`] would, into the whole filter's bytes. A lane that cannot
    /// says so, and leaves the filter to that.
    fn pack(&mut self, _part: &FilterPart, _packed: &mut [u8]) -> Result<bool> {
        Ok(false)
    }

    /// `weights` has the address of each of the plan's weights.
    fn prepare(&mut self, plan: &Arc<Plan>, weights: &[usize]) -> Result<Box<dyn Executable>>;

    /// Runs the plan to its end, allocating nothing. With `timings`, it also measures each step.
    ///
    /// # Safety
    /// This lane prepared `executable`, whose weights are still allocated, and the arena has the plan's size at least.
    /// The call's addresses are those of buffers of the sizes that the plan gives, aligned to their elements, that
    /// nothing else writes until it returns. Nothing else reads the outputs, and they overlap no other buffer.
    unsafe fn run(
        &mut self,
        executable: &mut dyn Executable,
        call: Call,
        timings: Option<&mut [Duration]>,
    ) -> Result<()>;
}
