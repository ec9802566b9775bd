//! A decoded picture, while its surface is on loan from the parser.

use std::collections::HashSet;
use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use lowtide_compile::Memory;
use lowtide_error::{Result, ensure, error};
use lowtide_memory::{Charge, Ledger, Purpose};
use lowtide_nvidia::cuvid::{self, Cuvid, DecodeStatus, MapSettings};
use lowtide_nvidia::driver::{Driver, Handle, LaunchConfig, RowCopy};
use lowtide_nvidia::{GreenContext, Module, OpenDevice, Owned};

use super::coding::Coding;
use super::convert::{self, Planes, RgbConversion};
use crate::format::Region;

/// A hardware decoder, with what it takes to get pictures out of it.
pub struct Surfaces {
    pub cuvid: &'static Cuvid,
    pub coding: Coding,
    /// `None` after a failure to make it larger.
    decoder: Option<Owned>,
    /// The decoder's context, which must outlive it.
    green: Option<GreenContext>,
    pub count: usize,
    /// For the surfaces beyond those that the coding foresaw, which the feed has charged.
    further: Charge,
    page_bytes: usize,
    pub stream: Owned,
    kernel: Arc<Module>,
    /// Waiting for it sleeps, where waiting for the stream would spin a core for each feed.
    done: Owned,
}

impl Surfaces {
    pub fn new(device: &OpenDevice, ledger: &Ledger, coding: Coding) -> Result<Self> {
        let (cuvid, context, source) = (Cuvid::get()?, &device.stream.context, convert::source());
        let kernel = Arc::clone(&device.modules.get(HashSet::from([&source]))?[&source]);
        let (count, further) = (coding.surfaces(), ledger.open(&"NVDEC".into(), Purpose::Feed));
        let green = GreenContext::within(context);
        let decoder =
            Some(coding.create_decoder(cuvid, green.as_ref().map_or(context, |green| &green.context), count)?);
        let (stream, done) = (Owned::stream(context)?, Owned::sleeping_event(context)?);
        Ok(Self { cuvid, coding, decoder, green, count, further, page_bytes: device.page_bytes, stream, kernel, done })
    }

    pub fn decoder(&self) -> Result<Handle> {
        self.decoder.as_ref().map(Owned::raw).ok_or_else(|| error!(Device, "NVDEC has no decoder for {}", self.coding))
    }

    /// Makes a larger decoder if this one has fewer surfaces than `least`. The pictures in it are then lost.
    pub fn reserve(&mut self, least: usize) -> Result<()> {
        if least <= self.count && self.decoder.is_some() {
            return Ok(());
        }
        let (coding, count) = (self.coding, least.max(self.count));
        let [needed, foreseen] = [count, coding.surfaces()].map(|count| coding.decoder_bytes(count, self.page_bytes));
        self.further.resize(needed - foreseen).map_err(|over| {
            error!(MemoryLimit, "no room for the {count} surfaces of {coding}: {over}. Raise the memory limit")
        })?;
        (self.decoder, self.count) = (None, count);
        let context = self.green.as_ref().map_or(&self.stream.context, |green| &green.context);
        self.decoder = Some(coding.create_decoder(self.cuvid, context, count)?);
        Ok(())
    }
}

/// Leaving it alone costs nothing. Interlaced fields are woven together.
pub struct DecodedPicture<'a> {
    /// That of the access unit which held it.
    pub time: i64,
    pub surface: c_int,
    pub decoder: Handle,
    /// For each surface, the time of its picture, if that is yet to be shown.
    pub waiting: &'a [Option<i64>],
    pub surfaces: &'a Surfaces,
    pub driver: &'a Driver,
}

impl DecodedPicture<'_> {
    /// Writes it as three bytes for each pixel, and waits for the end.
    ///
    /// # Safety
    /// `frame` is memory of this device, with room for the conversion's size.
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
            // SAFETY: the crop lies in the picture, and the caller vouches for the frame.
            unsafe { self.driver.launch(&config, kernel.function, parameters.as_ptr(), Handle::NULL) }
        })
    }

    /// Writes the decoder's own samples, luma and then interleaved chroma, and waits for the end.
    ///
    /// # Safety
    /// `frame` is memory of this device, with a byte and a half for each pixel of `crop`.
    pub unsafe fn copy_nv12(&self, crop: Region, frame: &mut dyn Memory) -> Result<()> {
        let (coding, Region { left, top, width, height }) = (&self.surfaces.coding, crop);
        ensure!(coding.bits == 8 && !coding.is_planar(), Unsupported, "{coding} is not NV12");
        convert::check_crop(crop, coding)?;
        frame.await_readers()?;
        self.with_planes(|Planes { address, pitch, rows }, stream| {
            [(top, 0, height), (rows + top / 2, height, height / 2)].into_iter().try_for_each(|(from, to, count)| {
                let (from, to) = (address + from * pitch + left, frame.address() + to * width);
                // SAFETY: as in `convert`.
                unsafe { self.driver.copy_rows(&RowCopy::on_device((from, pitch), (to, width), width, count), stream) }
            })
        })
    }

    /// Waits until it is decoded, as writing it does.
    pub fn wait(&self) -> Result<()> {
        self.with_planes(|_, _| Ok(()))
    }

    /// Whether the hardware met damage in it, or in a picture with an earlier time that is shown later. A B-frame may
    /// depend on such a one. The answer is known only once this picture has been written or waited for.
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

    /// Maps it, lets `enqueue` start work on a stream, and waits for that.
    fn with_planes(&self, enqueue: impl FnOnce(Planes, Handle) -> Result<()>) -> Result<()> {
        let (Surfaces { cuvid, stream, done, coding, .. }, driver, decoder) =
            (self.surfaces, self.driver, self.decoder);
        let mut settings = MapSettings { is_progressive: 1, stream: stream.raw(), ..MapSettings::default() };
        let (mut address, mut pitch): (usize, c_uint) = (0, 0);
        // SAFETY: the surface is on loan while `self` lives, and it is unmapped only when the stream is idle.
        unsafe {
            cuvid.map(driver, decoder, self.surface, &mut address, &mut pitch, &mut settings)?;
            let enqueued = enqueue(Planes { address, pitch: pitch as usize, rows: coding.size()[1] }, stream.raw());
            let ended = driver.record_event(done.raw(), stream.raw()).and(driver.synchronize_event(done.raw()));
            enqueued.and(ended).and(cuvid.unmap(driver, decoder, address))
        }
    }
}
