//! Passes access units to NVIDIA's parser, and handles its callbacks.
//!
//! The parser calls back from inside `cuvidParseVideoData`, on the same thread: when a sequence starts, when a picture
//! is ready to be decoded, and when one is due for display. The callbacks find the state of the call in progress
//! through a cell whose address the parser was given. Errors and panics are carried around the C code in that state.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_ulong, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null;
use std::sync::Arc;

use lowtide_error::{Error, ErrorKind, Result};
use lowtide_memory::Ledger;
use lowtide_nvidia::cuvid::{self, CodedPicture, Cuvid, Displayed, Packet, ParserSettings, Sequence};
use lowtide_nvidia::driver::{Driver, Handle};
use lowtide_nvidia::{OpenDevice, Owned};

use super::coding::Coding;
use super::picture::{DecodedPicture, Surfaces};

/// Receives the pictures in display order. If it fails, the call that led to it fails with the same error.
pub type OnPicture<'a> = dyn FnMut(DecodedPicture) -> Result<()> + 'a;

/// Decodes streams of one [`Coding`], one after another.
pub struct Nvdec {
    /// It is created on first use, and dropped in order to forget a stream.
    parser: Option<Owned>,
    /// The address of the [`Call`] in progress, or 0. It is boxed because the parser keeps a pointer to it.
    call: Box<Cell<usize>>,
    surfaces: Surfaces,
    /// The time of each surface's picture, until that has been displayed. The parser's own time stamps are not used: it
    /// sorts them and invents missing ones, so one lost picture would shift all the rest.
    times: Vec<Option<i64>>,
}

/// What the callbacks need during one call of the parser, and what they report back.
struct Call<'a, 'b> {
    surfaces: &'a mut Surfaces,
    times: &'a mut Vec<Option<i64>>,
    driver: &'a Driver,
    time: i64,
    on_picture: &'a mut OnPicture<'b>,
    /// It stays true for as long as the parser and the decoder accept the data.
    is_intact: bool,
    failure: Option<Error>,
    panic: Option<Box<dyn Any + Send>>,
}

impl Nvdec {
    pub fn new(device: &OpenDevice, ledger: &Ledger, coding: Coding) -> Result<Self> {
        let surfaces = Surfaces::new(device, ledger, coding)?;
        Ok(Self { parser: None, call: Box::default(), surfaces, times: vec![None; coding.surfaces()] })
    }

    /// Decodes one whole access unit in Annex B form. `Ok(false)` means that it was damaged. After that or an error,
    /// flush before decoding more.
    pub fn decode(&mut self, unit: &[u8], time: i64, on_picture: &mut OnPicture) -> Result<bool> {
        let (flags, bytes) = (cuvid::PACKET_ENDS_PICTURE, unit.len() as c_ulong);
        Ok(bytes > 0 && self.parse(Packet { flags, bytes, data: unit.as_ptr(), time }, on_picture)?)
    }

    /// Gives out the pictures that were delayed for reordering, and forgets the stream. The next stream must start with
    /// parameter sets and a key frame.
    pub fn flush(&mut self, on_picture: &mut OnPicture) -> Result<()> {
        let end = Packet { flags: cuvid::PACKET_ENDS_STREAM, bytes: 0, data: null(), time: 0 };
        let flushed = if self.parser.is_some() { self.parse(end, on_picture).map(drop) } else { Ok(()) };
        self.parser = None;
        self.times.fill(None);
        flushed
    }

    fn parse(&mut self, mut packet: Packet, on_picture: &mut OnPicture) -> Result<bool> {
        let (parser, surfaces, times) = (self.parser()?, &mut self.surfaces, &mut self.times);
        let (context, cuvid) = (Arc::clone(&surfaces.stream.context), surfaces.cuvid);
        let (current, time) = (context.enter()?, packet.time);
        let mut call =
            Call { surfaces, times, driver: &current, time, on_picture, is_intact: true, failure: None, panic: None };
        self.call.set(&raw mut call as usize);
        // SAFETY: the packet's bytes are borrowed for this call. The parser calls back only from inside it, while
        // `call` is alive and otherwise unused.
        let parsed = unsafe { cuvid.parse(&current, parser, &mut packet) };
        self.call.set(0);
        if let Some(panic) = call.panic {
            resume_unwind(panic);
        }
        call.failure.map_or(Ok(call.is_intact && parsed.is_ok()), Err)
    }

    fn parser(&mut self) -> Result<Handle> {
        if let Some(parser) = &self.parser {
            return Ok(parser.raw());
        }
        let Surfaces { cuvid, coding, count, stream, .. } = &self.surfaces;
        let mut settings = ParserSettings {
            codec: coding.codec_number(),
            surfaces: *count as c_uint,
            clock_rate: 0,
            tolerated_damage_percent: 0,
            display_delay: 0,
            reserved: [0; 5],
            user_data: (&raw const *self.call).cast(),
            on_sequence,
            on_coded_picture,
            on_display,
            unused: [0; 8],
        };
        // SAFETY: `cuvidDestroyVideoParser` is the parser's destructor. The field `parser` is declared before `call`,
        // so it is dropped before the cell that it points to.
        let parser = unsafe {
            Owned::new(
                &stream.context,
                |driver, parser| cuvid.create_parser(driver, parser, &mut settings),
                |driver, parser| Cuvid::get()?.destroy_parser(driver, parser),
            )
        }?;
        Ok(self.parser.insert(parser).raw())
    }
}

