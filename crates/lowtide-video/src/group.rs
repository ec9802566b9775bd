//! Reads many feeds together, and stacks their frames into batches.
//!
//! A read has two phases. It first waits until the feeds have enough frames, on one [`Notifier`] that all their rings
//! signal. It then takes the oldest frame of each feed, and copies those into one of the group's batch buffers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use lowtide_error::{Error, ErrorKind, Result, bail, ensure, error};
use lowtide_os::lock;

use crate::charge::ForkSafeCharge;
use crate::deadline::Deadline;
use crate::decoder::Hardware;
use crate::feed::Feed;
use crate::format::Pixels;
use crate::host::Host;
use crate::ring::{Frame, Label, Notifier, Readiness};
use crate::slots::{Lease, Slot, SlotOwner, Slots};
use crate::stats::FeedState;

/// There are two batch buffers, because a typical loop still holds its last batch while it asks for the next.
const BATCHES: usize = 2;
/// A waiting reader looks at the feeds at least this often, because another reader may have consumed its notification.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// Several feeds that are read together.
pub struct Group {
    members: Vec<Member>,
    notifier: Arc<Notifier>,
    buffers: Arc<Buffers>,
    /// When the wait for slower cameras ends. It is kept across a read that times out, so that many short reads give
    /// the same batch as one long read.
    patience_end: Mutex<Option<Deadline>>,
}

struct Member {
    feed: Arc<Feed>,
    /// Whether a read has already returned this feed's failure.
    has_failed: AtomicBool,
}

/// The group's batch buffers, or `None` once the group is closed.
struct Buffers(Mutex<Option<Store>>);

struct Store {
    slots: Slots,
    slot_bytes: usize,
    charge: ForkSafeCharge,
    hardware: Arc<dyn Hardware>,
    /// The feed whose frame size the next batch takes, if that feed has a frame. It rotates, so that no size is
    /// starved.
    turn: usize,
}

/// Frames of one size from several feeds, stacked in one buffer.
pub struct Batch {
    /// The buffer, which has room for a frame of every feed.
    pub lease: Lease,
    /// The origin of each frame that is in the buffer.
    pub rows: Vec<BatchRow>,
    /// The shape of one frame.
    pub frame_shape: Vec<usize>,
    /// The layout of each frame's bytes.
    pub pixels: Pixels,
}

/// Where one frame of a batch came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchRow {
    /// The feed's index in its group.
    pub feed: usize,
    /// The frame's number in its feed.
    pub number: u64,
    /// The frame's time since its feed's first frame.
    pub time: Duration,
}

impl BatchRow {
    fn new(feed: usize, label: &Label) -> Self {
        Self { feed, number: label.number, time: label.time }
    }
}

impl Group {
    /// Makes a group of feeds, which must all be on the same device.
    pub fn new(feeds: Vec<Arc<Feed>>) -> Result<Self> {
        ensure!(!feeds.is_empty(), Input, "a group needs at least one feed");
        feeds.iter().try_for_each(|feed| feed.check_process())?;
        let Some(host) = feeds.iter().find_map(|feed| feed.host()) else {
            bail!(Closed, "every feed of the group is closed. Open them again")
        };
        let host = Host { name: "batches".into(), ..host };
        let (slots, charge) = (Slots::new(&host.hardware, BATCHES), ForkSafeCharge::new(&host));
        let store = Store { slots, slot_bytes: 0, charge, hardware: host.hardware, turn: 0 };
        let notifier = Arc::new(Notifier::default());
        feeds.iter().for_each(|feed| feed.ring.attach(&notifier));
        let members = feeds.into_iter().map(|feed| Member { feed, has_failed: AtomicBool::new(false) }).collect();
        Ok(Self {
            members,
            notifier,
            buffers: Arc::new(Buffers(Mutex::new(Some(store)))),
            patience_end: Mutex::default(),
        })
    }

    /// Returns the oldest frame of each feed that has one, with the feed's index. Returns `None` once every feed has
    /// ended, failed or been closed.
    pub fn read_frames(&self, timeout: Option<Duration>, patience: Duration) -> Result<Option<Vec<(usize, Frame)>>> {
        let deadline = Deadline::after(timeout);
        while self.wait_for_frames(deadline, patience)? {
            let frames = self.take(|_| true);
            if !frames.is_empty() {
                return Ok(Some(frames));
            }
        }
        Ok(None)
    }

