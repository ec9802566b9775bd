//! The hardware decoder's surfaces, and the ways to get a decoded picture out of one.
//!
//! A surface cannot be read directly. It is mapped, which gives the address of its planes, then read by a kernel or a
//! copy, and unmapped once that work has ended.

use std::collections::HashSet;
use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use lowtide_error::{Result, ensure, error};
use lowtide_memory::{Charge, Ledger, Memory, Purpose};
use lowtide_nvidia::cuvid::{self, Cuvid, DecodeStatus, MapSettings};
use lowtide_nvidia::driver::{Driver, Handle, LaunchConfig, RowCopy};
use lowtide_nvidia::{GreenContext, Module, OpenDevice, Owned};

use super::coding::Coding;
use super::convert::{self, Planes, RgbConversion};
use crate::format::Region;

/// A hardware decoder, with the stream and the kernel that get pictures out of it.
pub struct Surfaces {
    pub cuvid: &'static Cuvid,
    pub coding: Coding,
    /// It is `None` only after a failure to replace it with a larger one.
    decoder: Option<Owned>,
    /// The decoder's context. It is declared after the decoder so that it is dropped after it.
    green: Option<GreenContext>,
    /// The number of surfaces that the decoder has.
    pub count: usize,
    /// The charge for any surfaces beyond [`Coding::surfaces`]. The feed has already charged those.
    extra_surfaces: Charge,
    page_bytes: usize,
    pub stream: Owned,
    kernel: Arc<Module>,
    /// Marks the end of the stream's work. A thread sleeps on it, whereas waiting for the stream itself would spin one
    /// core for each feed.
    done: Owned,
}

impl Surfaces {
    pub fn new(device: &OpenDevice, ledger: &Ledger, coding: Coding) -> Result<Self> {
        let (cuvid, context, source) = (Cuvid::get()?, &device.stream.context, convert::source());
        let kernel = Arc::clone(&device.modules.get(HashSet::from([&source]))?[&source]);
        let (count, extra_surfaces) = (coding.surfaces(), ledger.open(&"NVDEC".into(), Purpose::Feed));
        let green = GreenContext::within(context);
        let decoder =
            Some(coding.create_decoder(cuvid, green.as_ref().map_or(context, |green| &green.context), count)?);
        let (stream, done) = (Owned::stream(context)?, Owned::sleeping_event(context)?);
        Ok(Self {
            cuvid,
            coding,
            decoder,
            green,
            count,
            extra_surfaces,
            page_bytes: device.page_bytes,
            stream,
            kernel,
            done,
        })
    }

    pub fn decoder(&self) -> Result<Handle> {
        self.decoder.as_ref().map(Owned::raw).ok_or_else(|| error!(Device, "NVDEC has no decoder for {}", self.coding))
    }

    /// Makes sure that the decoder has at least `least` surfaces. If it has to be replaced, its pictures are lost.
    pub fn reserve(&mut self, least: usize) -> Result<()> {
        if least <= self.count && self.decoder.is_some() {
            return Ok(());
        }
        let (coding, count) = (self.coding, least.max(self.count));
        let [needed, foreseen] = [count, coding.surfaces()].map(|count| coding.decoder_bytes(count, self.page_bytes));
        self.extra_surfaces
            .resize(needed - foreseen)
            .map_err(|over| over.refuse(format_args!("the {count} surfaces of {coding}"), "Raise the memory limit"))?;
        (self.decoder, self.count) = (None, count);
        let context = self.green.as_ref().map_or(&self.stream.context, |green| &green.context);
        self.decoder = Some(coding.create_decoder(self.cuvid, context, count)?);
        Ok(())
    }
}

/// A picture whose surface the parser has lent for display. It costs nothing unless it is read. The two fields of an
/// interlaced picture are interleaved unchanged.
pub struct DecodedPicture<'a> {
    /// The time that came with the picture's access unit.
    pub time: i64,
    pub surface: c_int,
    pub decoder: Handle,
    /// For each surface, the time of its picture if that has yet to be displayed.
    pub waiting: &'a [Option<i64>],
    pub surfaces: &'a Surfaces,
    pub driver: &'a Driver,
}

