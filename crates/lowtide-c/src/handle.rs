//! What the library hands to C, and takes back to free.
//!
//! As in [`pointer`](crate::pointer), one that comes from C is null or was made here and not yet freed.

use std::any::Any;
use std::ffi::c_char;
use std::ptr;
use std::sync::Arc;

use lowtide_error::Result;

use crate::pointer::check_pointer;

/// `T *`, one counted reference to an opaque object.
#[repr(transparent)]
pub struct Handle<T>(*const T);

/// `const T *`, a [`Handle`] that stays the caller's.
#[repr(transparent)]
pub struct Lent<T>(Handle<T>);

impl<T> Handle<T> {
    pub(crate) fn new(object: impl Into<Arc<T>>) -> Self {
        Self(Arc::into_raw(object.into()))
    }

    pub(crate) fn get(&self, what: &str) -> Result<&T> {
        check_pointer(self.0, what)?;
        // SAFETY: the caller's reference keeps the object alive during the call.
        Ok(unsafe { &*self.0 })
    }

    pub(crate) fn share(&self, what: &str) -> Result<Arc<T>> {
        check_pointer(self.0, what)?;
        // SAFETY: it came from `Arc::into_raw`, and the new `Arc` has a count of its own.
        unsafe {
            Arc::increment_strong_count(self.0);
            Ok(Arc::from_raw(self.0))
        }
    }

    /// Only for a function that C calls to give up its reference.
    pub(crate) fn free(self) {
        if !self.0.is_null() {
            // SAFETY: it came from `Arc::into_raw`, and the caller gives up its count.
            drop(unsafe { Arc::from_raw(self.0) });
        }
    }
}

impl<T> Default for Handle<T> {
    fn default() -> Self {
        Self(ptr::null())
    }
}

impl<T> std::ops::Deref for Lent<T> {
    type Target = Handle<T>;

    fn deref(&self) -> &Handle<T> {
        &self.0
    }
}

/// `T *`, a struct that C reads, allocated together with all that its fields point to.
#[repr(transparent)]
pub struct Record<T>(*mut Allocation<T>);

#[repr(C)]
struct Allocation<T> {
    fields: T,
    parts: Parts,
}

impl<T> Record<T> {
    pub(crate) fn new(make: impl FnOnce(&mut Parts) -> T) -> Self {
        let mut parts = Parts(Vec::new());
        Self(Box::into_raw(Box::new(Allocation { fields: make(&mut parts), parts })))
    }

    pub(crate) fn free(self) {
        if !self.0.is_null() {
            // SAFETY: it came from `Box::into_raw`, and the caller gives it up.
            drop(unsafe { Box::from_raw(self.0) });
        }
    }
}

impl<T> Default for Record<T> {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

/// Owns what a [`Record`] points to.
pub(crate) struct Parts(Vec<Box<dyn Any>>);

impl Parts {
    pub(crate) fn array<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        let first = items.as_ptr();
        self.0.push(Box::new(items));
        first
    }

    /// Pointers to each of `items`, so that a struct in a list can grow without moving the next.
    pub(crate) fn list<I, T: 'static>(&mut self, items: &[I], make: fn(&I, &mut Self) -> T) -> *const *const T {
        let structs = items.iter().map(|item| make(item, self)).collect();
        self.pointers(structs)
    }

    pub(crate) fn pointers<T: 'static>(&mut self, structs: Vec<T>) -> *const *const T {
        let (count, first) = (structs.len(), self.array(structs));
        self.array((0..count).map(|index| first.wrapping_add(index)).collect())
    }

    pub(crate) fn text(&mut self, text: &str) -> *const c_char {
        self.array(terminated(&text.replace('\0', "\\0"))).cast()
    }

    pub(crate) fn texts(&mut self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> *const *const c_char {
        let pointers = texts.into_iter().map(|text| self.text(text.as_ref())).collect();
        self.array(pointers)
    }

    pub(crate) fn shared<T: 'static>(&mut self, object: Arc<T>) -> *const T {
        let pointer = Arc::as_ptr(&object);
        self.0.push(Box::new(object));
        pointer
    }
}

/// The bytes of a C string.
pub(crate) fn terminated(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}
