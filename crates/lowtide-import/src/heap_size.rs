//! Counts what a parsed program keeps on the heap, which the runtime charges for as long as the model is open.
//!
//! Parsers draw on the budget by estimate, before they allocate, and then drop much of what they read. So what stays is
//! counted afresh. Most of it is short names, for which the allocator's own header and rounding outweigh the bytes: the
//! crates that derive such sizes leave those out.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use lowtide_error::Error;
use lowtide_ir::{Array, Constant, DType, Layout};

pub(crate) trait HeapSize {
    /// What it points to, without its own size.
    fn heap_bytes(&self) -> usize {
        0
    }
}

/// Implements [`HeapSize`] for structures, as the sum over the fields that own memory.
macro_rules! heap_size {
    ($($structure:ty { $($field:tt),* })+) => {$(
        impl $crate::heap_size::HeapSize for $structure {
            fn heap_bytes(&self) -> usize {
                0 $(+ $crate::heap_size::HeapSize::heap_bytes(&self.$field))*
            }
        }
    )+};
}
pub(crate) use heap_size;

heap_size! {
    str {}
    u8 {}
    i64 {}
    isize {}
    usize {}
    f32 {}
    bool {}
    DType {}
    Layout { shape, strides }
}

/// What glibc's `malloc` takes for a block of `bytes`. Other allocators take about the same.
pub(crate) fn allocation(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { (bytes + 8).next_multiple_of(16).max(32) }
}

impl<T: ?Sized> HeapSize for &T {}

impl<T: HeapSize> HeapSize for [T] {
    fn heap_bytes(&self) -> usize {
        self.iter().map(T::heap_bytes).sum()
    }
}

impl<T: HeapSize> HeapSize for Vec<T> {
    fn heap_bytes(&self) -> usize {
        allocation(self.capacity() * size_of::<T>()) + self[..].heap_bytes()
    }
}

impl HeapSize for String {
    fn heap_bytes(&self) -> usize {
        allocation(self.capacity())
    }
}

impl<T: HeapSize + ?Sized> HeapSize for Box<T> {
    fn heap_bytes(&self) -> usize {
        allocation(size_of_val(&**self)) + T::heap_bytes(self)
    }
}

/// Each owner counts its share.
impl<T: HeapSize + ?Sized> HeapSize for Arc<T> {
    fn heap_bytes(&self) -> usize {
        (allocation(16 + size_of_val(&**self)) + T::heap_bytes(self)).div_ceil(Arc::strong_count(self))
    }
}

impl<T: HeapSize> HeapSize for Option<T> {
    fn heap_bytes(&self) -> usize {
        self.as_ref().map_or(0, T::heap_bytes)
    }
}

impl<T: HeapSize> HeapSize for Result<T, Error> {
    fn heap_bytes(&self) -> usize {
        self.as_ref().map_or_else(Error::heap_bytes, T::heap_bytes)
    }
}

impl HeapSize for Error {
    fn heap_bytes(&self) -> usize {
        allocation(2 * self.message().len())
    }
}

impl<A: HeapSize, B: HeapSize> HeapSize for (A, B) {
    fn heap_bytes(&self) -> usize {
        self.0.heap_bytes() + self.1.heap_bytes()
    }
}

impl<K: HeapSize, V: HeapSize> HeapSize for HashMap<K, V> {
    fn heap_bytes(&self) -> usize {
        // The table has a power of two of slots, an eighth of them free, and a control byte for each.
        let slots = (self.capacity() + 1).next_power_of_two();
        let table = if self.capacity() == 0 { 0 } else { allocation(slots * (size_of::<(K, V)>() + 1) + 16) };
        table + self.iter().map(|(key, value)| key.heap_bytes() + value.heap_bytes()).sum::<usize>()
    }
}

impl<K: HeapSize, V: HeapSize> HeapSize for BTreeMap<K, V> {
    fn heap_bytes(&self) -> usize {
        // A node has room for 11 entries, and holds at least 5.
        let nodes = self.len().div_ceil(5) * allocation(32 + 11 * size_of::<(K, V)>());
        nodes + self.iter().map(|(key, value)| key.heap_bytes() + value.heap_bytes()).sum::<usize>()
    }
}

/// The constants that parsers make are a view of a file, or of a small array.
impl HeapSize for Constant {
    fn heap_bytes(&self) -> usize {
        const RECIPE_BYTES: usize = 256;
        let axes = allocation(size_of_val(&self.ty().shape[..]));
        let array = || allocation(16 + size_of::<Array>()) + axes + allocation(self.ty().bytes());
        RECIPE_BYTES + 3 * axes + if self.reads_storage() { 0 } else { array() }
    }
}
