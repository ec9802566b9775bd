//! Reads several feeds together, as separate frames or as one batch.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use lowtide_error::{Result, ensure};
use lowtide_video::{BatchRow, Group, Lease};

use super::Feed;
use super::frame::{Frame, leased};
use crate::runtime::Runtime;
use crate::tensor::{Blob, Tensor};

/// How long a read waits for further cameras by default. It is short beside the time between two frames.
const DEFAULT_PATIENCE: Duration = Duration::from_millis(10);

/// Feeds of one runtime, read together. A camera that is lost or slow holds up none of the others.
///
/// A read waits for the first frame, then for a frame of every file, and for those of the other cameras as long as its
/// patience lasts. A feed's failure is returned once, and the next read goes on without that feed.
pub struct FeedGroup {
    group: Arc<Group>,
    feeds: Vec<Feed>,
    patience: Duration,
}

impl FeedGroup {
    /// Groups feeds of one runtime. There must be at least one, and none may appear twice.
    pub fn new(feeds: &[Feed]) -> Result<Self> {
        for (index, feed) in feeds.iter().enumerate() {
            let is_at_home = std::ptr::eq(feed.runtime().engine(), feeds[0].runtime().engine());
            ensure!(is_at_home, Input, "{} belongs to another runtime than the group's first feed", feed.name());
            let is_repeated = feeds[..index].iter().any(|other| Arc::ptr_eq(&other.0, &feed.0));
            ensure!(!is_repeated, Input, "{} is in the group twice", feed.name());
        }
        let group = Arc::new(Group::new(feeds.iter().map(|feed| feed.0.feed.clone()).collect())?);
        feeds[0].runtime().engine().feeds.with(|open| open.groups.push(group.clone()));
        Ok(Self { group, feeds: feeds.to_vec(), patience: DEFAULT_PATIENCE })
    }

    /// How long a read that has one frame waits for the other cameras. More gives fuller batches, later.
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// The feeds, in the order in which they were given.
    pub fn feeds(&self) -> &[Feed] {
        &self.feeds
    }

    /// Reads at most one frame of each feed, with the feed's index, and copies nothing. It gives `None` once every feed
    /// has ended, failed or been closed.
    pub fn read_frames(&self, timeout: Option<Duration>) -> Result<Option<Vec<(usize, Frame)>>> {
        let wrap = |(feed, frame)| Ok((feed, Frame::new(frame, self.runtime().device())?));
        self.group.read_frames(timeout, self.patience)?.map(|frames| frames.into_iter().map(wrap).collect()).transpose()
    }

    /// Reads as [`FeedGroup::read_frames`] does, and stacks the frames on the device into one of the group's two
    /// buffers. A batch has frames of one size, so feeds of different sizes take turns.
    pub fn read(&self, timeout: Option<Duration>) -> Result<Option<Batch>> {
        let Some(batch) = self.group.read(timeout, self.patience)? else { return Ok(None) };
        let (lease, device) = (Arc::new(batch.lease), self.runtime().device());
        let tensor = |rows: usize| leased(&lease, &[&[rows], &batch.frame_shape[..]].concat(), batch.pixels, device);
        Ok(Some(Batch {
            tensor: tensor(batch.rows.len())?,
            padded: tensor(self.feeds.len())?,
            lease,
            rows: batch.rows,
        }))
    }

    /// Closes every feed of the group, which ends reads in progress. Dropping the group only lets go of its handles.
    pub fn close(&self) {
        self.feeds.iter().for_each(Feed::close);
        self.group.close();
    }

    fn runtime(&self) -> &Runtime {
        self.feeds[0].runtime()
    }
}

impl Drop for FeedGroup {
    fn drop(&mut self) {
        self.runtime().engine().feeds.with(|open| open.groups.retain(|other| !Arc::ptr_eq(other, &self.group)));
    }
}

impl fmt::Debug for FeedGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FeedGroup").field(&self.feeds).finish()
    }
}

/// Frames of several feeds in one tensor. Like a [`Frame`], it is never overwritten while it is held.
pub struct Batch {
    tensor: Tensor<'static>,
    padded: Tensor<'static>,
    lease: Arc<Lease>,
    rows: Vec<BatchRow>,
}

impl Batch {
    /// Where each frame came from, in the order of the group's feeds.
    pub fn rows(&self) -> &[BatchRow] {
        &self.rows
    }

    /// The frames as `[rows, H, W, 3]`.
    pub fn tensor(&self) -> Tensor<'_> {
        self.tensor.view()
    }

    /// The frames as `[feeds, H, W, 3]`, however many came, so that a model needs only one plan. The further rows hold
    /// old frames.
    pub fn padded_tensor(&self) -> Tensor<'_> {
        self.padded.view()
    }

    /// One frame as `[1, H, W, 3]`, for a model that cannot take the whole batch.
    pub fn row(&self, index: usize) -> Result<Tensor<'_>> {
        ensure!(index < self.rows.len(), Input, "the batch has {} rows, and none at {index}", self.rows.len());
        let (all, shape) = (&self.tensor, [&[1], &self.tensor.shape()[1..]].concat());
        let address = all.address() + index * (all.bytes() / self.rows.len());
        // SAFETY: the row lies inside the batch, which is borrowed for as long and cannot be written meanwhile.
        let row =
            unsafe { Tensor::from_blob(Blob { device: all.device(), ..Blob::new(address, all.dtype(), &shape) }) };
        Ok(row?.with_pixels(all.pixels()))
    }

    /// Gives [`Batch::tensor`] as a tensor that holds the batch's buffer until it is dropped.
    pub fn into_tensor(self) -> Tensor<'static> {
        self.tensor
    }

    /// Gives [`Batch::padded_tensor`] as a tensor that holds the batch's buffer until it is dropped.
    pub fn into_padded_tensor(self) -> Tensor<'static> {
        self.padded
    }

    /// See [`Frame::mark_shared`].
    pub fn mark_shared(&self) {
        self.lease.mark_shared();
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({:?})", self.tensor)
    }
}
