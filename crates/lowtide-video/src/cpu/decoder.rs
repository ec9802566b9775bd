//! Implements [`Decoder`] with libavcodec.
//!
//! The decoder runs on its feed's thread alone, because each thread of its own would hold one more picture. A picture's
//! ticket travels through libavcodec as its presentation timestamp.

use std::ffi::{CStr, CString, c_int, c_void};

use lowtide_error::{Result, bail, ensure, error};
use lowtide_os::{fork, trim_thread_heap};

use super::HostFrame;
use super::convert::{Converter, Plane};
use super::library::{Frame, Library, Packet};
use super::newest::NewestPicture;
use crate::conversion::Conversion;
use crate::decoder::{Decoder, DecoderSetup, FrameMemory, Picture, Sink};
use crate::format::{Chroma, Codec, Format};

const NEEDS_INPUT: c_int = -libc::EAGAIN;
const OUT_OF_MEMORY: c_int = -libc::ENOMEM;
const END: c_int = -i32::from_le_bytes(*b"EOF ");

/// Returns an upper bound on the heap memory that libavcodec holds for a stream. The library cannot be asked, so this
/// sum follows its data structures, and a test compares it with what the system counts.
pub(super) fn bytes(format: &Format) -> usize {
    let pixels = (format.coded_width.next_multiple_of(64) + 64) * (format.coded_height.next_multiple_of(64) + 2);
    let (across, down) = format.chroma.subsampling();
    let chroma = if format.chroma == Chroma::Gray { pixels / 2 } else { 2 * pixels / (across * down) };
    let samples = (pixels + chroma) * usize::from(format.bit_depth).div_ceil(8);
    // Besides the references, there is one picture that is being decoded and one that is being converted.
    let (pictures, motion, tables, context) = match format.codec {
        Codec::H264 => (format.reference_frames + format.reordered_frames + 2, pixels * 5 / 8, pixels / 2, 1 << 20),
        Codec::H265 => (format.reference_frames + 2, pixels * 7 / 8, pixels, 3 << 19),
    };
    pictures * (samples + motion) + tables + context
}

/// An open decoder. It owns its context, packet and frame, which are not null once `open` has succeeded.
pub(super) struct Libavcodec {
    library: &'static Library,
    context: *mut c_void,
    packet: *mut Packet,
    frame: *mut Frame,
    format: Format,
    converter: Converter,
    /// It is `None` if the library's version is newer than lowtide knows.
    newest: Option<Box<NewestPicture>>,
    /// The ticket of the most recent access unit, if that unit was damaged.
    damaged_ticket: Option<i64>,
}

impl Libavcodec {
    pub fn open(library: &'static Library, setup: &DecoderSetup) -> Result<Self> {
        let DecoderSetup { format, conversion, is_live } = setup;
        // libavcodec takes a global lock while it opens a decoder, and a forked child must not inherit that lock held.
        let _inside = fork::enter();
        // SAFETY: the decoder's name is a C string literal, and `codec` is checked for null before it is used. The
        // allocation functions have no preconditions.
        let (codec, mut this) = unsafe {
            let codec = (library.avcodec_find_decoder_by_name)([c"h264", c"hevc"][format.codec as usize].as_ptr());
            ensure!(
                !codec.is_null(),
                Feed,
                "this libavcodec was built without {}. Install a full FFmpeg",
                format.codec
            );
            let context = (library.avcodec_alloc_context3)(codec);
            let (packet, frame) = ((library.av_packet_alloc)(), (library.av_frame_alloc)());
            (
                codec,
                Self {
                    library,
                    context,
                    packet,
                    frame,
                    format: *format,
                    converter: Converter::new(format, conversion),
                    newest: None,
                    damaged_ticket: None,
                },
            )
        };
        if this.context.is_null() || this.packet.is_null() || this.frame.is_null() {
            check(OUT_OF_MEMORY)?;
        }
        this.set(c"threads", "1")?;
        // Silence the decoder's log, which would go to the host program's standard error. Damage is counted instead.
        this.set(c"log_level_offset", "128")?;
        this.set(c"max_pixels", &((format.coded_width + 64) * format.coded_height).to_string())?;
        // Without this flag, libavcodec crops less from the left than the stream says, to keep its rows aligned.
        this.set(c"flags", "+unaligned")?;
        match format.codec {
            // The H.265 decoder reports damage only in this mode. The H.264 decoder flags damaged pictures anyway, and
            // in this mode it would refuse some intact streams.
            Codec::H265 => this.set(c"err_detect", "+explode")?,
            // Without strict compliance, the decoder guesses how far pictures are reordered, and loses a picture each
            // time that its guess proves too low.
            Codec::H264 if !is_live && format.reordered_frames > 0 => this.set(c"strict", "1")?,
            Codec::H264 => {}
        }
        if library.is_known_version {
            // SAFETY: the version is known, and the context was set to one thread above and is not open yet. `this`
            // owns both, and its `drop` frees the context before the watcher.
            this.newest = Some(unsafe { NewestPicture::watch(library, this.context, format) }?);
        }
        // SAFETY: the context is not null, and was allocated for this codec above.
        check(unsafe { (library.avcodec_open2)(this.context, codec, std::ptr::null_mut()) })?;
        Ok(this)
    }

