//! Runtimes

use std::ffi::c_char;

use lowtide::{Runtime, Tree};

use crate::device::lowtide_device;
use crate::error::{Status, attempt, freeing, give, quietly};
use crate::handle::{Handle, Lent, terminated};
use crate::options::{lowtide_runtime_options, read_runtime_options};
use crate::pointer::{Out, Versioned};
use crate::tensor::lowtide_tensor;
use crate::value::give_value;

/// Runs models on one device, within one memory limit. Its models share its threads and arenas.
pub struct lowtide_runtime {
    pub(crate) runtime: Runtime,
    device_description: Vec<u8>,
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_new(
    options: Versioned<lowtide_runtime_options>,
    runtime: Out<Handle<lowtide_runtime>>,
) -> Status {
    give(runtime, || Runtime::new(&read_runtime_options(&options)?).map(lowtide_runtime::handle))
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_device(runtime: Lent<lowtide_runtime>) -> lowtide_device {
    quietly(|| Ok(runtime.get("the runtime")?.runtime.device().into()))
}

/// Such as "CPU (AVX-512, 2 threads)". The text lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_device_description(runtime: Lent<lowtide_runtime>) -> *const c_char {
    quietly(|| Ok(runtime.get("the runtime")?.device_description.as_ptr().cast()))
}

/// A contiguous copy on the runtime's device. Like a result, it is the caller's.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_copy_to_device(
    runtime: Handle<lowtide_runtime>,
    tensor: Lent<lowtide_tensor>,
    copy: Out<Handle<lowtide_tensor>>,
) -> Status {
    give_value(copy, || {
        runtime.get("the runtime")?.runtime.copy_to_device(tensor.get("the tensor")?.tensor()?).map(Tree::Tensor)
    })
}

/// Gives back the arenas and plans. Models keep their weights, and plan again when they are next called.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_trim(runtime: Handle<lowtide_runtime>) -> Status {
    attempt(|| runtime.get("the runtime")?.runtime.trim())
}

/// Waits for calls in progress, closes every model and feed, joins the threads and lets go of the device. Results,
/// frames and handles stay valid, and later calls fail with `LOWTIDE_ERROR_CLOSED`. Closing twice does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_close(runtime: Handle<lowtide_runtime>) -> Status {
    attempt(|| runtime.get("the runtime").map(|handle| handle.runtime.close()))
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_is_closed(runtime: Lent<lowtide_runtime>) -> bool {
    quietly(|| Ok(runtime.get("the runtime")?.runtime.is_closed()))
}

/// The runtime closes once its handles, models and feeds have all been freed.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_free(runtime: Handle<lowtide_runtime>) {
    freeing(|| runtime.free());
}

impl lowtide_runtime {
    pub(crate) fn handle(runtime: Runtime) -> Handle<Self> {
        Handle::new(Self { device_description: terminated(runtime.device_description()), runtime })
    }
}
