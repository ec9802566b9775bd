//! The eight ways in which a picture can be laid on a screen.

use lowtide_error::{Error, error};

/// What makes a picture upright.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orientation {
    /// Left and right change places before it is turned.
    pub is_mirrored: bool,
    /// Clockwise, from 0 to 3.
    pub quarter_turns: u8,
}

impl Orientation {
    pub(crate) const UPRIGHT: Self = Self { is_mirrored: false, quarter_turns: 0 };

    /// A flip from left to right and one from top to bottom, and then a rotation. `None` if that leaves a slant.
    pub(crate) fn new((flips_across, flips_down): (bool, bool), degrees_clockwise: f64) -> Option<Self> {
        // Flipping from top to bottom is mirroring and half a turn.
        let turns = degrees_clockwise / 90.0 + if flips_down { 2.0 } else { 0.0 };
        // A writer may have worked the angle out from a matrix, or rounded it to 16 bits.
        ((turns - turns.round()).abs() < 1e-3).then(|| Self {
            is_mirrored: flips_across != flips_down,
            quarter_turns: turns.round().rem_euclid(4.0) as u8 % 4,
        })
    }
}

pub(crate) fn slanted() -> Error {
    error!(Feed, "its video is to be shown at a slant. Encode it again: ffmpeg -i FILE video.mp4")
}
