//! Models the reference frames of an H.264 stream (clause 8.2.5), and the lists of those that a slice may use (clause
//! 8.2.4).
//!
//! The model errs towards calling a picture broken: every entry of a slice's lists counts as used, and a field stands
//! for its whole frame. It is consulted only when no IDR picture or recovery point guarantees the picture.

use h264_reader::nal::slice::{DecRefPicMarking, MemoryManagementControlOperation as Operation};

use crate::bitstream::h264::{Change, Lists, Picture};

/// The frames that are marked as references, in decoding order.
#[derive(Default)]
pub(super) struct References(Vec<Frame>);

#[derive(Clone, Copy)]
struct Frame {
    name: Name,
    order: i64,
    is_intact: bool,
}

/// How slice headers identify a reference frame.
#[derive(Clone, Copy, PartialEq)]
enum Name {
    /// A short-term reference, with its frame number.
    ShortTerm(u32),
    /// A long-term reference, with its index.
    LongTerm(u32),
    /// A frame from before the point at which decoding started.
    Unknown,
}

impl Frame {
    fn long_term_index(&self) -> Option<u32> {
        if let Name::LongTerm(index) = self.name { Some(index) } else { None }
    }
}

/// Converts the picture numbers in a slice header to the names of frames. In a field's header they count fields.
struct Numbering {
    /// The standard's `CurrPicNum`. Picture numbers wrap at `period`, which is its `MaxPicNum`.
    current: i64,
    period: i64,
    is_field: bool,
}

impl Numbering {
    fn of(picture: &Picture) -> Self {
        let is_field = picture.field.is_some();
        let [number, period] = [picture.frame_number, picture.period].map(|n| i64::from(n) << u8::from(is_field));
        Self { current: number + i64::from(is_field), period, is_field }
    }

    fn short_term(&self, distance: i64) -> Name {
        Name::ShortTerm((self.current + distance).rem_euclid(self.period) as u32 >> u8::from(self.is_field))
    }

    fn long_term(&self, number: u32) -> Name {
        Name::LongTerm(number >> u8::from(self.is_field))
    }
}

impl References {
    /// Returns the state for starting to decode at `picture`, in which every possible reference is unknown.
    pub fn unknown(picture: &Picture) -> Self {
        Self(vec![Frame { name: Name::Unknown, order: i64::MIN, is_intact: false }; picture.max_references])
    }

    /// Adds the `count` missing frames whose numbers come just before `picture`'s.
    pub fn add_missing(&mut self, picture: &Picture, count: u32, order: i64) {
        for distance in (1..=count.min(picture.max_references as u32)).rev() {
            let name = Name::ShortTerm(picture.frame_number.wrapping_sub(distance) % picture.period);
            self.push(Frame { name, order, is_intact: false }, picture.max_references);
        }
    }

    /// Whether every frame that `picture` may refer to is intact.
    pub fn are_intact_for(&self, picture: &Picture, order: i64) -> bool {
        let numbering = Numbering::of(picture);
        picture.lists.iter().all(|Lists { lengths, changes }| {
            let initial = self.initial_lists(picture, lengths[1] > 0, order);
            initial
                .into_iter()
                .zip(lengths)
                .zip(changes)
                .all(|((list, &len), changes)| self.is_list_intact(list, len, changes, &numbering))
        })
    }

    /// Builds the two reference lists as they are before any modification (clause 8.2.4.2).
    fn initial_lists(&self, picture: &Picture, is_bidirectional: bool, order: i64) -> [Vec<Frame>; 2] {
        let (mut long_term, mut first): (Vec<Frame>, Vec<Frame>) =
            self.0.iter().rev().partition(|frame| frame.long_term_index().is_some());
        long_term.sort_by_key(Frame::long_term_index);
        let mut second = Vec::new();
        if is_bidirectional {
            first.sort_by_key(|frame| (frame.order > order, frame.order.abs_diff(order)));
            second = first.clone();
            second.sort_by_key(|frame| frame.order <= order);
        }
        let mut lists = [first, second].map(|short_term| [short_term, long_term.clone()].concat());
        if lists[1].len() > 1 && lists[0].iter().map(|frame| frame.name).eq(lists[1].iter().map(|frame| frame.name)) {
            lists[1].swap(0, 1);
        }
        // A second field may refer to the first field of its own frame. That is left out, because the two fields are
        // judged together anyway.
        let own = picture.field.map(|_| Name::ShortTerm(picture.frame_number));
        lists.iter_mut().for_each(|list| list.retain(|frame| Some(frame.name) != own));
        lists
    }

