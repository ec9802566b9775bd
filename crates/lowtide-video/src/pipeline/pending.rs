//! Keeps a record of each picture that is inside the decoder.
//!
//! Pictures come out of the decoder later than they went in, in another order, or not at all. Each is recognised by its
//! ticket, which numbers the pictures in decoding order. When one comes out damaged, the output is *tainted*: nothing
//! is delivered until a picture comes out that is known not to depend on it.

use std::collections::VecDeque;

use crate::bitstream::DisplayOrientation;

/// A picture that has not come out after this many others have gone in is assumed lost.
const LONGEST_WAIT: i64 = 256;

/// What was known about a picture when it went into the decoder.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub ticket: i64,
    pub time: Option<i64>,
    pub is_shown: bool,
    /// Whether the decoder had every reference that the picture needs, as far as the headers tell.
    pub is_intact: bool,
    pub orientation: Option<DisplayOrientation>,
    /// This picture, and all that are displayed after it, need no picture from before this ticket.
    pub intact_since: Option<i64>,
}

#[derive(Default)]
pub(super) struct PendingPictures {
    /// The pictures that are in the decoder, sorted by ticket.
    waiting: VecDeque<Entry>,
    /// The ticket of the last picture that came out damaged, for as long as the output is tainted.
    taint: Option<i64>,
    /// The number of pictures that should have been shown but never came out.
    withheld: u64,
}

impl PendingPictures {
    /// Records a picture that is about to go into the decoder.
    pub fn insert(&mut self, entry: Entry) {
        self.give_up_before(entry.ticket - LONGEST_WAIT);
        self.waiting.push_back(entry);
    }

    /// Takes the record of a picture that has come out, and ends the taint if the picture is a clean start. Returns
    /// `None` if the picture was withdrawn or given up.
    pub fn take_output(&mut self, ticket: i64) -> Option<Entry> {
        let entry = self.withdraw(ticket)?;
        if self.taint.take_if(|damaged| Some(*damaged) < entry.intact_since).is_some() {
            self.give_up_before(ticket);
        }
        Some(entry)
    }

    /// Removes a picture's record, so that it is never delivered. Returns `None` if it has already come out.
    pub fn withdraw(&mut self, ticket: i64) -> Option<Entry> {
        self.waiting.remove(self.waiting.iter().position(|entry| entry.ticket == ticket)?)
    }

    /// Marks a picture as broken because its second field is.
    pub fn mark_broken(&mut self, ticket: i64) {
        self.waiting.iter_mut().filter(|entry| entry.ticket == ticket).for_each(|entry| entry.is_intact = false);
    }

    pub fn taint(&mut self, ticket: i64) {
        self.taint = self.taint.max(Some(ticket));
    }

    pub fn is_tainted(&self) -> bool {
        self.taint.is_some()
    }

    pub fn tainted_by(&self) -> Option<i64> {
        self.taint
    }

    /// Gives up every record, once the decoder has been drained.
    pub fn clear(&mut self) {
        self.give_up_before(i64::MAX);
        self.taint = None;
    }

    /// Returns the number of pictures that were given up since the last call.
    pub fn take_withheld(&mut self) -> u64 {
        std::mem::take(&mut self.withheld)
    }

    fn give_up_before(&mut self, ticket: i64) {
        while let Some(entry) = self.waiting.pop_front_if(|entry| entry.ticket < ticket) {
            self.withheld += u64::from(entry.is_shown);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The decoder here outputs every picture, even a damaged one, as NVDEC does.
    #[test]
    fn pictures_are_tainted_until_a_later_refresh_is_done() {
        let mut pending = PendingPictures::default();
        pending.taint(1);
        for (ticket, intact_since) in [(2, None), (3, Some(1)), (4, Some(2)), (5, None), (6, None)] {
            pending.insert(Entry {
                ticket,
                time: None,
                is_shown: true,
                is_intact: true,
                orientation: None,
                intact_since,
            });
        }
        let are_intact = [2, 3, 5, 4, 6].map(|ticket| pending.take_output(ticket).is_some() && !pending.is_tainted());
        assert_eq!((are_intact, pending.take_withheld()), ([false, false, false, true, true], 0));
    }
}
