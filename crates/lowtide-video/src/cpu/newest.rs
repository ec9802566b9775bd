//! Tells whether the picture that libavcodec has just decoded is damaged, before the decoder outputs it.
//!
//! The decoder outputs a picture only after the B-frames that depend on it, which is too late to withhold them. The
//! `get_buffer2` callback is the only place where the picture is visible earlier, so this module hooks it. The H.264
//! decoder sets an error flag on the picture. The H.265 decoder does not, so its pictures get [marks](super::marks).

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use lowtide_error::{Result, ensure, error};

use super::library::{Frame, Library};
use super::marks::Luma;
use crate::format::{Codec, Format};

/// In every known version, `get_buffer2` is within this many words of the start of `AVCodecContext`, and the structure
/// is longer than that.
const SEARCHED_WORDS: usize = 96;
/// `AV_GET_BUFFER_FLAG_REF`. It tells a decoded picture's buffer from that of its copy with film grain, which lacks it.
const IS_KEPT: c_int = 1;

/// The first fields of `AVCodecContext`, up to the user's `opaque` pointer.
#[repr(C)]
struct Context {
    others: [usize; 6],
    opaque: *const NewestPicture,
}

pub(super) struct NewestPicture {
    library: &'static Library,
    format: Format,
    /// For H.264, the decoder's own frame for the newest picture, in which it sets the error flags.
    flagged: Cell<*mut Frame>,
    /// For H.265, an extra reference to the picture while it is being decoded. At other times the frame is empty.
    marked: *mut Frame,
}

impl NewestPicture {
    /// Installs the buffer callback in `context`.
    ///
    /// # Safety
    ///
    /// The library must be of a known version, because a later decoder may store its pictures differently. `context`
    /// must come from that library, be for `format`'s codec, have one thread, and not be open yet. The result must
    /// outlive the context, and `take_damage` must not be called once the context is freed.
    pub unsafe fn watch(library: &'static Library, context: *mut c_void, format: &Format) -> Result<Box<Self>> {
        let (words, default) = (context.cast::<usize>(), library.avcodec_default_get_buffer2 as usize);
        // SAFETY: `av_frame_alloc` takes no arguments, and its result is checked for null.
        let marked = unsafe { (library.av_frame_alloc)() };
        ensure!(!marked.is_null(), MemoryLimit, "the system refused memory to the decoder");
        let this = Box::new(Self { library, format: *format, flagged: Cell::new(null_mut()), marked });
        // SAFETY: the caller guarantees a known version, so all the searched words are inside the context. The
        // callback's position differs between versions, and is found as the word that holds its default value. FFmpeg
        // lets the user set both it and `opaque`. The box keeps `this` at a fixed address.
        unsafe {
            let callback = (0..SEARCHED_WORDS).map(|at| words.add(at)).find(|word| word.read() == default);
            let callback = callback.ok_or_else(|| error!(Feed, "this libavcodec is unknown. Install FFmpeg 4 to 8"))?;
            callback.cast::<unsafe extern "C" fn(_, _, _) -> _>().write(get_buffer);
            (*context.cast::<Context>()).opaque = &raw const *this;
        }
        Ok(this)
    }

    /// Whether the picture that was just decoded is damaged. It must be called after every access unit.
    pub fn take_damage(&self) -> bool {
        let (flagged, offset) = (self.flagged.get(), self.library.offsets.decode_error_flags);
        // SAFETY: `flagged` points into the H.264 decoder's fixed array of frames, which is freed only with the
        // context, and the caller of `watch` keeps that alive. The decoder has no threads and is not running, so
        // nothing else touches the marked picture.
        unsafe {
            let has_mark = self.marked_luma().is_some_and(|luma| luma.has_mark());
            (self.library.av_frame_unref)(self.marked);
            has_mark || (!flagged.is_null() && flagged.byte_add(offset).cast::<c_int>().read() != 0)
        }
    }

    /// Returns the marked picture's luma, or `None` if there is no picture or it is smaller than its parameter sets
    /// say.
    ///
    /// # Safety
    ///
    /// Nothing else may read or write the picture while the result lives.
    unsafe fn marked_luma(&self) -> Option<Luma<'_>> {
        // SAFETY: `watch` allocated the frame, and only `drop` frees it.
        let (frame, format) = (unsafe { &*self.marked }, &self.format);
        let row = format.coded_width * usize::from(format.bit_depth).div_ceil(8);
        let stride = usize::try_from(frame.strides[0]).ok().filter(|&stride| stride >= row)?;
        let is_whole = !frame.planes[0].is_null() && usize::try_from(frame.height).ok()? >= format.coded_height;
        let len = (format.coded_height - 1) * stride + row;
        // SAFETY: the checks above show that the plane has at least `len` bytes. The frame's reference keeps it alive,
        // and the caller guarantees exclusive access.
        let bytes = is_whole.then(|| unsafe { std::slice::from_raw_parts_mut(frame.planes[0].cast_mut(), len) })?;
        Some(Luma { bytes, stride, format })
    }
}

impl Drop for NewestPicture {
    fn drop(&mut self) {
        // SAFETY: `watch` allocated the frame with `av_frame_alloc`, and only this frees it.
        unsafe { (self.library.av_frame_free)(&mut self.marked) };
    }
}

/// The `get_buffer2` callback. It allocates as usual, and then records or marks the new picture.
///
/// # Safety
///
/// Only libavcodec may call it, with a context that [`NewestPicture::watch`] has set up.
unsafe extern "C" fn get_buffer(context: *mut c_void, frame: *mut Frame, flags: c_int) -> c_int {
    // SAFETY: `watch` set `opaque` together with this callback, and its caller keeps the target alive. libavcodec's
    // arguments go unchanged to its default callback. The decoder has not started on the new picture, so marking has
    // exclusive access. `av_frame_ref` needs an empty destination, which the match guard checks.
    unsafe {
        let this = &*(*context.cast::<Context>()).opaque;
        let mut code = (this.library.avcodec_default_get_buffer2)(context, frame, flags);
        match this.format.codec {
            _ if code < 0 || flags & IS_KEPT == 0 => {}
            Codec::H264 => this.flagged.set(frame),
            // The access unit's own picture is allocated first. Any further buffers are substitutes for missing
            // references.
            Codec::H265 if (*this.marked).planes[0].is_null() => {
                code = (this.library.av_frame_ref)(this.marked, frame);
                this.marked_luma().iter_mut().for_each(Luma::mark);
            }
            Codec::H265 => {}
        }
        code
    }
}
