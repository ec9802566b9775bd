//! Errors
//!
//! An error is returned to the caller. It is not stored for the thread, because thread-local storage would stop
//! `dlclose` from unloading the library. Every exported function runs its body through one of the wrappers here, which
//! keep a panic from unwinding into C.

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ::lowtide_error::{ErrorKind, Result, error};

use crate::handle::Record;
use crate::pointer::Out;

/// What went wrong. Later releases may add kinds.
pub type lowtide_error_kind = i32;
/// The file cannot be read, is damaged, or holds no runnable model.
pub const LOWTIDE_ERROR_MODEL: lowtide_error_kind = 1;
/// The model is valid, but needs something that lowtide cannot compute exactly.
pub const LOWTIDE_ERROR_UNSUPPORTED: lowtide_error_kind = 2;
/// An argument or option is malformed, or does not suit the model.
pub const LOWTIDE_ERROR_INPUT: lowtide_error_kind = 3;
/// The request does not fit the runtime's limit, or the machine.
pub const LOWTIDE_ERROR_MEMORY_LIMIT: lowtide_error_kind = 4;
/// The device, its driver or its compiler is missing or failed.
pub const LOWTIDE_ERROR_DEVICE: lowtide_error_kind = 5;
/// The model, the feed or their runtime was closed.
pub const LOWTIDE_ERROR_CLOSED: lowtide_error_kind = 6;
/// A fault in lowtide itself.
pub const LOWTIDE_ERROR_INTERNAL: lowtide_error_kind = 7;
/// A camera or video cannot be reached or read, or the caller holds all of its frames.
pub const LOWTIDE_ERROR_FEED: lowtide_error_kind = 8;
/// No frame came in time. The feed is still open.
pub const LOWTIDE_ERROR_TIMEOUT: lowtide_error_kind = 9;

/// A failure, as returned by any function that can fail.
#[repr(C)]
pub struct lowtide_error {
    /// The cause and, where there is one, the remedy.
    pub message: *const c_char,
    pub kind: lowtide_error_kind,
    reserved: i32,
    /// For `LOWTIDE_ERROR_MEMORY_LIMIT`, these three give the bytes that the refused step asked for, the bytes that
    /// were left, and the limit of the runtime or the cgroup. They are -1 for other errors, and when the system or the
    /// GPU's driver refused the memory.
    pub needed_bytes: i64,
    pub available_bytes: i64,
    pub limit_bytes: i64,
}

/// Frees an error and its message.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_error_free(error: Record<lowtide_error>) {
    error.free();
}

/// Returns the version of the library that is running, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// What an exported function returns. A null pointer means success.
pub(crate) type Status = Record<lowtide_error>;

/// Runs the body of an exported function that can fail, and converts its error for C.
pub(crate) fn attempt(body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = catch_panic(body) else { return Status::default() };
    let kind = match error.kind() {
        ErrorKind::Model => LOWTIDE_ERROR_MODEL,
        ErrorKind::Unsupported => LOWTIDE_ERROR_UNSUPPORTED,
        ErrorKind::Input => LOWTIDE_ERROR_INPUT,
        ErrorKind::MemoryLimit => LOWTIDE_ERROR_MEMORY_LIMIT,
        ErrorKind::Device => LOWTIDE_ERROR_DEVICE,
        ErrorKind::Closed => LOWTIDE_ERROR_CLOSED,
        ErrorKind::Feed => LOWTIDE_ERROR_FEED,
        ErrorKind::Timeout => LOWTIDE_ERROR_TIMEOUT,
        _ => LOWTIDE_ERROR_INTERNAL,
    };
    let [needed_bytes, available_bytes, limit_bytes] = error.shortfall().map_or([-1; 3], |it| {
        [it.needed_bytes, it.available_bytes, it.limit_bytes].map(|bytes| bytes.try_into().unwrap_or(i64::MAX))
    });
    Record::new(|parts| {
        let message = parts.text(error.message());
        lowtide_error { message, kind, reserved: 0, needed_bytes, available_bytes, limit_bytes }
    })
}

/// Works like [`attempt`], and also stores the body's result in `out`.
pub(crate) fn with_result<T: Default>(out: Out<T>, body: impl FnOnce() -> Result<T>) -> Status {
    attempt(|| out.fill(|| catch_panic(body)))
}

/// Runs the body of a function that cannot report a failure, and returns zero if it fails.
pub(crate) fn or_default<T: Default>(body: impl FnOnce() -> Result<T>) -> T {
    catch_panic(body).unwrap_or_default()
}

/// Runs the body of a function that frees something. A destructor may call the GPU's driver, and so may panic.
pub(crate) fn ignoring_panics(body: impl FnOnce()) {
    drop(catch_unwind(AssertUnwindSafe(body)));
}

/// Turns a panic into an error, since one that reached C would abort the caller's process.
fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(error!(Internal, "lowtide failed, and said why on standard error. Please report this")))
}
