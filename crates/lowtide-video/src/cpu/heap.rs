//! Returns a closed decoder's heap to the system.
//!
//! glibc gives a feed's thread an arena of its own. `malloc_trim` releases the free chunks inside such an arena, but
//! not its top, which only `free` trims, and only above a threshold that rises to 64 MiB once large blocks have been
//! freed. A decoder's pictures merge into that top, and would stay. So the top is first cut into blocks, of which the
//! last is kept while the others are freed. That turns it into an ordinary free chunk, and changes no setting.

use lowtide_os::trim_heap;

/// It is below the least size at which `malloc` maps a block apart. Only each block's header is touched.
const BLOCK_BYTES: usize = 120 << 10;

/// Called on the thread that has just freed up to `freed_bytes`.
pub(super) fn give_back(freed_bytes: usize) {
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

    use lowtide_os::page_size;

    use super::*;

    const MIB: usize = 1 << 20;

    fn is_resident(address: usize) -> bool {
        let (page, mut state) = (std::ptr::without_provenance_mut(address / page_size() * page_size()), 0u8);
        // SAFETY: the call writes one byte for the one page, and fails if that is not mapped.
        unsafe { libc::mincore(page, 1, &mut state) == 0 && state & 1 == 1 }
    }

    /// Whether a real decoder's pictures end up at the top depends on the order of its small allocations.
    #[test]
    fn the_top_of_a_thread_s_arena_is_released() {
        let on_its_own_arena = || {
            // From then on, glibc takes blocks of a picture's size from its heaps, and trims those only above 60 MiB.
            drop(black_box(Vec::<u8>::with_capacity(30 * MIB)));
            let pictures = [(); 40].map(|()| black_box(vec![1u8; MIB]));
            let middles = pictures.each_ref().map(|picture| picture.as_ptr().addr() + MIB / 2);
            drop(pictures);
            give_back(40 * MIB);
            middles.into_iter().filter(|&address| is_resident(address)).count()
        };
        let kept = std::thread::spawn(on_its_own_arena).join().unwrap();
        assert!(kept <= 4, "{kept} of 40 pictures stay");
    }
}
