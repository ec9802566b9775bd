//! A thread that leaves nothing behind.
//!
//! The standard library's threads allocate as they start, which makes glibc give each a malloc arena for good, and
//! glibc caches their stacks. This one runs on a mapping of its own.

use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;

use lowtide_memory::{Mapping, page_size};

/// Address space only. The host program's thread-local variables are carved from it too, and may be large.
const STACK_BYTES: usize = 1 << 20;

type Body = Box<dyn Fn() + Send + Sync>;

/// Joined on drop, so its body must have been told to end.
pub struct Thread {
    id: libc::pthread_t,
    process: u32,
    _body: Box<Body>,
    _stack: Mapping,
}

// SAFETY: any thread may join another. (`pthread_t` is a pointer on some systems.)
unsafe impl Send for Thread {}

impl Thread {
    /// `body` must not panic.
    pub fn spawn(body: Body) -> io::Result<Self> {
        extern "C" fn start(body: *mut c_void) -> *mut c_void {
            #[cfg(target_os = "linux")]
            // SAFETY: the name is a C string of under 16 bytes.
            unsafe {
                libc::prctl(libc::PR_SET_NAME, c"lowtide-cpu".as_ptr());
            }
            // SAFETY: `spawn` passed a `Body` that lives until this thread has been joined.
            unsafe { (*body.cast::<Body>())() };
            std::ptr::null_mut()
        }

        let (body, stack, guard) = (Box::new(body), Mapping::new(STACK_BYTES)?, page_size());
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
