//! Which pictures reach the caller. They come out of the decoder later than they went in, in another order, or not at
//! all, and are known by their tickets, which count them in the order of decoding.

use std::collections::VecDeque;

use crate::bitstream::DisplayOrientation;

/// A picture that has not come out after so many others never will.
const LONGEST_WAIT: i64 = 256;

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub ticket: i64,
    pub time: Option<i64>,
    pub is_shown: bool,
    /// The decoder had all that it needs, as far as its headers tell.
    pub is_sound: bool,
    pub orientation: Option<DisplayOrientation>,
    /// It, and what is shown after it, needs no picture before the one with this ticket.
    pub sound_since: Option<i64>,
}

#[derive(Default)]
pub(super) struct Screen {
    /// Those that are in the decoder, by ticket.
    waiting: VecDeque<Entry>,
    /// The last picture that came out damaged, until one comes out that does not need it.
    taint: Option<i64>,
    /// Pictures that were to be shown, and never came out.
    withheld: u64,
}

impl Screen {
    pub fn expect(&mut self, entry: Entry) {
        self.give_up_before(entry.ticket - LONGEST_WAIT);
        self.waiting.push_back(entry);
    }

    /// What is known of a picture that has come out. Nothing, if it has been given up.
    pub fn admit(&mut self, ticket: i64) -> Option<Entry> {
        let entry = self.withdraw(ticket)?;
        if self.taint.take_if(|damaged| Some(*damaged) < entry.sound_since).is_some() {
            self.give_up_before(ticket);
        }
        Some(entry)
    }

    /// Keeps a picture from the caller, unless it has come out already.
    pub fn withdraw(&mut self, ticket: i64) -> Option<Entry> {
        self.waiting.remove(self.waiting.iter().position(|entry| entry.ticket == ticket)?)
    }

    /// The picture's second field is not sound.
    pub fn spoil(&mut self, ticket: i64) {
        self.waiting.iter_mut().filter(|entry| entry.ticket == ticket).for_each(|entry| entry.is_sound = false);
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

    /// The decoder is empty.
    pub fn clear(&mut self) {
        self.give_up_before(i64::MAX);
        self.taint = None;
    }

    /// How many were withheld since the last call.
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

    /// As with NVDEC, which withholds nothing.
    #[test]
    fn pictures_are_tainted_until_a_later_refresh_is_done() {
        let mut screen = Screen::default();
        screen.taint(1);
        for (ticket, sound_since) in [(2, None), (3, Some(1)), (4, Some(2)), (5, None), (6, None)] {
            screen.expect(Entry { ticket, time: None, is_shown: true, is_sound: true, orientation: None, sound_since });
        }
        let are_sound = [2, 3, 5, 4, 6].map(|ticket| screen.admit(ticket).is_some() && !screen.is_tainted());
        assert_eq!((are_sound, screen.take_withheld()), ([false, false, false, true, true], 0));
    }
}
