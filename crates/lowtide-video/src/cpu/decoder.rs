//! One libavcodec decoder, on its feed's thread alone. Threads of its own would each hold a further picture.

use std::ffi::{CStr, CString, c_int, c_void};

use lowtide_error::{Result, bail, ensure, error};
use lowtide_os::fork;

use super::convert::{Converter, Plane};
use super::library::{Frame, Library, Packet};
use super::newest::NewestPicture;
use super::{HostFrame, heap};
use crate::{Chroma, Codec, Conversion, Decoder, DecoderSetup, Format, FrameMemory, Picture, Sink};

const NEEDS_INPUT: c_int = -libc::EAGAIN;
const OUT_OF_MEMORY: c_int = -libc::ENOMEM;
const END: c_int = -i32::from_le_bytes(*b"EOF ");

/// The most that libavcodec's heap holds for a stream. It cannot be asked, so this follows its data structures, and a
/// test compares the sum with what the system counts.
pub(super) fn bytes(format: &Format) -> usize {
    let pixels = (format.coded_width.next_multiple_of(64) + 64) * (format.coded_height.next_multiple_of(64) + 2);
    let (across, down) = format.chroma.subsampling();
    let chroma = if format.chroma == Chroma::Gray { pixels / 2 } else { 2 * pixels / (across * down) };
    let samples = (pixels + chroma) * usize::from(format.bit_depth).div_ceil(8);
    // Beside the references, there are the picture that is being decoded and the one that is being converted.
    let (pictures, motion, tables, context) = match format.codec {
        Codec::H264 => (format.reference_frames + format.reordered_frames + 2, pixels * 5 / 8, pixels / 2, 1 << 20),
        Codec::H265 => (format.reference_frames + 2, pixels * 7 / 8, pixels, 3 << 19),
    };
    pictures * (samples + motion) + tables + context
}

pub(super) struct Libavcodec {
    library: &'static Library,
    context: *mut c_void,
    packet: *mut Packet,
    frame: *mut Frame,
    format: Format,
    converter: Converter,
    newest: Option<Box<NewestPicture>>,
    /// That of the last unit, if it was damaged.
    damaged_ticket: Option<i64>,
}

impl Libavcodec {
    pub fn open(library: &'static Library, setup: &DecoderSetup) -> Result<Self> {
        let DecoderSetup { format, conversion, is_live } = setup;
        // libavcodec has a global lock for this.
        let _inside = fork::enter();
        // SAFETY: the name is a C string, and the rest have no preconditions.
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
        // Its messages would go to the host program's standard error. Damage is counted instead.
        this.set(c"log_level_offset", "128")?;
        this.set(c"max_pixels", &((format.coded_width + 64) * format.coded_height).to_string())?;
        // Without this, it crops less from the left than the stream says, to keep its rows aligned.
        this.set(c"flags", "+unaligned")?;
        match format.codec {
            // It reports damage no other way. H.264's decoder marks the picture, and would refuse sound streams.
            Codec::H265 => this.set(c"err_detect", "+explode")?,
            // Otherwise it guesses how far pictures are out of order, and loses one each time it guessed too low.
            Codec::H264 if !is_live && format.reordered_frames > 0 => this.set(c"strict", "1")?,
            Codec::H264 => {}
        }
        if library.is_known_version {
            // SAFETY: the context has one thread and is not open, and the two are dropped together.
            this.newest = Some(unsafe { NewestPicture::watch(library, this.context, format) }?);
        }
        // SAFETY: the context was made for this codec.
        check(unsafe { (library.avcodec_open2)(this.context, codec, std::ptr::null_mut()) })?;
        Ok(this)
    }

    fn set(&self, name: &CStr, value: &str) -> Result<()> {
        let value = CString::new(value).unwrap_or_default();
        // SAFETY: a codec context has options, and both are C strings.
        let code = unsafe { (self.library.av_opt_set)(self.context, name.as_ptr(), value.as_ptr(), 0) };
        ensure!(code >= 0, Feed, "this libavcodec lacks the option {name:?}. Install FFmpeg 4 to 8");
        Ok(())
    }

    fn receive(&mut self, sink: &mut Sink) -> Result<()> {
        loop {
            // SAFETY: the context is open, and the frame is the library's.
            match unsafe { (self.library.avcodec_receive_frame)(self.context, self.frame) } {
                NEEDS_INPUT | END => return Ok(()),
                code => check(code)?,
            }
            let taken = sink(&mut Received(self));
            // SAFETY: as above, and nothing borrows its planes any more.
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
        // SAFETY: the packet is the library's. It has no buffer of its own, so the call makes a padded copy of the data.
        let sent = check(unsafe {
            ((*self.packet).data, (*self.packet).size, (*self.packet).time) = (unit.as_ptr(), size, ticket);
            (self.library.avcodec_send_packet)(self.context, self.packet)
        });
        // The decoder was empty, so that call has decoded the unit.
        let is_damaged = self.newest.as_ref().is_some_and(|newest| newest.take_damage());
        self.damaged_ticket = is_damaged.then_some(ticket);
        sent.and_then(|()| self.receive(sink))
    }

    fn has_concealed_damage(&self) -> bool {
        self.damaged_ticket.is_some()
    }

    fn drain(&mut self, sink: &mut Sink) -> Result<()> {
        // After an error a picture may be waiting, and the end is not accepted until it has been taken.
        let waiting = self.receive(sink);
        // SAFETY: the context is open, and no packet means the end.
        let ended = check(unsafe { (self.library.avcodec_send_packet)(self.context, std::ptr::null()) });
        let drained = waiting.and(ended).and_then(|()| self.receive(sink));
        // SAFETY: the context is open.
        unsafe { (self.library.avcodec_flush_buffers)(self.context) };
        drained
    }
}

impl Drop for Libavcodec {
    fn drop(&mut self) {
        // SAFETY: each is the library's or null, and is freed only here.
        unsafe {
            (self.library.avcodec_free_context)(&mut self.context);
            (self.library.av_packet_free)(&mut self.packet);
            (self.library.av_frame_free)(&mut self.frame);
        }
        self.newest = None;
        heap::give_back(bytes(&self.format));
    }
}

/// The decoder, while its frame holds a picture.
struct Received<'a>(&'a mut Libavcodec);

impl Received<'_> {
    fn frame(&self) -> &Frame {
        // SAFETY: the frame is allocated, and the library does not touch it while the decoder is borrowed.
        unsafe { &*self.0.frame }
    }

    /// Whether the library read the stream as lowtide did, which is what makes its planes safe to read.
    fn is_as_expected(&self) -> bool {
        let (frame, Format { visible, chroma, bit_depth, .. }) = (self.frame(), self.0.format);
        // SAFETY: it gives a static C string, or null for a format that it does not know.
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
        // SAFETY: these are the offsets of two `int` fields in this version.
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
            // SAFETY: the picture has this size and layout, and lives until the sink returns.
            Plane { bytes: unsafe { std::slice::from_raw_parts(frame.planes[index], len) }, stride }
        });
        self.0.converter.convert(&planes, HostFrame::bytes_of(slot)?);
        Ok(())
    }
}
