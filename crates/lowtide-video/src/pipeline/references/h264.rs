//! Detects lost H.264 pictures, and decides which later pictures are intact.
//!
//! A lost reference picture usually leaves a gap in the frame numbers. Those numbers wrap, and restart at each IDR
//! picture, so they sometimes continue by chance. Picture order counts that jump back then reveal a lost IDR picture.
//!
//! What is intact after a loss depends on where decoding restarts. An IDR picture is a clean start. A recovery point
//! (clause D.2.8) promises that the pictures are correct from a stated one onwards, in display order. Any other I
//! picture promises nothing, because later pictures may refer to ones before it. Each of those is therefore judged by
//! its [reference lists](super::h264_lists).

use std::collections::VecDeque;

use super::h264_lists::References;
use super::{Assessment, Integrity, Loss, MAX_REORDERED};
use crate::bitstream::h264::{OrderCount, Picture};
use crate::bitstream::{RecoveryPoint, unwrap_order};

#[derive(Default)]
pub(super) struct Tracker {
    /// The standard's `PrevRefFrameNum`, or `None` before the first picture.
    frame_number: Option<u32>,
    /// The picture order count of the last reference picture.
    order: i64,
    /// The stated order counts of the last few frames since the counts restarted, newest first.
    recent: VecDeque<i64>,
    /// A first field whose second field has not come yet: whether it is the bottom field, and its frame number.
    lone_field: Option<(bool, u32)>,
    references: References,
    refresh: Option<Refresh>,
    /// Pictures with this order count or a higher one are known to be intact.
    intact_from: Option<i64>,
}

/// A gradual refresh in progress. It lasts from a recovery point to the first picture that is promised to be correct.
struct Refresh {
    /// The ticket of the picture that had the recovery point.
    began_at: i64,
    frame_numbers_left: u32,
}

impl Tracker {
    /// Returns the ticket at which the refresh in progress began.
    pub fn refreshing_since(&self) -> Option<i64> {
        self.refresh.as_ref().map(|refresh| refresh.began_at)
    }

    /// Adds an access unit, which holds a frame, one field or both fields.
    pub fn add(
        &mut self,
        fields: &[Picture],
        recovery: Option<RecoveryPoint>,
        ticket: i64,
    ) -> Result<Assessment, Loss> {
        let mut assessment = self.add_picture(&fields[0], recovery, ticket)?;
        if let Some(second) = fields.get(1) {
            let integrity = self.add_picture(second, None, ticket)?.integrity;
            assessment.integrity =
                if assessment.integrity == Integrity::Intact { integrity } else { assessment.integrity };
        }
        Ok(assessment)
    }

    fn add_picture(
        &mut self,
        picture: &Picture,
        recovery: Option<RecoveryPoint>,
        ticket: i64,
    ) -> Result<Assessment, Loss> {
        let is_second_field = match self.lone_field.take() {
            None => false,
            Some((is_bottom, number)) if (picture.field, picture.frame_number) == (Some(!is_bottom), number) => true,
            Some(_) => return Err(Loss::Field),
        };
        let is_start = self.frame_number.is_none();
        if picture.is_idr {
            *self = Self { intact_from: Some(i64::MIN), ..Self::default() };
        } else if is_start {
            self.references = References::unknown(picture);
        }
        let has_gap = !is_second_field && self.follow_number(picture)?;
        let order = self.order_of(picture);
        if !is_second_field && picture.order_count != OrderCount::Implied {
            self.follow_order(order)?;
        }
        let mut intact_since = (picture.is_idr || (is_start && recovery.is_none())).then_some(ticket);
        if !picture.is_idr && !is_second_field {
            intact_since = self.follow_refresh(picture, recovery, order, ticket).or(intact_since);
        }
        let is_intact =
            self.intact_from.is_some_and(|from| order >= from) || self.references.are_intact_for(picture, order);
        if has_gap && !is_intact {
            return Err(Loss::Picture);
        }
        let mut number = picture.frame_number;
        if picture.marking.is_some() || is_start {
            self.order = order;
            if self.references.mark(picture, order, is_intact, is_second_field) {
                // The picture has cleared all references (memory management operation 5), which restarts both counts.
                (number, self.order, self.intact_from) = (0, 0, is_intact.then_some(i64::MIN));
                self.recent.clear();
            }
            // A non-reference picture has the frame number that the next reference picture will have.
            self.frame_number = Some((number + picture.period - u32::from(picture.marking.is_none())) % picture.period);
        }
        self.lone_field = picture.field.filter(|_| !is_second_field).map(|is_bottom| (is_bottom, number));
        let integrity = match (is_intact, &self.refresh) {
            (true, _) => Integrity::Intact,
            (false, Some(_)) => Integrity::Refreshing,
            (false, None) => Integrity::Broken,
        };
        Ok(Assessment { is_second_field, integrity, intact_since })
    }

