//! A missing H.264 reference leaves a gap in the frame numbers. What is sound afterwards depends on where decoding
//! starts again.
//!
//! An IDR picture is a clean start. A recovery point (clause D.2.8) promises that pictures are right from a stated one
//! on, in the order of display. Any other I picture promises nothing, since later ones may refer past it, so each of
//! those is judged by its [reference lists](super::h264_references).

use super::h264_references::References;
use super::{Break, Link, Soundness};
use crate::bitstream::h264::{OrderCount, Picture};
use crate::bitstream::{RecoveryPoint, unwrap_order};

#[derive(Default)]
pub(super) struct Chain {
    /// `PrevRefFrameNum`, or `None` at the start.
    frame_number: Option<u32>,
    /// The order count of the last reference.
    order: i64,
    /// A first field that awaits its second: whether it is the bottom one, and its frame number.
    lone_field: Option<(bool, u32)>,
    references: References,
    refresh: Option<Refresh>,
    /// Pictures from this order count on are known to be sound.
    sound_from: Option<i64>,
}

/// The stretch from a recovery point to the first picture that it vouches for.
struct Refresh {
    began_at: i64,
    frame_numbers_left: u32,
}

impl Chain {
    pub fn refreshing_since(&self) -> Option<i64> {
        self.refresh.as_ref().map(|refresh| refresh.began_at)
    }

    /// Takes a frame, a field or both fields.
    pub fn add(&mut self, fields: &[Picture], recovery: Option<RecoveryPoint>, ticket: i64) -> Result<Link, Break> {
        let mut link = self.add_picture(&fields[0], recovery, ticket)?;
        if let Some(second) = fields.get(1) {
            let soundness = self.add_picture(second, None, ticket)?.soundness;
            link.soundness = if link.soundness == Soundness::Sound { soundness } else { link.soundness };
        }
        Ok(link)
    }

    fn add_picture(&mut self, picture: &Picture, recovery: Option<RecoveryPoint>, ticket: i64) -> Result<Link, Break> {
        let is_second_field = match self.lone_field.take() {
            None => false,
            Some((is_bottom, number)) if (picture.field, picture.frame_number) == (Some(!is_bottom), number) => true,
            Some(_) => return Err(Break::Field),
        };
        let is_start = self.frame_number.is_none();
        if picture.is_idr {
            *self = Self { sound_from: Some(i64::MIN), ..Self::default() };
        } else if is_start {
            self.references = References::unknown(picture);
        }
        let has_gap = !is_second_field && self.follow_number(picture)?;
        let order = self.order_of(picture);
        let mut sound_since = (picture.is_idr || (is_start && recovery.is_none())).then_some(ticket);
        if !picture.is_idr && !is_second_field {
            sound_since = self.follow_refresh(picture, recovery, order, ticket).or(sound_since);
        }
        let is_sound = self.sound_from.is_some_and(|from| order >= from) || self.references.suffice(picture, order);
        if has_gap && !is_sound {
            return Err(Break::Picture);
        }
        let mut number = picture.frame_number;
        if picture.marking.is_some() || is_start {
            self.order = order;
            if self.references.mark(picture, order, is_sound, is_second_field) {
                // It has forgotten every reference, and the counts start again.
                (number, self.order, self.sound_from) = (0, 0, is_sound.then_some(i64::MIN));
            }
            // A picture that is not a reference has the number that the next reference will have.
            self.frame_number = Some((number + picture.period - u32::from(picture.marking.is_none())) % picture.period);
        }
        self.lone_field = picture.field.filter(|_| !is_second_field).map(|is_bottom| (is_bottom, number));
        let soundness = match (is_sound, &self.refresh) {
            (true, _) => Soundness::Sound,
            (false, Some(_)) => Soundness::Refreshing,
            (false, None) => Soundness::Unsound,
        };
        Ok(Link { is_second_field, soundness, sound_since })
    }

    /// Tells whether it follows a gap that the stream allows, as one does that has had a temporal layer taken out.
    fn follow_number(&mut self, picture: &Picture) -> Result<bool, Break> {
        let Some(last) = self.frame_number else { return Ok(false) };
        match picture.frame_number.wrapping_sub(last) % picture.period {
            // Two references in a row have one number if an IDR picture was lost between them.
            0 if picture.marking.is_some() && last != 0 => Err(Break::Picture),
            0 | 1 => Ok(false),
            step if picture.allows_gaps => {
                self.references.add_missing(picture, step - 1, self.order);
                self.frame_number = Some((picture.frame_number + picture.period - 1) % picture.period);
                (self.sound_from, self.refresh) = (None, None);
                Ok(true)
            }
            _ => Err(Break::Picture),
        }
    }

    /// Its place in the order of display. Where counts are implied, a B picture is taken to stand just before the last
    /// reference, and any other after it.
    fn order_of(&self, picture: &Picture) -> i64 {
        match picture.order_count {
            OrderCount::Stated { low_bits, period } => unwrap_order(self.order, low_bits.into(), period.into()),
            OrderCount::Implied if picture.is_bidirectional() && picture.marking.is_none() => self.order - 1,
            OrderCount::Implied => self.order + 2,
        }
    }

    /// If a refresh ends with this picture, gives the ticket at which it began.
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
            // The count starts from this picture's number, which the next reference shares if this is not one.
            let frame_numbers_left = frame_numbers + u32::from(frame_numbers > 0 && picture.marking.is_none());
            self.refresh = Some(Refresh { began_at: ticket, frame_numbers_left });
        }
        let done = self.refresh.take_if(|refresh| refresh.frame_numbers_left == 0)?;
        self.sound_from.get_or_insert(order);
        Some(done.began_at)
    }
}
