//! Tracing reads shapes and factors, which every new plan needs again. They are kept, so that a new shape does not
//! depend on the file.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use lowtide_error::Result;
use lowtide_ir::ByteSource;
use lowtide_os::lock;

/// For all the files of a model together.
const MAX_BYTES: usize = 256 << 10;

/// What a read costs beside its bytes.
const ENTRY_BYTES: usize = 112;

#[derive(Default)]
pub(super) struct Remembered {
    is_tracing: AtomicBool,
    reads: Mutex<Reads>,
}

#[derive(Default)]
struct Reads {
    /// By the address of the source, the offset and the length. Sources are made only while a file is opened, so no
    /// address is used again once tracing has begun.
    bytes: HashMap<(usize, u64, usize), Box<[u8]>>,
    heap_bytes: usize,
}

impl Remembered {
    pub fn during<T>(&self, trace: impl FnOnce() -> T) -> T {
        self.is_tracing.store(true, Ordering::Relaxed);
        let result = trace();
        self.is_tracing.store(false, Ordering::Relaxed);
        result
    }

    pub fn is_tracing(&self) -> bool {
        self.is_tracing.load(Ordering::Relaxed)
    }

    pub fn heap_bytes(&self) -> usize {
        lock(&self.reads).heap_bytes
    }

    /// Fills `buffer` as an earlier trace did, or else with `fill`.
    pub fn read(
        &self,
        source: &impl ByteSource,
        offset: u64,
        buffer: &mut [u8],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        if !self.is_tracing() {
            return fill(buffer);
        }
        let (mut reads, key) = (lock(&self.reads), (std::ptr::from_ref(source).addr(), offset, buffer.len()));
        if let Some(bytes) = reads.bytes.get(&key) {
            buffer.copy_from_slice(bytes);
            return Ok(());
        }
        fill(buffer)?;
        let total = reads.heap_bytes + buffer.len() + ENTRY_BYTES;
        if total <= MAX_BYTES {
            reads.bytes.insert(key, (*buffer).into());
            reads.heap_bytes = total;
        }
        Ok(())
    }
}
