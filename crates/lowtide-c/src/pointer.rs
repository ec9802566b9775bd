//! The pointers that C passes in.
//!
//! Rust code has no way to make a non-null one, so each holds what the header asks of the caller: it is null, or valid
//! until the call returns. All that can be checked beyond that is checked here.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{ptr, slice};

use lowtide_error::{Result, ensure, error};

/// More than any call needs, and less than any negative number that was converted to `size_t`.
const MAX_ITEMS: usize = 1 << 16;

/// No struct will grow this large, so such a size was never set.
const MAX_STRUCT_BYTES: usize = 4096;

pub(crate) fn check_pointer<T>(pointer: *const T, what: &str) -> Result<()> {
    ensure!(!pointer.is_null(), Input, "{what} is a null pointer");
    ensure!(pointer.is_aligned(), Input, "{what} is a misaligned pointer");
    Ok(())
}

pub(crate) fn size(value: i64, what: &str) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(Input, "{what} must not be negative, but is {value}"))
}

/// `const char *`.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    fn bytes(&self, what: &str) -> Result<&[u8]> {
        check_pointer(self.0, what)?;
        // SAFETY: a non-null `Text` is a C string that lasts for the call.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub(crate) fn get(&self, what: &str) -> Result<&str> {
        str::from_utf8(self.bytes(what)?).map_err(|cause| error!(Input, "{what} is not UTF-8: {cause}"))
    }

    pub(crate) fn optional(&self, what: &str) -> Result<Option<&str>> {
        (!self.0.is_null()).then(|| self.get(what)).transpose()
    }

    /// A file's name may be any bytes.
    pub(crate) fn path(&self, what: &str) -> Result<&Path> {
        self.bytes(what).map(|bytes| Path::new(OsStr::from_bytes(bytes)))
    }
}

/// `const T *`, an array whose length is passed beside it.
#[repr(transparent)]
pub struct Items<T>(*const T);

impl<T> Items<T> {
    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// `count` is the length that the caller gave for this array.
    pub(crate) fn get(&self, count: usize, what: &str) -> Result<&[T]> {
        if count == 0 {
            return Ok(&[]);
        }
        ensure!(count <= MAX_ITEMS, Input, "{what} has {} items; it may have 0 to {MAX_ITEMS}", count as isize);
        check_pointer(self.0, what)?;
        // SAFETY: the caller says that `count` items are there, and they last for the call.
        Ok(unsafe { slice::from_raw_parts(self.0, count) })
    }
}

/// A struct that the caller fills, and that later releases may lengthen.
///
/// # Safety
/// It is `repr(C)`, starts with its size as a `usize`, and is valid whatever its bytes are.
pub(crate) unsafe trait Extensible {
    /// Its size in the first release that had it.
    const FIRST_SIZE: usize;
}

/// `const T *`, from a caller whose header may be older or newer than this library.
#[repr(transparent)]
pub struct Versioned<T>(*const T);

impl<T> Versioned<T> {
    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// A copy, with zeros for the fields that the caller lacks. A null pointer lacks them all.
    pub(crate) fn read(&self, what: &str) -> Result<T>
    where
        T: Extensible,
    {
        // SAFETY: any bytes are a valid `T`.
        let mut copy: T = unsafe { std::mem::zeroed() };
        if self.is_null() {
            return Ok(copy);
        }
        check_pointer(self.0, what)?;
        // SAFETY: every version of the struct starts with its size.
        let size = unsafe { self.0.cast::<usize>().read() };
        ensure!(
            (T::FIRST_SIZE..=MAX_STRUCT_BYTES).contains(&size),
            Input,
            "{what} has a struct_size of {size}. Set it to sizeof({what})"
        );
        // SAFETY: the caller's struct has `size` bytes, and none of them is padding.
        let bytes = unsafe { slice::from_raw_parts(self.0.cast::<u8>(), size) };
        let (known, unknown) = bytes.split_at(size.min(size_of::<T>()));
        ensure!(
            unknown.iter().all(|&byte| byte == 0),
            Unsupported,
            "{what} sets a field that lowtide {} lacks. Install the version whose header the program was built with",
            env!("CARGO_PKG_VERSION")
        );
        // SAFETY: `known` is no longer than a `T`, and any bytes are a valid one.
        unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut copy).cast(), known.len()) };
        Ok(copy)
    }
}

/// `T *`, the place for a function's result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Default> Out<T> {
    /// Stores what `make` gives, or zero if it fails. It writes last, since the place may also hold an argument.
    pub(crate) fn fill(self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        check_pointer(self.0, "the place for the result")?;
        let (value, outcome) = make().map_or_else(|error| (T::default(), Err(error)), |value| (value, Ok(())));
        // SAFETY: a non-null `Out` may be written.
        unsafe { self.0.write(value) };
        outcome
    }
}

/// `void *`, host memory to write whose length is passed beside it.
#[repr(transparent)]
pub struct Buffer(*mut u8);

impl Buffer {
    /// `capacity` is the length that the caller gave for this buffer.
    pub(crate) fn write(self, capacity: usize, bytes: &[u8]) -> Result<()> {
        let needed = bytes.len();
        ensure!(capacity == needed, Input, "the tensor has {needed} bytes, but the buffer has {}", capacity as isize);
        if needed > 0 {
            check_pointer(self.0, "the buffer")?;
            // SAFETY: the caller says that the buffer has this length.
            unsafe { ptr::copy(bytes.as_ptr(), self.0, needed) };
        }
        Ok(())
    }
}
