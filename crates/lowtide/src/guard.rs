//! The boundary between the host program and lowtide, which every public function that does real work passes through.

use std::panic::{AssertUnwindSafe, catch_unwind};

use lowtide_error::{Result, error};
use lowtide_os::{FloatMode, fork};

/// Runs `body` as a good guest in someone else's process. A fork waits until it has ended, the caller's floating-point
/// mode is set aside meanwhile, and a panic becomes an error.
pub(crate) fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let _inside = fork::enter();
    let _mode = FloatMode::Standard.enter();
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(error!(Internal, "lowtide failed: {}. Please report this", text.unwrap_or("a panic with no message")))
    })
}
