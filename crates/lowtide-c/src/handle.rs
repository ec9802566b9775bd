//! The pointers that the library gives to C, and that C gives back to be freed.
//!
//! A [`Handle`] is a counted reference to an opaque object. A [`Record`] is a struct whose fields C reads. The header
//! requires that any such pointer which comes from C is null, or was made here and has not been freed. The `unsafe`
//! blocks below rely on that.

use std::any::Any;
use std::ffi::c_char;
use std::ptr;
use std::sync::Arc;

use lowtide_error::Result;

use crate::pointer::check_pointer;

/// One counted reference to an opaque object. C sees a `T *`.
#[repr(transparent)]
pub struct Handle<T>(*const T);

/// A [`Handle`] that the function only borrows. C sees a `const T *`.
#[repr(transparent)]
pub struct Lent<T>(Handle<T>);

impl<T> Handle<T> {
    pub(crate) fn new(object: impl Into<Arc<T>>) -> Self {
        Self(Arc::into_raw(object.into()))
    }

    /// Borrows the object. `what` names it in the error for a bad pointer.
    pub(crate) fn get(&self, what: &str) -> Result<&T> {
        check_pointer(self.0, what)?;
        // SAFETY: the pointer is not null, so it is a live `Arc`, and C may not free its reference during the call.
        Ok(unsafe { &*self.0 })
    }

    /// Takes a new reference to the object.
    pub(crate) fn share(&self, what: &str) -> Result<Arc<T>> {
        check_pointer(self.0, what)?;
        // SAFETY: the pointer came from `Arc::into_raw` in `new`, and C's reference keeps it alive. The increment pays
        // for the `Arc` that is returned.
        unsafe {
            Arc::increment_strong_count(self.0);
            Ok(Arc::from_raw(self.0))
        }
    }

    /// Drops C's reference. Only an exported `_free` function may call this.
    pub(crate) fn free(self) {
        if !self.0.is_null() {
            // SAFETY: the pointer came from `Arc::into_raw` in `new`, and the header forbids C to use this reference
            // again.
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

/// A struct that C reads, allocated together with everything that its fields point to. C sees a `T *`.
#[repr(transparent)]
pub struct Record<T>(*mut Allocation<T>);

/// The fields come first, so a pointer to the allocation is also a pointer to them.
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
            // SAFETY: the pointer came from `Box::into_raw` in `new`, and the header forbids C to use it again.
            drop(unsafe { Box::from_raw(self.0) });
        }
    }
}

impl<T> Default for Record<T> {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

/// Owns everything that a [`Record`] points to. Each method stores something and returns the pointer for C.
pub(crate) struct Parts(Vec<Box<dyn Any>>);

impl Parts {
    pub(crate) fn array<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        let first = items.as_ptr();
        self.0.push(Box::new(items));
        first
    }

    /// Converts each item, and returns an array of pointers to the results. Unlike an array of structs, that stays
    /// compatible when a later release lengthens the struct.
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

/// Returns the text with a zero byte after it.
pub(crate) fn terminated(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}
