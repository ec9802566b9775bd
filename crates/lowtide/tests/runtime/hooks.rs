//! Stands between lowtide and the system, to count allocations and to fail mappings.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicIsize, AtomicUsize};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static MAPPINGS_UNTIL_FAILURE: AtomicIsize = AtomicIsize::new(-1);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Takes the place of the C library's function for this program's own code.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    address: *mut libc::c_void,
    len: usize,
    access: i32,
    flags: i32,
    file: i32,
    offset: i64,
) -> *mut libc::c_void {
    ALLOCATIONS.fetch_add(1, SeqCst);
    // The standard library maps a signal stack for each thread, and does not expect that to fail.
    let fails = flags & libc::MAP_STACK == 0 && MAPPINGS_UNTIL_FAILURE.fetch_sub(1, SeqCst) == 0;
    // SAFETY: this is the system call that the caller asked for, and `errno` is this thread's.
    unsafe {
        if fails {
            *libc::__errno_location() = libc::ENOMEM;
            return libc::MAP_FAILED;
        }
        libc::syscall(libc::SYS_mmap, address, len, i64::from(access), i64::from(flags), i64::from(file), offset)
            as *mut _
    }
}

/// Heap allocations and mappings that any thread makes during `work`.
pub fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(SeqCst);
    work();
    ALLOCATIONS.load(SeqCst) - before
}

/// Runs `work` with its mapping number `index` failing, and tells whether it made that many.
pub fn with_failing_mapping(index: usize, work: impl FnOnce()) -> bool {
    MAPPINGS_UNTIL_FAILURE.store(index as isize, SeqCst);
    work();
    MAPPINGS_UNTIL_FAILURE.swap(-1, SeqCst) < 0
}