impl DecodedPicture<'_> {
    /// Writes the picture to `frame` with three bytes for each pixel, and waits for the end.
    ///
    /// # Safety
    /// `frame` must be memory of this device, with three bytes for each pixel of `conversion.size`.
    pub unsafe fn convert(&self, conversion: &RgbConversion, frame: &mut dyn Memory) -> Result<()> {
        let Surfaces { coding, kernel, .. } = self.surfaces;
        conversion.check(coding)?;
        frame.await_readers()?;
        self.with_planes(|planes, stream| {
            let arguments = conversion.arguments(coding, planes, frame.address());
            let config = LaunchConfig {
                grid: [arguments.threads.div_ceil(convert::THREADS), 1, 1],
                block: [convert::THREADS, 1, 1],
                shared_bytes: 0,
                stream,
                attributes: None,
                attribute_count: 0,
            };
            let parameters = [(&raw const arguments).cast()];
            // SAFETY: `conversion.check` found the crop inside the picture, and this function's caller guarantees the
            // frame's size. The driver copies the arguments before it returns.
            unsafe { self.driver.launch(&config, kernel.function, parameters.as_ptr(), Handle::NULL) }
        })
    }

    /// Copies the decoder's own samples to `frame`, first luma and then interleaved chroma, and waits for the end.
    ///
    /// # Safety
    /// `frame` must be memory of this device, with a byte and a half for each pixel of `crop`.
    pub unsafe fn copy_nv12(&self, crop: Region, frame: &mut dyn Memory) -> Result<()> {
        let (coding, Region { left, top, width, height }) = (&self.surfaces.coding, crop);
        ensure!(coding.bits == 8 && !coding.is_planar(), Unsupported, "{coding} is not NV12");
        convert::check_crop(crop, coding)?;
        frame.await_readers()?;
        self.with_planes(|Planes { address, pitch, rows }, stream| {
            [(top, 0, height), (rows + top / 2, height, height / 2)].into_iter().try_for_each(|(from, to, count)| {
                let (from, to) = (address + from * pitch + left, frame.address() + to * width);
                // SAFETY: `check_crop` found the crop inside the picture, and this function's caller guarantees the
                // frame's size.
                unsafe { self.driver.copy_rows(&RowCopy::on_device((from, pitch), (to, width), width, count), stream) }
            })
        })
    }

    /// Waits until the picture has been decoded. Writing it does that too.
    pub fn wait(&self) -> Result<()> {
        self.with_planes(|_, _| Ok(()))
    }

    /// Whether the hardware found damage in this picture, or in one that was decoded before it and will be displayed
    /// after it, on which a B-frame may depend. The answer is valid only once this picture has been written or waited
    /// for.
    pub fn is_damaged(&self) -> bool {
        let cuvid = self.surfaces.cuvid;
        let earlier = (0..).zip(self.waiting).filter(|(_, time)| time.is_some_and(|time| time < self.time));
        earlier.map(|(surface, _)| surface).chain([self.surface]).any(|surface| {
            let mut report = DecodeStatus::default();
            // SAFETY: the decoder has this surface, and the call only writes the report.
            let asked = unsafe { cuvid.status(self.driver, self.decoder, surface, &mut report) };
            asked.is_ok() && report.status >= cuvid::STATUS_ERROR
        })
    }

    /// Maps the surface, lets `enqueue` queue work on a stream, waits for that work, and unmaps the surface.
    fn with_planes(&self, enqueue: impl FnOnce(Planes, Handle) -> Result<()>) -> Result<()> {
        let (Surfaces { cuvid, stream, done, coding, .. }, driver, decoder) =
            (self.surfaces, self.driver, self.decoder);
        let mut settings = MapSettings { is_progressive: 1, stream: stream.raw(), ..MapSettings::default() };
        let (mut address, mut pitch): (usize, c_uint) = (0, 0);
        // SAFETY: the parser does not reuse the surface while `self` lives. The stream's work is waited for before the
        // surface is unmapped, even after a failure.
        unsafe {
            cuvid.map(driver, decoder, self.surface, &mut address, &mut pitch, &mut settings)?;
            let enqueued = enqueue(Planes { address, pitch: pitch as usize, rows: coding.size()[1] }, stream.raw());
            let ended = driver.record_event(done.raw(), stream.raw()).and(driver.synchronize_event(done.raw()));
            enqueued.and(ended).and(cuvid.unmap(driver, decoder, address))
        }
    }
}
