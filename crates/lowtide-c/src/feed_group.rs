//! Several feeds at once
//!
//! A group reads at most one frame from each feed, and returns them stacked as one tensor or as separate frames.

use std::ptr::null;

use lowtide::FeedGroup;
use lowtide_error::Result;

use crate::error::{Status, attempt, ignoring_panics, with_result};
use crate::feed::{lowtide_feed, lowtide_frame, read_timeout, store_tensor};
use crate::feed_options::seconds;
use crate::handle::{Handle, Parts, Record};
use crate::options::check_reserved;
use crate::pointer::{Extensible, Items, Out, Versioned};
use crate::tensor::lowtide_tensor;

/// Reads several feeds of one runtime together. A feed that has no frame does not hold up the others.
pub struct lowtide_feed_group {
    group: FeedGroup,
    is_padded: bool,
}

/// How a group forms its batches.
#[repr(C)]
pub struct lowtide_feed_group_options {
    pub struct_size: usize,
    /// The seconds to wait for the other cameras once one has a frame. 0 means the default, 0.01.
    pub patience: f64,
    /// If nonzero, a batch's tensor has a row for every feed, so that a model needs only one plan. The contents of the
    /// rows after its frames are unspecified.
    pub padded: i32,
    reserved: i32,
}

/// Makes a group, which takes its own references to the feeds.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_new(
    feeds: Items<Handle<lowtide_feed>>,
    feed_count: usize,
    options: Versioned<lowtide_feed_group_options>,
    group: Out<Handle<lowtide_feed_group>>,
) -> Status {
    with_result(group, || {
        let options = options.read("lowtide_feed_group_options")?;
        check_reserved(options.reserved)?;
        let feeds = feeds.get(feed_count, "the feeds")?.iter().map(|feed| Ok(feed.get("a feed")?.feed.clone()));
        let mut group = FeedGroup::new(&feeds.collect::<Result<Vec<_>>>()?)?;
        if let Some(patience) = seconds(options.patience, "patience")? {
            group = group.with_patience(patience);
        }
        Ok(Handle::new(lowtide_feed_group { group, is_padded: options.padded != 0 }))
    })
}

/// The result of reading a group, with at most one frame of each feed.
#[repr(C)]
pub struct lowtide_batch {
    pub struct_size: usize,
    /// The pixels, as N x H x W x 3 bytes with a row for each of `frames`, whose own tensors are then NULL. It lasts as
    /// long as a frame's tensor does. A group has room for two at a time.
    pub tensor: *const lowtide_tensor,
    pub frames: *const *const lowtide_frame,
    pub frame_count: usize,
}

/// Reads frames of one size and stacks them on the device. The batch is NULL when all feeds have ended, and the timeout
/// works as in `lowtide_feed_read`. A feed's failure is returned once, and the next read goes on with the others.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_read(
    group: Handle<lowtide_feed_group>,
    timeout: f64,
    batch: Out<Record<lowtide_batch>>,
) -> Status {
    with_result(batch, || {
        let lowtide_feed_group { group, is_padded } = group.get("the group")?;
        let Some(batch) = group.read(read_timeout(timeout)?)? else { return Ok(Record::default()) };
        let frames =
            batch.rows().iter().map(|row| lowtide_frame::without_tensor(row.feed, row.number, row.time)).collect();
        let tensor = if *is_padded { batch.into_padded_tensor() } else { batch.into_tensor() };
        Ok(Record::new(|parts| lowtide_batch::new(store_tensor(tensor, parts), frames, parts)))
    })
}

/// Reads frames without stacking them, so their sizes may differ. Each frame has its own tensor, and the batch's is
/// NULL.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_read_frames(
    group: Handle<lowtide_feed_group>,
    timeout: f64,
    batch: Out<Record<lowtide_batch>>,
) -> Status {
    with_result(batch, || {
        let read = group.get("the group")?.group.read_frames(read_timeout(timeout)?)?;
        let Some(read) = read else { return Ok(Record::default()) };
        Ok(Record::new(|parts| {
            let frames = read.into_iter().map(|(feed, frame)| lowtide_frame::of(frame, feed, parts)).collect();
            lowtide_batch::new(null(), frames, parts)
        }))
    })
}

/// Frees a batch and its frames.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_batch_free(batch: Record<lowtide_batch>) {
    ignoring_panics(|| batch.free());
}

/// Closes all the group's feeds.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_close(group: Handle<lowtide_feed_group>) -> Status {
    attempt(|| group.get("the group").map(|handle| handle.group.close()))
}

/// Frees the group, and with it the group's references to its feeds.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_free(group: Handle<lowtide_feed_group>) {
    ignoring_panics(|| group.free());
}

// SAFETY: the struct is `repr(C)`, starts with its size, and holds only numbers, for which any bytes are valid.
unsafe impl Extensible for lowtide_feed_group_options {
    const FIRST_SIZE: usize = 24;
}

impl lowtide_batch {
    fn new(tensor: *const lowtide_tensor, frames: Vec<lowtide_frame>, parts: &mut Parts) -> Self {
        Self { struct_size: size_of::<Self>(), tensor, frame_count: frames.len(), frames: parts.pointers(frames) }
    }
}