impl Call<'_, '_> {
    /// Answers with the number of surfaces that the parser may use, or with 0 to reject a sequence of another coding.
    fn start_sequence(&mut self, sequence: &Sequence) -> Result<c_int> {
        self.is_intact &= self.surfaces.coding.describes(sequence);
        if !self.is_intact {
            return Ok(0);
        }
        // The parser has displayed all pictures of any earlier sequence by now, so replacing the decoder loses none.
        self.surfaces.reserve(sequence.surfaces.into())?;
        self.times.resize(self.surfaces.count, None);
        Ok(self.surfaces.count as c_int)
    }

    /// Starts decoding a picture into the surface that the parser chose.
    ///
    /// # Safety
    /// `picture` must point to a whole `CUVIDPICPARAMS` from the parser.
    unsafe fn decode(&mut self, picture: *mut CodedPicture) -> Result<c_int> {
        // SAFETY: this function's caller guarantees a `CUVIDPICPARAMS`, of which `CodedPicture` is the start.
        let CodedPicture { surface, is_field, is_second_field, .. } = unsafe { picture.read() };
        let (Surfaces { cuvid, stream, .. }, decoder) = (&*self.surfaces, self.surfaces.decoder()?);
        let Some(time) = self.times.get_mut(surface as usize).filter(|_| self.is_intact) else {
            self.is_intact = false;
            return Ok(0);
        };
        // SAFETY: `picture` is the parser's, and `times` has one entry for each of the decoder's surfaces, so the
        // lookup above has checked the index.
        match unsafe { cuvid.decode(self.driver, decoder, picture) } {
            Ok(()) if is_field != 0 && is_second_field != 0 => {}
            Ok(()) => *time = Some(self.time),
            Err(error) if error.kind() == ErrorKind::MemoryLimit => return Err(error),
            Err(_) => {
                // SAFETY: `Surfaces` owns the stream. This call fails if the context is broken, and succeeds if only
                // the picture was bad.
                unsafe { self.driver.synchronize_stream(stream.raw()) }?;
                (*time, self.is_intact) = (None, false);
            }
        }
        Ok(1)
    }

    fn display(&mut self, surface: c_int) -> Result<c_int> {
        if let Some(time) = self.times.get_mut(surface as usize).and_then(Option::take) {
            let (surfaces, decoder, driver) = (&*self.surfaces, self.surfaces.decoder()?, self.driver);
            (self.on_picture)(DecodedPicture { time, surface, decoder, waiting: self.times, surfaces, driver })?;
        }
        Ok(1)
    }
}

/// Runs `step` on the call in progress. If it fails or panics, that is saved for the caller and the parser is told to
/// stop.
///
/// # Safety
/// `user_data` must be the pointer that the parser was created with.
unsafe fn answer(user_data: *const c_void, step: impl FnOnce(&mut Call) -> Result<c_int>) -> c_int {
    // SAFETY: the cell outlives the parser. `Nvdec::parse` sets it to its own `Call` only while it waits for the
    // parser, and to zero afterwards.
    let call = unsafe { ((*user_data.cast::<Cell<usize>>()).get() as *mut Call).as_mut() };
    let Some(call) = call.filter(|call| call.failure.is_none() && call.panic.is_none()) else { return 0 };
    match catch_unwind(AssertUnwindSafe(|| step(call))) {
        Ok(Ok(answer)) => return answer,
        Ok(Err(failure)) => call.failure = Some(failure),
        Err(panic) => call.panic = Some(panic),
    }
    0
}

/// The parser's callback for the start of a sequence.
///
/// # Safety
/// Only the parser may call it.
unsafe extern "C" fn on_sequence(user_data: *const c_void, sequence: *mut Sequence) -> c_int {
    // SAFETY: the parser passes its user data, and a description that lasts for this call.
    unsafe { answer(user_data, |call| call.start_sequence(&*sequence)) }
}

/// The parser's callback for a picture that is ready to be decoded.
///
/// # Safety
/// Only the parser may call it.
unsafe extern "C" fn on_coded_picture(user_data: *const c_void, picture: *mut CodedPicture) -> c_int {
    // SAFETY: the parser passes its user data, and a whole `CUVIDPICPARAMS` that lasts for this call.
    unsafe { answer(user_data, |call| call.decode(picture)) }
}

/// The parser's callback for a picture that is due for display.
///
/// # Safety
/// Only the parser may call it.
unsafe extern "C" fn on_display(user_data: *const c_void, displayed: *mut Displayed) -> c_int {
    // SAFETY: the parser passes its user data, and either a valid description or null at the end of a stream.
    unsafe { answer(user_data, |call| displayed.as_ref().map_or(Ok(1), |displayed| call.display(displayed.surface))) }
}
