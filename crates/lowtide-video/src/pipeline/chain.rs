//! Follows pictures in the order of decoding, to tell where one is missing and from where they are sound again.

use crate::bitstream::{Coded, Order};

/// A new one starts wherever the decoder does.
#[derive(Default)]
pub(super) struct Chain {
    last: Option<Order>,
    recovery: Option<Recovery>,
    /// Only B-frames have come since decoding started at a picture that is not an IDR picture.
    is_leading: bool,
}

/// A gradual refresh of the picture that is under way.
struct Recovery {
    began_at: i64,
    frame_numbers_left: u32,
}

#[derive(Default)]
pub(super) struct Link {
    pub is_second_field: bool,
    /// It may refer to pictures from before the start, so a decoder's complaint about it means nothing.
    pub is_leading: bool,
    /// It, and what is shown after it, needs no picture before the one with this ticket.
    pub sound_since: Option<i64>,
}

impl Chain {
    /// Whether a reference picture is missing before this one.
    pub fn is_broken_by(&self, picture: &Coded) -> bool {
        let (Some(last), Some(order)) = (self.last, picture.order) else { return false };
        let Some(number) = last.counts_as.filter(|_| !order.is_idr) else { return false };
        ![number, (number + u32::from(last.is_reference)) % order.period].contains(&order.frame_number)
    }

    pub fn add(&mut self, picture: &Coded, ticket: i64) -> Link {
        let Some(order) = picture.last_order else {
            return Link { sound_since: picture.is_key.then_some(ticket), ..Link::default() };
        };
        let last = self.last.replace(order);
        if last.is_some_and(|last| is_second_field(last, order)) {
            self.last = Some(Order { lone_field: None, ..order });
            return Link { is_second_field: true, is_leading: self.is_leading, sound_since: None };
        }
        let is_idr = picture.order.is_some_and(|first| first.is_idr);
        let is_leading = self.is_leading && order.is_bidirectional;
        self.is_leading = is_leading || (last.is_none() && !is_idr);
        if let (Some(recovery), Some(last)) = (&mut self.recovery, last) {
            let step = order.frame_number.wrapping_sub(last.counts_as.unwrap_or(last.frame_number)) % order.period;
            recovery.frame_numbers_left = recovery.frame_numbers_left.saturating_sub(step);
        }
        let needed = order.recovery.filter(|_| !is_idr).unwrap_or(0);
        if picture.is_key && self.recovery.as_ref().is_none_or(|earlier| needed <= earlier.frame_numbers_left) {
            self.recovery = Some(Recovery { began_at: ticket, frame_numbers_left: needed });
        }
        let done = self
            .recovery
            .take_if(|recovery| recovery.frame_numbers_left == 0 && (order.is_reference || picture.is_key));
        Link { is_second_field: false, is_leading, sound_since: done.map(|recovery| recovery.began_at) }
    }
}

fn is_second_field(first: Order, second: Order) -> bool {
    first.lone_field.zip(second.lone_field).is_some_and(|(first, second)| first != second)
        && first.counts_as.unwrap_or(first.frame_number) == second.frame_number
        && !second.is_idr
}
