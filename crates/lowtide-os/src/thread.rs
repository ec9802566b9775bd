//! A thread that leaves nothing behind.
//!
//! The standard library's threads allocate as they start, which makes glibc give each a malloc arena for good, and
//! glibc caches their stacks. Spawning one also leaves a thread-local destructor on the spawning thread, which stops
//! `dlclose` from unloading the library. This one runs on a mapping of its own.

use std::ffi::{CStr, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::float_mode::FloatMode;
use crate::mapping::{Mapping, page_size};

/// Address space only. The host program's thread-local variables are carved from it too, and may be large.
const STACK_BYTES: usize = 8 << 20;

type Body<'a> = (&'static CStr, Box<dyn Fn() + Send + Sync + 'a>);

/// A running thread. Dropping it joins the thread, so its body must first have been told to end.
pub struct Thread {
    id: libc::pthread_t,
    process: u32,
    _body: Box<Body<'static>>,
    _stack: Mapping,
}

// SAFETY: any thread may join another. (`pthread_t` is a pointer on some systems.)
unsafe impl Send for Thread {}

impl Thread {
    /// Starts a thread with this name. A panic in `body` ends that thread, and nothing else.
    pub fn spawn(name: &'static CStr, body: impl Fn() + Send + Sync + 'static) -> io::Result<Self> {
        Self::start((name, Box::new(body)))
    }

    /// Runs `body` on up to `count` threads and waits for them all. If none can be started, the caller runs it.
    pub fn run_on(count: usize, name: &'static CStr, body: &(dyn Fn() + Sync)) {
        // SAFETY: the threads are joined before this function returns or unwinds, so the borrow outlives them.
        let start =
            |_| Self::start(unsafe { std::mem::transmute::<Body<'_>, Body<'static>>((name, Box::new(body))) }).ok();
        let threads: Vec<Self> = (0..count).filter_map(start).collect();
        if threads.is_empty() {
            body();
        }
    }

    fn start(body: Body<'static>) -> io::Result<Self> {
        extern "C" fn start(body: *mut c_void) -> *mut c_void {
            // SAFETY: this is the `Body` below, which lives until this thread has been joined.
            let (_name, body) = unsafe { &*body.cast::<Body>() };
            #[cfg(target_os = "linux")]
            // SAFETY: the name is a C string.
            unsafe {
                libc::prctl(libc::PR_SET_NAME, _name.as_ptr());
            }
            // A thread inherits the mode of the one that started it, which may be the host program's.
            let _mode = FloatMode::Standard.enter();
            drop(catch_unwind(AssertUnwindSafe(body)));
            std::ptr::null_mut()
        }

        let (body, stack, guard) = (Box::new(body), Mapping::new(STACK_BYTES)?, page_size());
        stack.forbid_huge_pages();
        let (mut attributes, mut id) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: the attributes are initialised before use, and `id` by a successful call. The stack and the body are
        // kept until the thread has been joined.
        unsafe {
            if libc::mprotect(stack.as_ptr().cast(), guard, libc::PROT_NONE) != 0 {
                return Err(io::Error::last_os_error());
            }
            check(libc::pthread_attr_init(attributes.as_mut_ptr()))?;
            let bottom = stack.as_ptr().add(guard).cast();
            let argument = (&raw const *body).cast_mut().cast();
            let created = check(libc::pthread_attr_setstack(attributes.as_mut_ptr(), bottom, STACK_BYTES - guard))
                .and_then(|()| check(libc::pthread_create(id.as_mut_ptr(), attributes.as_ptr(), start, argument)));
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            created?;
            Ok(Self { id: id.assume_init(), process: std::process::id(), _body: body, _stack: stack })
        }
    }
}

fn check(code: libc::c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // A forked child has the stack but not the thread.
        if self.process == std::process::id() {
            // SAFETY: the thread was created in this process, and is joined only here.
            unsafe { libc::pthread_join(self.id, std::ptr::null_mut()) };
        }
    }
}

/// Returns the calling thread's `pthread_t` as a number. Python uses the same number as a thread's `ident`.
pub fn thread_id() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Returns the seconds of processor time that the calling thread has used.
pub fn thread_time() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `clock_gettime` writes only to `time`, which is a local.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
