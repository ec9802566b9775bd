//! The pointers that C passes in, each wrapped in a type that says what it points to.
//!
//! Rust code has no way to make a non-null one. So each comes from C, and the header requires it to be null or to stay
//! valid until the call returns. The `unsafe` blocks below rely on that, and check everything else that can be checked.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{ptr, slice};

use lowtide_error::{Result, ensure, error};

/// The longest array. It is more than any call needs, and less than any negative number that was converted to `size_t`.
const MAX_ITEMS: usize = 1 << 16;

/// No struct will ever grow this large, so a larger `struct_size` means that the field was never set.
const MAX_STRUCT_BYTES: usize = 4096;

pub(crate) fn check_pointer<T>(pointer: *const T, what: &str) -> Result<()> {
    ensure!(!pointer.is_null(), Input, "{what} is a null pointer");
    ensure!(pointer.is_aligned(), Input, "{what} is a misaligned pointer");
    Ok(())
}

pub(crate) fn size(value: i64, what: &str) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(Input, "{what} must not be negative, but is {value}"))
}

/// A string that ends in a zero byte. C sees a `const char *`.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    fn bytes(&self, what: &str) -> Result<&[u8]> {
        check_pointer(self.0, what)?;
        // SAFETY: the pointer is not null, and the header requires a string to end in a zero byte and to last for the
        // call.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub(crate) fn get(&self, what: &str) -> Result<&str> {
        str::from_utf8(self.bytes(what)?).map_err(|cause| error!(Input, "{what} is not UTF-8: {cause}"))
    }

    pub(crate) fn optional(&self, what: &str) -> Result<Option<&str>> {
        (!self.0.is_null()).then(|| self.get(what)).transpose()
    }

    /// Reads a path, which need not be UTF-8.
    pub(crate) fn path(&self, what: &str) -> Result<&Path> {
        self.bytes(what).map(|bytes| Path::new(OsStr::from_bytes(bytes)))
    }
}

/// An array whose length is passed beside it. C sees a `const T *`.
#[repr(transparent)]
pub struct Items<T>(*const T);

impl<T> Items<T> {
    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Borrows the items. `count` must be the length that C gave for this array.
    pub(crate) fn get(&self, count: usize, what: &str) -> Result<&[T]> {
        if count == 0 {
            return Ok(&[]);
        }
        ensure!(count <= MAX_ITEMS, Input, "{what} has {} items; it may have 0 to {MAX_ITEMS}", count as isize);
        check_pointer(self.0, what)?;
        // SAFETY: the pointer is aligned and not null, and the header requires `count` items to be there for the whole
        // call.
        Ok(unsafe { slice::from_raw_parts(self.0, count) })
    }
}

/// A struct that C fills, and that later releases may lengthen.
///
/// # Safety
/// The type must be `repr(C)`, must start with its size as a `usize`, and must be valid whatever its bytes are.
pub(crate) unsafe trait Extensible {
    /// Its size in the first release that had it.
    const FIRST_SIZE: usize;
}

/// An [`Extensible`] struct from a program whose header may be older or newer than this library. C sees a `const T *`.
#[repr(transparent)]
pub struct Versioned<T>(*const T);

impl<T> Versioned<T> {
    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Copies the struct, with zeros for the fields that C's version lacks. A null pointer gives all zeros.
    pub(crate) fn read(&self, what: &str) -> Result<T>
    where
        T: Extensible,
    {
        // SAFETY: `Extensible` guarantees that any bytes are a valid `T`.
        let mut copy: T = unsafe { std::mem::zeroed() };
        if self.is_null() {
            return Ok(copy);
        }
        check_pointer(self.0, what)?;
        // SAFETY: the pointer is aligned and not null, and every version of an `Extensible` struct starts with its
        // size.
        let size = unsafe { self.0.cast::<usize>().read() };
        ensure!(
            (T::FIRST_SIZE..=MAX_STRUCT_BYTES).contains(&size),
            Input,
            "{what} has a struct_size of {size}. Set it to sizeof({what})"
        );
        // SAFETY: the header requires `struct_size` to be the struct's true size. No struct has padding, which
        // tests/run.sh checks, so all of its bytes are initialised.
        let bytes = unsafe { slice::from_raw_parts(self.0.cast::<u8>(), size) };
        let (known, unknown) = bytes.split_at(size.min(size_of::<T>()));
        ensure!(
            unknown.iter().all(|&byte| byte == 0),
            Unsupported,
            "{what} sets a field that lowtide {} lacks. Install the version whose header the program was built with",
            env!("CARGO_PKG_VERSION")
        );
        // SAFETY: `known` was cut to the size of a `T` above, and `Extensible` guarantees that any bytes are a valid
        // one.
        unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut copy).cast(), known.len()) };
        Ok(copy)
    }
}

/// The place for a function's result. C sees a `T *`.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Default> Out<T> {
    /// Stores what `make` returns, or zero if it fails. The write comes last, because the same place may hold an
    /// argument.
    pub(crate) fn fill(self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        check_pointer(self.0, "the place for the result")?;
        let (value, outcome) = make().map_or_else(|error| (T::default(), Err(error)), |value| (value, Ok(())));
        // SAFETY: the pointer is aligned and not null, and the header requires it to point to a `T` that may be
        // written.
        unsafe { self.0.write(value) };
        outcome
    }
}

/// Host memory to write, whose length is passed beside it. C sees a `void *`.
#[repr(transparent)]
pub struct Buffer(*mut u8);

impl Buffer {
    /// Copies `bytes` into the buffer. `capacity` must be the length that C gave for it.
    pub(crate) fn write(self, capacity: usize, bytes: &[u8]) -> Result<()> {
        let needed = bytes.len();
        ensure!(capacity == needed, Input, "the tensor has {needed} bytes, but the buffer has {}", capacity as isize);
        if needed > 0 {
            check_pointer(self.0, "the buffer")?;
            // SAFETY: the header requires the buffer to have `capacity` bytes, which equals `needed`. `ptr::copy`
            // allows the two to overlap.
            unsafe { ptr::copy(bytes.as_ptr(), self.0, needed) };
        }
        Ok(())
    }
}