    fn set(&self, name: &CStr, value: &str) -> Result<()> {
        let value = CString::new(value).unwrap_or_default();
        // SAFETY: `open` checked that the context is not null, and a codec context is an object with options. The name
        // and the value are C strings that outlive the call.
        let code = unsafe { (self.library.av_opt_set)(self.context, name.as_ptr(), value.as_ptr(), 0) };
        ensure!(code >= 0, Feed, "this libavcodec lacks the option {name:?}. Install FFmpeg 4 to 8");
        Ok(())
    }

    /// Passes every picture that the decoder has ready to `sink`.
    fn receive(&mut self, sink: &mut Sink) -> Result<()> {
        loop {
            // SAFETY: `open` opened the context and allocated the frame, and both live until `self` is dropped.
            match unsafe { (self.library.avcodec_receive_frame)(self.context, self.frame) } {
                NEEDS_INPUT | END => return Ok(()),
                code => check(code)?,
            }
            let taken = sink(&mut Received(self));
            // SAFETY: the frame is still allocated. The sink has returned, so nothing borrows its planes.
            unsafe { (self.library.av_frame_unref)(self.frame) };
            taken?;
        }
    }
}

fn check(code: c_int) -> Result<()> {
    match code {
        0.. => Ok(()),
        OUT_OF_MEMORY => bail!(MemoryLimit, "the system refused memory to the decoder"),
        _ => bail!(Feed, "libavcodec cannot decode it (error {code})"),
    }
}

impl Decoder for Libavcodec {
    fn decode(&mut self, unit: &[u8], ticket: i64, sink: &mut Sink) -> Result<()> {
        let size = unit.len().try_into().map_err(|_| error!(Feed, "a picture is too large"))?;
        // SAFETY: `open` allocated the packet, and `Library::load` checked its layout. `unit` outlives the call. The
        // packet has no reference-counted buffer, so libavcodec makes its own padded copy of the data.
        let sent = check(unsafe {
            ((*self.packet).data, (*self.packet).size, (*self.packet).time) = (unit.as_ptr(), size, ticket);
            (self.library.avcodec_send_packet)(self.context, self.packet)
        });
        // No output was pending, so sending the packet has also decoded it.
        let is_damaged = self.newest.as_ref().is_some_and(|newest| newest.take_damage());
        self.damaged_ticket = is_damaged.then_some(ticket);
        sent.and_then(|()| self.receive(sink))
    }

    fn has_concealed_damage(&self) -> bool {
        self.damaged_ticket.is_some()
    }

    fn drain(&mut self, sink: &mut Sink) -> Result<()> {
        // After an error a picture may still be pending, and the decoder refuses the end of the stream until it is
        // taken.
        let waiting = self.receive(sink);
        // SAFETY: `open` opened the context. A null packet is how the API signals the end of the stream.
        let ended = check(unsafe { (self.library.avcodec_send_packet)(self.context, std::ptr::null()) });
        let drained = waiting.and(ended).and_then(|()| self.receive(sink));
        // SAFETY: `open` opened the context, and no picture is borrowed from it.
        unsafe { (self.library.avcodec_flush_buffers)(self.context) };
        drained
    }
}

