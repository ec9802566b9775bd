//! Several feeds at once

use std::ptr::null;

use lowtide::FeedGroup;
use lowtide_error::Result;

use crate::error::{Status, attempt, freeing, give};
use crate::feed::{keep, lowtide_feed, lowtide_frame, read_timeout};
use crate::feed_options::seconds;
use crate::handle::{Handle, Parts, Record};
use crate::options::check_reserved;
use crate::pointer::{Extensible, Items, Out, Versioned};
use crate::tensor::lowtide_tensor;

/// Reads several feeds of one runtime together. One that has no frame does not hold up the others.
pub struct lowtide_feed_group {
    group: FeedGroup,
    is_padded: bool,
}

#[repr(C)]
pub struct lowtide_feed_group_options {
    pub struct_size: usize,
    /// The seconds to wait for the other cameras, once one has a frame. 0 is 0.01.
    pub patience: f64,
    /// Not 0: a batch's tensor has a row for every feed, so that a model needs one plan. The rows after its frames
    /// hold anything.
    pub padded: i32,
    reserved: i32,
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_new(
    feeds: Items<Handle<lowtide_feed>>,
    feed_count: usize,
    options: Versioned<lowtide_feed_group_options>,
    group: Out<Handle<lowtide_feed_group>>,
) -> Status {
    give(group, || {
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

/// At most one frame of each feed.
#[repr(C)]
pub struct lowtide_batch {
    pub struct_size: usize,
    /// N x H x W x 3 bytes, with a row for each of `frames`, whose own tensors are then NULL. It lasts as a frame's
    /// does, and a group has room for two.
    pub tensor: *const lowtide_tensor,
    pub frames: *const *const lowtide_frame,
    pub frame_count: usize,
}

/// Frames of one size, stacked on the device, or NULL when all feeds have ended. The timeout is that of
/// `lowtide_feed_read`. A feed's failure is returned once, and the next read goes on with the others.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_read(
    group: Handle<lowtide_feed_group>,
    timeout: f64,
    batch: Out<Record<lowtide_batch>>,
) -> Status {
    give(batch, || {
        let lowtide_feed_group { group, is_padded } = group.get("the group")?;
        let Some(batch) = group.read(read_timeout(timeout)?)? else { return Ok(Record::default()) };
        let frames = batch.rows().iter().map(|row| lowtide_frame::stamp(row.feed, row.number, row.time)).collect();
        let tensor = if *is_padded { batch.into_padded_tensor() } else { batch.into_tensor() };
        Ok(Record::new(|parts| lowtide_batch::new(keep(tensor, parts), frames, parts)))
    })
}

/// The same without stacking, so that sizes may differ. Each frame has its tensor, and the batch's is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_read_frames(
    group: Handle<lowtide_feed_group>,
    timeout: f64,
    batch: Out<Record<lowtide_batch>>,
) -> Status {
    give(batch, || {
        let read = group.get("the group")?.group.read_frames(read_timeout(timeout)?)?;
        let Some(read) = read else { return Ok(Record::default()) };
        Ok(Record::new(|parts| {
            let frames = read.into_iter().map(|(feed, frame)| lowtide_frame::of(frame, feed, parts)).collect();
            lowtide_batch::new(null(), frames, parts)
        }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_batch_free(batch: Record<lowtide_batch>) {
    freeing(|| batch.free());
}

/// Closes its feeds.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_close(group: Handle<lowtide_feed_group>) -> Status {
    attempt(|| group.get("the group").map(|handle| handle.group.close()))
}

#[unsafe(no_mangle)]
pub extern "C" fn lowtide_feed_group_free(group: Handle<lowtide_feed_group>) {
    freeing(|| group.free());
}

// SAFETY: `repr(C)`, with its size first and only numbers after.
unsafe impl Extensible for lowtide_feed_group_options {
    const FIRST_SIZE: usize = 24;
}

impl lowtide_batch {
    fn new(tensor: *const lowtide_tensor, frames: Vec<lowtide_frame>, parts: &mut Parts) -> Self {
        Self { struct_size: size_of::<Self>(), tensor, frame_count: frames.len(), frames: parts.pointers(frames) }
    }
}
