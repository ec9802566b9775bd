//! Which pictures reach the caller. They come out of the decoder later than they went in, and are known by their times.

use std::collections::VecDeque;

/// More than a decoder can hold back.
const REMEMBERED: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Sound,
    Hidden,
    Damaged,
    /// It follows a damaged picture, with no key frame between them.
    Tainted,
}

#[derive(Default)]
pub(super) struct Screen {
    hidden: VecDeque<i64>,
    keys: VecDeque<i64>,
    damaged_at: Option<i64>,
}

impl Screen {
    pub fn expect(&mut self, time: i64, is_key: bool, is_shown: bool) {
        for (times, applies) in [(&mut self.keys, is_key), (&mut self.hidden, !is_shown)] {
            if applies {
                times.truncate(REMEMBERED - 1);
                times.push_front(time);
            }
        }
    }

    pub fn judge(&mut self, time: i64, is_damaged: bool) -> Verdict {
        self.damaged_at.take_if(|damaged| self.keys.iter().any(|&key| *damaged < key && key <= time));
        let was_tainted = self.damaged_at.is_some();
        if is_damaged {
            self.damaged_at = Some(time);
        }
        match (self.hidden.contains(&time), was_tainted, is_damaged) {
            (true, ..) => Verdict::Hidden,
            (_, true, _) => Verdict::Tainted,
            (_, _, true) => Verdict::Damaged,
            _ => Verdict::Sound,
        }
    }
}
