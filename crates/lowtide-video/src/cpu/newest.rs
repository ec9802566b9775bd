//! Tells whether the picture that libavcodec worked on last is damaged, before that picture is given out.
//!
//! The decoder gives a picture out only after the B-frames that depend on it. Its callback for buffers is the one place
//! that shows a picture before then. H.264's decoder flags the picture itself, and H.265's gets [marks](super::marks).

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use lowtide_error::{Result, ensure, error};

use super::library::{Frame, Library};
use super::marks::Luma;
use crate::{Codec, Format};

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
    format: Format,
    /// H.264's own frame.
    flagged: Cell<*mut Frame>,
    /// A further reference to H.265's picture while it is decoded, and otherwise an empty frame.
    marked: *mut Frame,
}

impl NewestPicture {
    /// # Safety
    /// The library is of a known version, since a later decoder may keep its pictures differently.
    /// `context` is the library's, for `format`'s codec on one thread, and is not open yet. It is not used once the
    /// result is dropped, and the result is only dropped once it is freed.
    pub unsafe fn watch(library: &'static Library, context: *mut c_void, format: &Format) -> Result<Box<Self>> {
        let (words, default) = (context.cast::<usize>(), library.avcodec_default_get_buffer2 as usize);
        // SAFETY: allocating has no preconditions.
        let marked = unsafe { (library.av_frame_alloc)() };
        ensure!(!marked.is_null(), MemoryLimit, "the system refused memory to the decoder");
        let this = Box::new(Self { library, format: *format, flagged: Cell::new(null_mut()), marked });
        // SAFETY: the words are inside the context. The callback's place differs between versions, and is the one that
        // holds its default. Both it and `opaque` are the user's to set.
        unsafe {
            let callback = (0..SEARCHED_WORDS).map(|at| words.add(at)).find(|word| word.read() == default);
            let callback = callback.ok_or_else(|| error!(Feed, "this libavcodec is unknown. Install FFmpeg 4 to 8"))?;
            callback.cast::<unsafe extern "C" fn(_, _, _) -> _>().write(get_buffer);
            (*context.cast::<Context>()).opaque = &raw const *this;
        }
        Ok(this)
    }

    /// Called after each unit has been decoded.
    pub fn take_damage(&self) -> bool {
        let (flagged, offset) = (self.flagged.get(), self.library.offsets.decode_error_flags);
        // SAFETY: H.264's frames are a fixed array that the decoder empties and reuses, and frees only with its context.
        // The decoder is not running, so nothing else touches the marked picture.
        unsafe {
            let has_mark = self.marked_luma().is_some_and(|luma| luma.has_mark());
            (self.library.av_frame_unref)(self.marked);
            has_mark || (!flagged.is_null() && flagged.byte_add(offset).cast::<c_int>().read() != 0)
        }
    }

    /// `None` if there is no picture, or it is smaller than its parameter sets announced.
    ///
    /// # Safety
    /// Nothing else reads or writes the picture while the result lives.
    unsafe fn marked_luma(&self) -> Option<Luma<'_>> {
        // SAFETY: the frame is allocated until `self` is dropped.
        let (frame, format) = (unsafe { &*self.marked }, &self.format);
        let row = format.coded_width * usize::from(format.bit_depth).div_ceil(8);
        let stride = usize::try_from(frame.strides[0]).ok().filter(|&stride| stride >= row)?;
        let is_whole = !frame.planes[0].is_null() && usize::try_from(frame.height).ok()? >= format.coded_height;
        let len = (format.coded_height - 1) * stride + row;
        // SAFETY: the plane has `height` rows of `stride` bytes, and the frame's reference keeps it alive.
        let bytes = is_whole.then(|| unsafe { std::slice::from_raw_parts_mut(frame.planes[0].cast_mut(), len) })?;
        Some(Luma { bytes, stride, format })
    }
}

impl Drop for NewestPicture {
    fn drop(&mut self) {
        // SAFETY: the frame is the library's, and is freed only here.
        unsafe { (self.library.av_frame_free)(&mut self.marked) };
    }
}

unsafe extern "C" fn get_buffer(context: *mut c_void, frame: *mut Frame, flags: c_int) -> c_int {
    // SAFETY: `watch` set `opaque` together with this callback, and the arguments are passed on as they came. The new
    // picture is not yet in use, and the marked frame is empty when it takes a reference.
    unsafe {
        let this = &*(*context.cast::<Context>()).opaque;
        let mut code = (this.library.avcodec_default_get_buffer2)(context, frame, flags);
        match this.format.codec {
            _ if code < 0 || flags & IS_KEPT == 0 => {}
            Codec::H264 => this.flagged.set(frame),
            // A unit's own picture is asked for first. Any further ones stand in for references that are missing.
            Codec::H265 if (*this.marked).planes[0].is_null() => {
                code = (this.library.av_frame_ref)(this.marked, frame);
                this.marked_luma().iter_mut().for_each(Luma::mark);
            }
            Codec::H265 => {}
        }
        code
    }
}
