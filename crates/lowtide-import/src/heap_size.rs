//! Measures the heap memory of a parsed program, which the runtime charges to the ledger while the model is open.
//!
//! Parsers charge the budget an estimate before they allocate, and then drop much of what they read. So the memory that
//! remains is measured again at the end. Most of it is short names, where the allocator's header and rounding take more
//! than the text. The crates that derive heap sizes ignore that overhead, which is why this is done by hand.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use lowtide_error::Error;
use lowtide_ir::{Array, Constant, DType, Layout};

/// A value that can report how much heap memory it owns.
pub(crate) trait HeapSize {
    /// The bytes that the value owns on the heap, not counting `size_of` the value itself.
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

/// The memory that glibc's `malloc` uses for a request of `bytes`. Other allocators use about the same.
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

/// A shared value is divided evenly among its owners, so that it counts once in all.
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
        // The number of slots is a power of two. An eighth of them stay free, and each has a control byte.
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

/// A constant that a parser made is either a view of a file or a small array.
impl HeapSize for Constant {
    fn heap_bytes(&self) -> usize {
        const RECIPE_BYTES: usize = 256;
        let axes = allocation(size_of_val(&self.ty().shape[..]));
        let array = || allocation(16 + size_of::<Array>()) + axes + allocation(self.ty().bytes());
        RECIPE_BYTES + 3 * axes + if self.reads_storage() { 0 } else { array() }
    }
}
