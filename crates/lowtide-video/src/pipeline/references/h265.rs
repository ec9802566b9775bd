//! Detects lost H.265 pictures.
//!
//! Each picture lists the pictures that it needs by their order counts (clauses 8.3.1 and 8.3.2). Comparing that list
//! with the pictures that were decoded reveals a missing one at once.

use std::collections::VecDeque;

use super::{Assessment, Integrity, Loss, MAX_REORDERED};
use crate::bitstream::h265::{Picture, Reference};
use crate::bitstream::unwrap_order;

#[derive(Default)]
pub(super) struct Tracker {
    /// The order count from which the next one is derived, or `None` before the first picture.
    anchor: Option<i64>,
    /// The order counts of the pictures that the decoder keeps.
    kept: Vec<i64>,
    /// The order counts of the last few pictures since a random access point, newest first.
    recent: VecDeque<i64>,
    follows_idr: bool,
}

impl Tracker {
    pub fn add(&mut self, picture: &Picture, ticket: i64) -> Result<Assessment, Loss> {
        let anchor = self.anchor.filter(|_| !picture.starts_sequence());
        let order = anchor.map_or(picture.low_bits, |anchor| unwrap_order(anchor, picture.low_bits, picture.period));
        if anchor.is_none() {
            self.kept.clear();
        }
        if picture.is_random_access() {
            self.recent.clear();
            self.follows_idr = picture.is_idr();
        }
        let is_named = |reference: Reference, kept: i64| match reference {
            Reference::Distance(distance) => kept == order + distance,
            Reference::LowBits(low_bits) => kept.rem_euclid(picture.period) == low_bits,
        };
        // Some encoders give the first pictures after an IDR picture their usual set, which reaches back before it.
        let never_existed = |reference| {
            matches!(reference, Reference::Distance(distance) if order + distance < 0)
                && self.follows_idr
                && !picture.is_leading()
        };
        let is_missing = |&(reference, is_used): &(Reference, bool)| {
            is_used && !never_existed(reference) && !self.kept.iter().any(|&kept| is_named(reference, kept))
        };
        if !picture.is_random_access() && picture.references.iter().any(is_missing) {
            let assessment = Assessment { integrity: Integrity::Unused, ..Assessment::default() };
            return if picture.may_look_back() { Ok(assessment) } else { Err(Loss::Picture) };
        }
        // After a lost IDR picture the order counts restart, so the references may match older pictures by chance. The
        // picture's own count then repeats an earlier one, or lies too far back.
        let overtaken = self.recent.iter().filter(|&&earlier| earlier > order).count();
        if !picture.references.is_empty() && (self.recent.contains(&order) || overtaken > MAX_REORDERED) {
            return Err(Loss::Picture);
        }
        self.kept.retain(|&kept| picture.references.iter().any(|&(reference, _)| is_named(reference, kept)));
        self.kept.truncate(2 * MAX_REORDERED);
        self.kept.push(order);
        self.recent.truncate(2 * MAX_REORDERED);
        self.recent.push_front(order);
        if picture.anchors_order() || anchor.is_none() {
            self.anchor = Some(order);
        }
        Ok(Assessment { intact_since: picture.is_random_access().then_some(ticket), ..Assessment::default() })
    }
}
