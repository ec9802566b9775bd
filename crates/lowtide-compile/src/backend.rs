//! The traits that a back end implements.
//!
//! A back end never decides by itself how much memory to take. Its [`Target`] states every size beforehand, without a
//! device. The runtime charges those sizes to its ledger, and only then asks the [`Backend`] to allocate. A [`Lane`]
//! then prepares plans and runs them.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use lowtide_error::Result;
use lowtide_ir::Array;
use lowtide_memory::Memory;

use crate::kernel::{Conv, FilterShape, Kernel};
use crate::method::Method;
use crate::plan::Plan;
use crate::precision::Precision;
use crate::weight::FilterPart;

/// A callback that reads a range of a filter's rows, as f32 of shape `[rows, inputs, height, width]`.
pub type ReadRows<'a> = dyn FnMut(Range<usize>) -> Result<Array> + 'a;

/// A callback that appends bytes to a weight.
pub type WriteBytes<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

/// Everything that planning needs to know about a device at one precision.
pub trait Target: Send + Sync {
    /// Returns the precision that plans for this target compute in.
    fn precision(&self) -> Precision;

    /// Returns the granularity in which the device allocates arenas and weights.
    fn page_bytes(&self) -> usize;

    /// Returns whether the packed weights live in host memory, as the copy of the model file does. Both then count
    /// against the same limit while the weights are made, and the compiler keeps small what is held twice. True is the
    /// default, because it is the answer that never takes more memory.
    fn keeps_weights_on_host(&self) -> bool {
        true
    }

    /// Returns the size of a filter in the layout that this target's kernels read.
    fn packed_filter_bytes(&self, shape: &FilterShape) -> usize;

    /// Packs a filter, writing exactly [`Target::packed_filter_bytes`] bytes. It must read each row once, in ascending
    /// order and about 256 KiB at a time, so that loading needs little temporary memory.
    fn pack_filter(&self, shape: &FilterShape, read: &mut ReadRows, write: &mut WriteBytes) -> Result<()>;

    /// Returns the most host memory that [`Target::pack_filter`] uses at once. The default allows for one batch of rows
    /// as read, and one as packed.
    fn packing_bytes(&self, shape: &FilterShape) -> usize {
        let row_bytes = shape.row_len() * size_of::<f32>();
        2 * row_bytes.max(256 << 10).min(shape.rows().next_multiple_of(32) * row_bytes)
    }

    /// Decides how to run a kernel. The plan stores the answer as [`Step::method`](crate::Step::method).
    fn choose(&self, kernel: &Kernel) -> Arc<dyn Method>;

    /// Returns whether the target prefers to run this convolution and its [`Expansion`](crate::Expansion) as one step
    /// rather than two.
    fn takes_expansion(&self, _: &Conv) -> bool {
        false
    }

    /// Returns a target for the same device and the same packed weights whose methods are slower but need less memory,
    /// if there is one.
    fn frugal(&self) -> Option<Arc<dyn Target>> {
        None
    }

    /// Returns the device memory of one [`Executable`] for `plan`, not counting the plan and its methods.
    fn executable_bytes(&self, plan: &Plan) -> usize;

    /// Returns the memory that the open device takes before it has any lane or model, such as a GPU's context and code.
    fn device_bytes(&self) -> usize;

    /// Returns the memory that one [`Lane`] takes beside its arena, such as the stacks of its threads.
    fn lane_bytes(&self) -> usize;
}

/// An open device. Its resources return to the system once it, its lanes and its memory have all been dropped.
pub trait Backend: Any + Send + Sync {
    /// Returns a description for people, such as `CPU (AVX-512, 2 threads)`.
    fn name(&self) -> String;

    /// Returns the target for a precision, or an error if the device does not support it. `None` selects the device's
    /// default.
    fn target(&self, precision: Option<Precision>) -> Result<Arc<dyn Target>>;

    /// Allocates memory for weights or results, aligned to [`ALIGNMENT`](crate::ALIGNMENT). The memory may outlive the
    /// back end, and then keeps alive only the parts of it that it needs.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Creates a lane with an empty arena.
    fn open_lane(&self) -> Result<Box<dyn Lane>>;

    /// Returns the device memory that the driver attributes to this process, if the device is not the host and the
    /// driver can tell.
    fn reported_bytes(&self) -> Option<usize> {
        None
    }

    /// Returns the device memory that all programs use together, under the same conditions as
    /// [`Backend::reported_bytes`].
    fn card_bytes(&self) -> Option<usize> {
        None
    }
}

/// A plan that has been prepared to run on one particular lane.
pub trait Executable: Any + Send {}

/// The addresses of one call's tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Call<'a> {
    /// The address of each input's buffer. It is a host address if the port is staged, and a device address otherwise.
    pub inputs: &'a [usize],
    /// The address of each output's buffer, in the same way.
    pub outputs: &'a [usize],
    /// The device streams whose queued work must finish before the call starts. The default stream is 0.
    pub streams: &'a [usize],
}

/// Runs one call at a time in its own arena, for any of a runtime's models. It may be used from any thread.
pub trait Lane: Send {
    /// Grows or shrinks the arena to `bytes`, which is a multiple of [`Target::page_bytes`]. The contents are lost, but
    /// executables stay valid. If it fails, the arena keeps its size.
    fn resize_arena(&mut self, bytes: usize) -> Result<()>;

    /// Returns the arena's memory.
    fn arena(&mut self) -> &mut dyn Memory;

    /// Packs one part of a filter into `packed`, which holds the whole filter, with the same result as
    /// [`Target::pack_filter`]. A lane that cannot do this returns false, and the caller then uses that method instead.
    fn pack(&mut self, _part: &FilterPart, _packed: &mut [u8]) -> Result<bool> {
        Ok(false)
    }

    /// Prepares `plan` to run on this lane. `weights` holds the address of each of the plan's weights.
    fn prepare(&mut self, plan: &Arc<Plan>, weights: &[usize]) -> Result<Box<dyn Executable>>;

    /// Runs a plan to completion without allocating. If `timings` is given, it receives the duration of each step.
    ///
    /// # Safety
    /// The caller must ensure all of the following.
    ///
    /// - This lane prepared `executable`, its weights are still allocated, and the arena is at least as large as its
    ///   plan requires.
    /// - Each address in `call` points to a buffer of the size that the plan gives, aligned to its element type.
    /// - Nothing else writes to any of those buffers, or reads the outputs, until this method returns.
    /// - The outputs overlap no other buffer.
    unsafe fn run(
        &mut self,
        executable: &mut dyn Executable,
        call: Call,
        timings: Option<&mut [Duration]>,
    ) -> Result<()>;
}