    /// Whether the first `len` entries of a list are intact, once `changes` have been applied to the initial list
    /// `rest`.
    fn is_list_intact(&self, mut rest: Vec<Frame>, len: usize, changes: &[Change], numbering: &Numbering) -> bool {
        let (mut distance, mut places) = (0, len.saturating_sub(changes.len()));
        for change in changes {
            let name = match *change {
                Change::ShortTerm(step) => {
                    distance += step;
                    numbering.short_term(distance)
                }
                Change::LongTerm(number) => numbering.long_term(number),
            };
            if !self.0.iter().any(|frame| frame.name == name && frame.is_intact) {
                return false;
            }
            rest.retain(|frame| frame.name != name);
        }
        if numbering.is_field {
            places = places.div_ceil(2);
        }
        rest.iter().take(places).all(|frame| frame.is_intact)
    }

    /// Applies a picture's reference marking, and returns whether it cleared all references.
    pub fn mark(&mut self, picture: &Picture, order: i64, is_intact: bool, is_second_field: bool) -> bool {
        let mut own = Frame { name: Name::ShortTerm(picture.frame_number), order, is_intact };
        let mut forgets_all = false;
        if is_second_field && let Some(first) = self.0.pop_if(|last| last.name == own.name) {
            own = Frame { is_intact: is_intact && first.is_intact, ..first };
        }
        match &picture.marking {
            None => return false,
            Some(DecRefPicMarking::Idr { long_term_reference_flag: true, .. }) => own.name = Name::LongTerm(0),
            Some(DecRefPicMarking::Adaptive(operations)) => {
                for operation in operations {
                    self.apply(operation, &Numbering::of(picture), &mut own);
                    forgets_all |= matches!(operation, Operation::AllRefPicturesUnused);
                }
            }
            Some(_) => {}
        }
        self.push(own, picture.max_references);
        forgets_all
    }

    /// Applies one memory management control operation (clause 8.2.5.4). `own` is the current picture's frame.
    fn apply(&mut self, operation: &Operation, numbering: &Numbering, own: &mut Frame) {
        let short_term = |less_one: u32| numbering.short_term(-1 - i64::from(less_one));
        match *operation {
            Operation::ShortTermUnusedForRef { difference_of_pic_nums_minus1: difference } => {
                // A frame that is not found must be one of the unknown ones. Fields are excepted: each field of a frame
                // has its own operation, which would remove two unknown frames for one.
                if self.remove(short_term(difference)).is_none() && !numbering.is_field {
                    self.remove(Name::Unknown);
                }
            }
            Operation::LongTermUnusedForRef { long_term_pic_num } => {
                _ = self.remove(numbering.long_term(long_term_pic_num))
            }
            Operation::ShortTermUsedForLongTerm { difference_of_pic_nums_minus1: difference, long_term_frame_idx } => {
                let name = Name::LongTerm(long_term_frame_idx);
                let frame = self.remove(short_term(difference)).or_else(|| self.remove(Name::Unknown));
                self.remove(name);
                self.0.push(Frame { name, order: i64::MIN, is_intact: frame.is_some_and(|frame| frame.is_intact) });
            }
            Operation::MaxUsedLongTermFrameRef { max_long_term_frame_idx_plus1: count } => {
                self.0.retain(|frame| frame.long_term_index().is_none_or(|index| index < count));
            }
            Operation::AllRefPicturesUnused => {
                self.0.clear();
                (own.name, own.order) = (Name::ShortTerm(0), 0);
            }
            Operation::CurrentUsedForLongTerm { long_term_frame_idx } => {
                own.name = Name::LongTerm(long_term_frame_idx);
                self.remove(own.name);
            }
        }
    }

    fn remove(&mut self, name: Name) -> Option<Frame> {
        Some(self.0.remove(self.0.iter().position(|frame| frame.name == name)?))
    }

    /// Adds a frame. If the buffer is full, the sliding window first removes the oldest short-term frame.
    fn push(&mut self, frame: Frame, max_references: usize) {
        while self.0.len() >= max_references.max(1) {
            self.0.remove(self.0.iter().position(|frame| frame.long_term_index().is_none()).unwrap_or(0));
        }
        self.0.push(frame);
    }
}
