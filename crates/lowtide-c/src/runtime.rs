//! Runtimes
//!
//! A handle holds one clone of a `Runtime`. Models and feeds hold others, so freeing the handle does not close them.

use std::ffi::c_char;

use lowtide::{Runtime, Tree};

use crate::device::lowtide_device;
use crate::error::{Status, attempt, ignoring_panics, or_default, with_result};
use crate::handle::{Handle, Lent, terminated};
use crate::options::{lowtide_runtime_options, read_runtime_options};
use crate::pointer::{Out, Versioned};
use crate::tensor::lowtide_tensor;
use crate::value::return_value;

/// Runs models on one device, within one memory limit. Its models share its threads and arenas.
pub struct lowtide_runtime {
    pub(crate) runtime: Runtime,
    device_description: Vec<u8>,
}

/// Starts a runtime.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_new(
    options: Versioned<lowtide_runtime_options>,
    runtime: Out<Handle<lowtide_runtime>>,
) -> Status {
    with_result(runtime, || Runtime::new(&read_runtime_options(&options)?).map(lowtide_runtime::handle))
}

/// Returns the device that the runtime uses.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_device(runtime: Lent<lowtide_runtime>) -> lowtide_device {
    or_default(|| Ok(runtime.get("the runtime")?.runtime.device().into()))
}

/// Returns a description such as "CPU (AVX-512, 2 threads)". The text lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_device_description(runtime: Lent<lowtide_runtime>) -> *const c_char {
    or_default(|| Ok(runtime.get("the runtime")?.device_description.as_ptr().cast()))
}

/// Makes a contiguous copy of a tensor on the runtime's device. Like a result, the copy belongs to the caller.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_copy_to_device(
    runtime: Handle<lowtide_runtime>,
    tensor: Lent<lowtide_tensor>,
    copy: Out<Handle<lowtide_tensor>>,
) -> Status {
    return_value(copy, || {
        runtime.get("the runtime")?.runtime.copy_to_device(tensor.get("the tensor")?.tensor()?).map(Tree::Tensor)
    })
}

/// Gives back the arenas and plans. Models keep their weights, and plan again when they are next called.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_trim(runtime: Handle<lowtide_runtime>) -> Status {
    attempt(|| runtime.get("the runtime")?.runtime.trim())
}

/// Waits for calls in progress, closes every model and feed, joins the threads and releases the device. Results, frames
/// and handles stay valid, and later calls fail with `LOWTIDE_ERROR_CLOSED`. Closing twice does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_close(runtime: Handle<lowtide_runtime>) -> Status {
    attempt(|| runtime.get("the runtime").map(|handle| handle.runtime.close()))
}

/// Tells whether the runtime has been closed.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_is_closed(runtime: Lent<lowtide_runtime>) -> bool {
    or_default(|| Ok(runtime.get("the runtime")?.runtime.is_closed()))
}

/// Frees the handle. The runtime closes once its handles, models and feeds have all been freed.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_free(runtime: Handle<lowtide_runtime>) {
    ignoring_panics(|| runtime.free());
}

impl lowtide_runtime {
    pub(crate) fn handle(runtime: Runtime) -> Handle<Self> {
        Handle::new(Self { device_description: terminated(runtime.device_description()), runtime })
    }
}
