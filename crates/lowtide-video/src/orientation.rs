//! The eight orientations that a picture can have: four rotations, each with or without mirroring.

use lowtide_error::{Error, error};

/// The transformation that makes a picture upright.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orientation {
    /// Whether left and right are exchanged, which happens before the rotation.
    pub is_mirrored: bool,
    /// The clockwise rotation in quarter turns, from 0 to 3.
    pub quarter_turns: u8,
}

impl Orientation {
    pub(crate) const UPRIGHT: Self = Self { is_mirrored: false, quarter_turns: 0 };

    /// Combines a horizontal flip, a vertical flip and then a rotation. Returns `None` if the angle is not a multiple
    /// of 90 degrees.
    pub(crate) fn new((flips_across, flips_down): (bool, bool), degrees_clockwise: f64) -> Option<Self> {
        // A vertical flip equals a horizontal flip followed by half a turn.
        let turns = degrees_clockwise / 90.0 + if flips_down { 2.0 } else { 0.0 };
        // Allow a small error, because the writer may have computed the angle from a matrix or rounded it to 16 bits.
        ((turns - turns.round()).abs() < 1e-3).then(|| Self {
            is_mirrored: flips_across != flips_down,
            quarter_turns: turns.round().rem_euclid(4.0) as u8 % 4,
        })
    }
}

pub(crate) fn slanted() -> Error {
    error!(Feed, "its video is to be shown at a slant. Encode it again: ffmpeg -i FILE video.mp4")
}
