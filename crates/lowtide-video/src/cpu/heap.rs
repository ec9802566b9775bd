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
