//! Returns to the system the heap memory that a thread other than the main one has freed.
//!
//! glibc gives such a thread a malloc arena of its own. `malloc_trim` releases the free chunks inside that arena, but
//! not its top chunk. Only `free` trims the top, and only above a threshold that rises to 64 MiB once large blocks have
//! been freed. Large buffers, such as a video decoder's pictures, merge into the top when they are freed and would stay
//! resident.
//!
//! So the top is first allocated as many small blocks. The last block is kept while the others are freed, which turns
//! them into an ordinary free chunk that `malloc_trim` releases. No setting of the allocator changes.

use crate::process::trim_heap;

/// This is below the smallest size that `malloc` serves with a mapping of its own. Only each block's header is touched.
const BLOCK_BYTES: usize = 120 << 10;

/// Releases the calling thread's free heap memory. Call it on the thread that has just freed up to `freed_bytes`.
pub fn trim_thread_heap(freed_bytes: usize) {
    let count = freed_bytes.div_ceil(BLOCK_BYTES);
    let mut blocks: Vec<Vec<u8>> = Vec::with_capacity(count);
    for _ in 0..count {
        let mut block = Vec::new();
        if block.try_reserve_exact(BLOCK_BYTES).is_err() {
            break;
        }
        // The compiler may otherwise leave out an allocation that nothing uses.
        blocks.push(std::hint::black_box(block));
    }
    let last = blocks.pop();
    drop(blocks);
    trim_heap();
    drop(last);
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use std::hint::black_box;

    use super::*;
    use crate::mapping::page_size;

    const MIB: usize = 1 << 20;

    fn is_resident(address: usize) -> bool {
        let (page, mut state) = (std::ptr::without_provenance_mut(address / page_size() * page_size()), 0u8);
        // SAFETY: the range is one page, so `mincore` writes one byte, to `state`. It fails if the page is not mapped.
        unsafe { libc::mincore(page, 1, &mut state) == 0 && state & 1 == 1 }
    }

    /// A real decoder's pictures reach the top only for some orders of its small allocations, so the test imitates one.
    #[test]
    fn the_top_of_a_thread_s_arena_is_released() {
        let on_its_own_arena = || {
            // After this block is freed, glibc serves picture-sized blocks from its heaps, and trims those only above
            // 60 MiB.
            drop(black_box(Vec::<u8>::with_capacity(30 * MIB)));
            let pictures = [(); 40].map(|()| black_box(vec![1u8; MIB]));
            let middles = pictures.each_ref().map(|picture| picture.as_ptr().addr() + MIB / 2);
            drop(pictures);
            trim_thread_heap(40 * MIB);
            middles.into_iter().filter(|&address| is_resident(address)).count()
        };
        let kept = std::thread::spawn(on_its_own_arena).join().unwrap();
        assert!(kept <= 4, "{kept} of 40 pictures stay");
    }
}