impl Drop for Libavcodec {
    fn drop(&mut self) {
        // SAFETY: each pointer is null or came from the matching allocation function in `open`, and only this frees it.
        unsafe {
            (self.library.avcodec_free_context)(&mut self.context);
            (self.library.av_packet_free)(&mut self.packet);
            (self.library.av_frame_free)(&mut self.frame);
        }
        self.newest = None;
        trim_thread_heap(bytes(&self.format));
    }
}

/// A decoder whose frame currently holds a decoded picture.
struct Received<'a>(&'a mut Libavcodec);

impl Received<'_> {
    fn frame(&self) -> &Frame {
        // SAFETY: `open` allocated the frame. `self` borrows the decoder exclusively, so libavcodec cannot change the
        // frame while this reference lives.
        unsafe { &*self.0.frame }
    }

    /// Whether the picture has the size and pixel format that lowtide read from the parameter sets. Its planes are safe
    /// to read only if it does.
    fn is_as_expected(&self) -> bool {
        let (frame, Format { visible, chroma, bit_depth, .. }) = (self.frame(), self.0.format);
        // SAFETY: the function accepts any integer. It returns a static C string, or null for an unknown format.
        let name =
            unsafe { (self.0.library.av_get_pix_fmt_name)(frame.format).as_ref().map(|name| CStr::from_ptr(name)) };
        let name = name.and_then(|name| name.to_str().ok()).unwrap_or_default();
        let layouts: &[&str] = match chroma {
            Chroma::Gray => &["gray", "yuv420p", "yuvj420p"],
            Chroma::Yuv420 => &["yuv420p", "yuvj420p"],
            Chroma::Yuv422 => &["yuv422p", "yuvj422p"],
            Chroma::Yuv444 => &["yuv444p", "yuvj444p"],
        };
        let depth = layouts.iter().find_map(|layout| name.strip_prefix(layout));
        depth.and_then(|depth| if depth.is_empty() { Some(8) } else { depth.strip_suffix("le")?.parse().ok() })
            == Some(bit_depth)
            && [frame.width, frame.height].map(|side| side as usize) == [visible.width, visible.height]
            && frame.strides.iter().all(|&stride| stride >= 0)
    }
}

impl Picture for Received<'_> {
    fn ticket(&self) -> i64 {
        self.frame().time
    }

    fn is_damaged(&mut self) -> Result<bool> {
        const CORRUPT: c_int = 1;
        let offsets = self.0.library.offsets;
        // SAFETY: the frame is allocated, and `Offsets::of` gives the positions of two `int` fields in this version.
        let field = |offset| unsafe { self.0.frame.byte_add(offset).cast::<c_int>().read() };
        let is_flagged = field(offsets.flags) & CORRUPT != 0 || field(offsets.decode_error_flags) != 0;
        Ok(is_flagged || self.0.damaged_ticket == Some(self.ticket()) || !self.is_as_expected())
    }

    unsafe fn write(&mut self, conversion: &Conversion, slot: &mut dyn FrameMemory) -> Result<()> {
        ensure!(self.is_as_expected(), Feed, "a picture is not what its parameter sets announced");
        if self.0.converter.conversion != *conversion {
            self.0.converter = Converter::new(&self.0.format, conversion);
        }
        let (Format { visible, chroma, bit_depth, .. }, frame) = (self.0.format, self.frame());
        let planes = [0, 1, 2].map(|index| {
            if index > 0 && chroma == Chroma::Gray {
                return Plane { bytes: &[], stride: 0 };
            }
            let (across, down) = if index == 0 { (1, 1) } else { chroma.subsampling() };
            let (stride, row) =
                (frame.strides[index] as usize, visible.width / across * usize::from(bit_depth).div_ceil(8));
            let len = (visible.height / down - 1) * stride + row;
            // SAFETY: `is_as_expected` checked the picture's size, pixel format and strides, so the plane has `len`
            // bytes. `receive` releases the picture only after the sink has returned.
            Plane { bytes: unsafe { std::slice::from_raw_parts(frame.planes[index], len) }, stride }
        });
        self.0.converter.convert(&planes, HostFrame::bytes_of(slot)?);
        Ok(())
    }
}