    /// Checks that the frame number continues. Returns `true` after a gap that the stream permits, as when a temporal
    /// layer has been removed, and fails after any other gap.
    fn follow_number(&mut self, picture: &Picture) -> Result<bool, Loss> {
        let Some(last) = self.frame_number else { return Ok(false) };
        match picture.frame_number.wrapping_sub(last) % picture.period {
            // Two consecutive reference pictures can have the same number only if an IDR picture was lost between them.
            0 if picture.marking.is_some() && last != 0 => Err(Loss::Picture),
            0 | 1 => Ok(false),
            step if picture.allows_gaps => {
                self.references.add_missing(picture, step - 1, self.order);
                self.frame_number = Some((picture.frame_number + picture.period - 1) % picture.period);
                (self.intact_from, self.refresh) = (None, None);
                self.recent.clear();
                Ok(true)
            }
            _ => Err(Loss::Picture),
        }
    }

    /// Checks that a frame's order count can follow those before it. No two frames share a count, and no frame is
    /// displayed before more than [`MAX_REORDERED`] earlier ones, so counts that do either have restarted.
    fn follow_order(&mut self, order: i64) -> Result<(), Loss> {
        let overtaken = self.recent.iter().filter(|&&earlier| earlier > order).count();
        // A count that merely stands still is tolerated, so that an encoder which never advances it can still play.
        if overtaken > MAX_REORDERED || (overtaken > 0 && self.recent.contains(&order)) {
            return Err(Loss::Picture);
        }
        self.recent.truncate(2 * MAX_REORDERED);
        self.recent.push_front(order);
        Ok(())
    }

    /// Returns the picture's position in display order. Where the counts are implied, it is an estimate: a
    /// non-reference B picture is placed just before the last reference, and any other picture after it.
    fn order_of(&self, picture: &Picture) -> i64 {
        match picture.order_count {
            OrderCount::Stated { low_bits, period } => unwrap_order(self.order, low_bits.into(), period.into()),
            OrderCount::Implied if picture.is_bidirectional() && picture.marking.is_none() => self.order - 1,
            OrderCount::Implied => self.order + 2,
        }
    }

    /// Advances the gradual refresh, or starts one. If a refresh ends with this picture, returns the ticket at which it
    /// began.
    fn follow_refresh(
        &mut self,
        picture: &Picture,
        point: Option<RecoveryPoint>,
        order: i64,
        ticket: i64,
    ) -> Option<i64> {
        if let (Some(refresh), Some(last)) =
            (&mut self.refresh, self.frame_number.filter(|_| picture.marking.is_some()))
        {
            let step = picture.frame_number.wrapping_sub(last) % picture.period;
            refresh.frame_numbers_left = refresh.frame_numbers_left.saturating_sub(step);
        }
        if let Some(RecoveryPoint { frame_numbers, .. }) = point
            && self.refresh.as_ref().is_none_or(|earlier| frame_numbers <= earlier.frame_numbers_left)
        {
            // The count starts from this picture's frame number. If this is not a reference picture, the next reference
            // has the same number, so one more step is needed.
            let frame_numbers_left = frame_numbers + u32::from(frame_numbers > 0 && picture.marking.is_none());
            self.refresh = Some(Refresh { began_at: ticket, frame_numbers_left });
        }
        let done = self.refresh.take_if(|refresh| refresh.frame_numbers_left == 0)?;
        self.intact_from.get_or_insert(order);
        Some(done.began_at)
    }
}

#[cfg(test)]
mod tests {
    use h264_reader::nal::slice::DecRefPicMarking;

    use super::*;

    /// Returns the index of the first picture that follows a loss. The first picture is an IDR picture, and the frame
    /// numbers always continue.
    fn first_loss(orders: impl IntoIterator<Item = u32>) -> Option<usize> {
        let mut tracker = Tracker::default();
        (0..).zip(orders).position(|(index, order)| {
            let picture = Picture {
                is_idr: index == 0,
                frame_number: index % 16,
                period: 16,
                allows_gaps: false,
                max_references: 1,
                field: None,
                order_count: OrderCount::Stated { low_bits: 2 * order % 256, period: 256 },
                marking: Some(DecRefPicMarking::SlidingWindow),
                lists: Vec::new(),
                slices: vec![0],
            };
            tracker.add(&[picture], None, index.into()).is_err()
        })
    }

    #[test]
    fn order_counts_that_restart_reveal_a_lost_idr_picture() {
        assert_eq!(first_loss((0..17).chain(1..17)), Some(17));
        assert_eq!(first_loss((0..49).chain(1..49)), Some(49));
    }

    #[test]
    fn order_counts_may_wrap_be_reordered_or_stand_still() {
        assert_eq!(first_loss(0..400), None);
        assert_eq!(
            first_loss([0].into_iter().chain((0..20).flat_map(|run| (17 * run + 1..=17 * run + 17).rev()))),
            None
        );
        assert_eq!(first_loss([0; 40]), None);
    }
}
