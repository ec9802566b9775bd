//! A thread that lets this library be unloaded.
//!
//! Spawning one of the standard library's registers a thread-local destructor on the spawning thread, and until that
//! has run, `dlclose` leaves the library in the process.

use std::ffi::{CStr, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

type Start = (&'static CStr, Box<dyn FnOnce() + Send>);

pub(crate) struct Thread(libc::pthread_t);

// SAFETY: any thread may join another. (`pthread_t` is a pointer on some systems.)
unsafe impl Send for Thread {}

impl Thread {
    pub fn spawn(name: &'static CStr, body: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let (start, mut id) = (Box::into_raw(Box::<Start>::new((name, Box::new(body)))), MaybeUninit::uninit());
        // SAFETY: on success the new thread owns `start` and `id` is set. Otherwise `start` is still ours.
        unsafe {
            match libc::pthread_create(id.as_mut_ptr(), std::ptr::null(), run, start.cast()) {
                0 => Ok(Self(id.assume_init())),
                code => {
                    drop(Box::from_raw(start));
                    Err(io::Error::from_raw_os_error(code))
                }
            }
        }
    }

    /// Only in the process that spawned it.
    pub fn join(self) {
        // SAFETY: it is joinable, and this consumes its only handle.
        unsafe { libc::pthread_join(self.0, std::ptr::null_mut()) };
    }
}

extern "C" fn run(start: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` handed this box over.
    let (_name, body) = *unsafe { Box::from_raw(start.cast::<Start>()) };
    #[cfg(target_os = "linux")]
    // SAFETY: the name is a C string.
    unsafe {
        libc::prctl(libc::PR_SET_NAME, _name.as_ptr());
    }
    drop(catch_unwind(AssertUnwindSafe(body)));
    std::ptr::null_mut()
}
