//! The size of GPU memory for frames, batches and surfaces.

/// What an allocation of `bytes` really takes. The driver packs small ones into a page, and gives large ones whole
/// pages.
pub fn allocation_bytes(bytes: usize, page_bytes: usize) -> usize {
    match page_bytes / bytes.max(1).next_multiple_of(512) {
        0 => bytes.next_multiple_of(page_bytes),
        in_page => page_bytes.div_ceil(in_page),
    }
}
