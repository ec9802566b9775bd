//! Pages taken straight from the kernel. Unlike `malloc`, it gives them back the moment that they are dropped.

use std::io;
use std::ops::Range;
use std::ptr::NonNull;

/// The size of a transparent huge page.
pub const HUGE_PAGE: usize = 2 << 20;

/// The size of an ordinary page.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// Private memory, page-aligned and zero at first. A page becomes resident when it is first written.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping owns its bytes as a `Vec<u8>` does.
unsafe impl Send for Mapping {}
// SAFETY: as above; shared references only read.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes. A length of zero maps nothing.
    pub fn new(len: usize) -> io::Result<Self> {
        if len == 0 {
            return Ok(Self::default());
        }
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: an anonymous mapping at an address of the kernel's choice touches no existing memory.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0) };
        match NonNull::new(start.cast()) {
            Some(pointer) if start != libc::MAP_FAILED => Ok(Self { start: pointer, len }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Maps memory that will be used whole, where huge pages save page faults and address translation.
    pub fn with_huge_pages(len: usize) -> io::Result<Self> {
        let mapping = Self::new(len)?;
        #[cfg(target_os = "linux")]
        if len >= HUGE_PAGE {
            mapping.advise(libc::MADV_HUGEPAGE);
        }
        Ok(mapping)
    }

    /// Changes the size of a mapping [with huge pages](Self::with_huge_pages), which may move. All but a small one keeps
    /// its pages.
    pub fn resize(&mut self, len: usize) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if self.len >= HUGE_PAGE && len > 0 {
            // SAFETY: the range is this mapping, which is borrowed exclusively, and is left as it was on failure.
            let start = unsafe { libc::mremap(self.start.as_ptr().cast(), self.len, len, libc::MREMAP_MAYMOVE) };
            self.start = NonNull::new(start.cast())
                .filter(|_| start != libc::MAP_FAILED)
                .ok_or_else(io::Error::last_os_error)?;
            self.len = len;
            return Ok(());
        }
        *self = Self::with_huge_pages(len)?;
        Ok(())
    }

    /// Stops the kernel from backing the mapping with further huge pages. Where little of it is touched, a system that
    /// always uses them would waste megabytes.
    pub fn forbid_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        self.advise(libc::MADV_NOHUGEPAGE);
    }

    #[cfg(target_os = "linux")]
    fn advise(&self, page_size_hint: libc::c_int) {
        // SAFETY: the range is this mapping, and the advice changes no contents. It is only a hint, so may fail.
        unsafe { libc::madvise(self.start.as_ptr().cast(), self.len, page_size_hint) };
    }

    /// The start of the mapping. It is valid for reads and writes while the mapping lives and no slice of it is in use.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Returns the whole pages within `range` to the system. What they then hold is unspecified.
    pub fn discard(&mut self, range: Range<usize>) {
        let page = page_size();
        let (start, end) = (range.start.next_multiple_of(page), range.end.min(self.len) / page * page);
        if start < end {
            // SAFETY: the pages lie inside this mapping, which is borrowed exclusively, and they stay mapped.
            unsafe { libc::madvise(self.start.as_ptr().add(start).cast(), end - start, libc::MADV_DONTNEED) };
        }
    }
}

impl Default for Mapping {
    fn default() -> Self {
        #[repr(align(4096))]
        struct Page;
        Self { start: NonNull::<Page>::dangling().cast(), len: 0 }
    }
}

impl std::ops::Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `len` initialised bytes are mapped at `start` until drop.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl std::ops::DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: this is the range that `new` mapped, and no borrow of it remains.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