    /// Like [`Group::read_frames`], but takes only frames of one size and stacks them into a batch.
    pub fn read(&self, timeout: Option<Duration>, patience: Duration) -> Result<Option<Batch>> {
        let deadline = Deadline::after(timeout);
        while self.wait_for_frames(deadline, patience)? {
            if let Some(batch) = self.stack()? {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    /// Frees the batch buffers that the caller does not hold. The feeds stay open.
    pub fn close(&self) {
        if !self.is_inherited() {
            *lock(&self.buffers.0) = None;
        }
    }

    /// Waits until some feed has a frame, then until every file has one, and then for the other cameras as long as
    /// `patience` lasts. Returns `false` if no feed will ever have another frame.
    fn wait_for_frames(&self, deadline: Deadline, patience: Duration) -> Result<bool> {
        self.members[0].feed.check_process()?;
        loop {
            *lock(&self.notifier.is_notified) = false;
            let (mut has_frame, mut awaits_file, mut awaits_camera, mut may_come) = (false, false, false, false);
            for Member { feed, has_failed } in &self.members {
                match feed.ring.readiness() {
                    Readiness::Frame(_) => has_frame = true,
                    Readiness::Soon if feed.is_live() => awaits_camera = true,
                    Readiness::Soon => awaits_file = true,
                    Readiness::Offline => may_come = true,
                    Readiness::AllHeld(error) => return Err(feed.named(error)),
                    Readiness::Failure(error) if error.kind() != ErrorKind::Closed => {
                        if !has_failed.swap(true, Ordering::Relaxed) {
                            return Err(feed.named(error));
                        }
                    }
                    Readiness::Failure(_) | Readiness::End => {}
                }
            }
            let mut wake = Instant::now() + LONGEST_WAIT;
            if has_frame {
                let end = *lock(&self.patience_end).get_or_insert_with(|| Deadline::after(Some(patience)));
                let is_patient = awaits_camera && !end.has_passed();
                if !(awaits_file || is_patient) {
                    *lock(&self.patience_end) = None;
                    return Ok(true);
                }
                wake = end.0.filter(|_| is_patient).map_or(wake, |end| end.min(wake));
            } else if !(awaits_file || awaits_camera || may_come) {
                return Ok(false);
            }
            if deadline.has_passed() {
                return Err(self.timeout());
            }
            let is_notified = lock(&self.notifier.is_notified);
            if !*is_notified {
                drop(
                    Deadline(Some(deadline.0.map_or(wake, |end| end.min(wake))))
                        .wait(&self.notifier.condition, is_notified),
                );
            }
        }
    }

    /// Builds the timeout error. It says why each camera is down, since the user would otherwise get no sign of the
    /// cause.
    fn timeout(&self) -> Error {
        let stats = self.members.iter().map(|member| member.feed.ring.stats());
        let reasons = stats.filter(|stats| stats.state == FeedState::Connecting).filter_map(|stats| stats.last_error);
        let late = error!(Timeout, "the group's frames did not come in time");
        reasons.fold(late, |late, reason| late.with_remedy(format_args!("Reconnecting after {reason}")))
    }

    fn take(&self, wanted: impl Fn(&Label) -> bool) -> Vec<(usize, Frame)> {
        let now = Deadline(Some(Instant::now()));
        let members = self.members.iter().enumerate();
        members.filter_map(|(index, member)| Some((index, member.feed.ring.take(now, &wanted).ok()?))).collect()
    }

    /// Takes frames of one size and copies them into a batch buffer. The buffer is acquired first, so that no frame is
    /// lost if the memory limit refuses it. In a group of one feed, the frame itself serves as the batch.
    fn stack(&self) -> Result<Option<Batch>> {
        let mut store = lock(&self.buffers.0);
        let store = store.as_mut().ok_or_else(|| error!(Closed, "the group is closed. Make a new one"))?;
        let count = self.members.len();
        if count == 1 {
            let Some((_, Frame { lease, label })) = self.take(|_| true).pop() else { return Ok(None) };
            let rows = vec![BatchRow::new(0, &label)];
            return Ok(Some(Batch { lease, rows, frame_shape: label.shape(), pixels: label.pixels }));
        }
        let leader = (0..count).map(|step| (store.turn + step) % count).find_map(|index| {
            let Readiness::Frame(label) = self.members[index].feed.ring.readiness() else { return None };
            Some((index, label))
        });
        let Some((index, leader)) = leader else { return Ok(None) };
        let frame_shape = leader.shape();
        let frame_bytes: usize = frame_shape.iter().product();
        let mut slot = store.acquire_slot(frame_bytes * count)?;
        store.turn = index + 1;
        let frames = self
            .take(|label| (label.height, label.width, label.pixels) == (leader.height, leader.width, leader.pixels));
        let memories: Vec<_> = frames.iter().map(|(_, frame)| frame.lease.memory()).collect();
        // SAFETY: `Group::new` requires all feeds to be on this device, which also allocated the slot. The filter above
        // took only frames of `frame_bytes`, and the slot was sized for one frame of each feed.
        let stacked = unsafe { store.hardware.stack(&memories, frame_bytes, &mut *slot.memory) };
        if stacked.is_err() || frames.is_empty() {
            store.slots.put(slot);
            return stacked.map(|()| None);
        }
        let rows = frames.iter().map(|(feed, frame)| BatchRow::new(*feed, &frame.label)).collect();
        Ok(Some(Batch { lease: Lease::new(slot, self.buffers.clone()), rows, frame_shape, pixels: leader.pixels }))
    }

    fn is_inherited(&self) -> bool {
        self.members[0].feed.is_inherited()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.close();
    }
}

impl Store {
    /// Returns a free buffer of at least `bytes`, after charging and growing the buffers if that is needed.
    fn acquire_slot(&mut self, bytes: usize) -> Result<Slot> {
        if bytes > self.slot_bytes {
            self.charge.resize(self.slots.bytes_for(bytes), "the group's batches")?;
            self.slot_bytes = bytes;
            self.slots.resize(bytes)?;
        }
        self.slots.take()?.ok_or_else(|| {
            error!(Feed, "all {BATCHES} of the group's batches are still held. Let go of one, or copy what you keep")
        })
    }
}

impl SlotOwner for Buffers {
    fn take_back(&self, slot: Slot) {
        if let Some(store) = &mut *lock(&self.0) {
            store.slots.put(slot);
        }
    }
}
