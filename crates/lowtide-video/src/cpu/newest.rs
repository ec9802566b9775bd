//! A view of the picture that libavcodec's H.264 decoder worked on last.
//!
//! The decoder marks a picture as damaged when it decodes it, but gives it out only after the B-frames that depend on
//! it. Its callback for buffers is the one place that shows a picture before then.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::library::{Frame, Library};

/// `get_buffer2` is among so many words of `AVCodecContext`, which is longer, in every known version.
const SEARCHED_WORDS: usize = 96;
/// `AV_GET_BUFFER_FLAG_REF`. The buffer for a picture's copy with film grain lacks it.
const IS_KEPT: c_int = 1;

/// The start of `AVCodecContext`.
#[repr(C)]
struct Context {
    others: [usize; 6],
    opaque: *const NewestPicture,
}

pub(super) struct NewestPicture {
    library: &'static Library,
    frame: Cell<*mut Frame>,
}

impl NewestPicture {
    /// `None` with a later FFmpeg, whose decoder may keep its pictures differently.
    ///
    /// # Safety
    /// `context` is the library's, for H.264 on one thread, and is not open yet. It is not used once the result is
    /// dropped, nor the result once it is freed.
    pub unsafe fn watch(library: &'static Library, context: *mut c_void) -> Option<Box<Self>> {
        if !library.is_known_version {
            return None;
        }
        let (words, default) = (context.cast::<usize>(), library.avcodec_default_get_buffer2 as usize);
        let this = Box::new(Self { library, frame: Cell::new(null_mut()) });
        // SAFETY: the words are inside the context. The callback's place differs between versions, and is the one that
        // holds its default. Both it and `opaque` are the user's to set.
        unsafe {
            let callback = (0..SEARCHED_WORDS).map(|at| words.add(at)).find(|word| word.read() == default)?;
            callback.cast::<unsafe extern "C" fn(_, _, _) -> _>().write(get_buffer);
            (*context.cast::<Context>()).opaque = &raw const *this;
        }
        Some(this)
    }

    pub fn is_damaged(&self) -> bool {
        let (frame, offset) = (self.frame.get(), self.library.offsets.decode_error_flags);
        // SAFETY: the decoder's frames are a fixed array that it empties and reuses, and frees only with its context.
        !frame.is_null() && unsafe { frame.byte_add(offset).cast::<c_int>().read() } != 0
    }
}

unsafe extern "C" fn get_buffer(context: *mut c_void, frame: *mut Frame, flags: c_int) -> c_int {
    // SAFETY: `watch` set `opaque` together with this callback, and the arguments are passed on as they came.
    unsafe {
        let this = &*(*context.cast::<Context>()).opaque;
        if flags & IS_KEPT != 0 {
            this.frame.set(frame);
        }
        (this.library.avcodec_default_get_buffer2)(context, frame, flags)
    }
}
