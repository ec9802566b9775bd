//! Detects a lost H.264 IDR picture from the timestamps, where the headers cannot show it.
//!
//! Frame numbers restart at an IDR picture, and also wrap, usually at 16. If an IDR picture is lost just as they wrap,
//! the next picture seems to continue the old group of pictures. Most cameras' streams have no order counts that would
//! contradict that, so their headers are exactly those of an intact stream.
//!
//! A gap in the timestamps proves nothing alone, because encoders skip frames when they are busy. So a loss is reported
//! only if three signs agree:
//!
//! 1. An IDR picture was due: this group is as long as each of the two before it, all at a steady frame rate.
//! 2. The timestamps have a gap exactly there.
//! 3. The next picture has the frame number that it would have if the gap had begun with an IDR picture.
//!
//! An encoder with a fixed key frame interval never gives these signs by skipping frames, since its next picture is
//! then the IDR picture.

use crate::bitstream::{Coded, Headers};

#[derive(Default)]
pub(super) struct Cadence {
    /// The group of pictures since the last IDR picture, for as long as its frame rate is steady.
    group: Option<Group>,
    /// The number of pictures in each of the last two steady groups.
    lengths: [u64; 2],
}

struct Group {
    first_time: i64,
    last_time: i64,
    pictures: u64,
}

impl Group {
    /// Returns how many frame intervals lie between the group's last picture and `time`, or 0 if `time` is earlier.
    fn intervals_until(&self, time: i64) -> u64 {
        if self.pictures == 1 {
            return (time > self.last_time).into();
        }
        let interval = (self.last_time - self.first_time) as f64 / (self.pictures - 1) as f64;
        ((time - self.last_time) as f64 / interval).round() as u64
    }
}

impl Cadence {
    /// Records the next picture in decoding order, and returns whether an IDR picture was lost just before it.
    pub fn follows_lost_idr(&mut self, picture: &Coded, time: Option<i64>) -> bool {
        let (Headers::H264(fields), Some(time)) = (&picture.headers, time) else { return false };
        self.add(fields[0].is_idr, fields[0].frame_number, fields[0].period, time)
    }

    fn add(&mut self, is_idr: bool, frame_number: u32, period: u32, time: i64) -> bool {
        let group = self.group.take();
        if is_idr {
            self.group = Some(Group { first_time: time, last_time: time, pictures: 1 });
        }
        let Some(group) = group else { return false };
        match (is_idr, group.intervals_until(time)) {
            (true, 1) => self.lengths = [self.lengths[1], group.pictures],
            (false, 1) => {
                if group.pictures == self.lengths[1] {
                    // This group is longer than the last, so the key frame interval is not fixed.
                    self.lengths = [0; 2];
                }
                self.group = Some(Group { last_time: time, pictures: group.pictures + 1, ..group });
            }
            (false, intervals @ 2..) => {
                return self.lengths == [group.pictures; 2]
                    && (intervals - 1) % u64::from(period) == frame_number.into();
            }
            _ => {}
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// Returns the pictures that are reported, in a stream with these groups and jittering timestamps. The pictures in
    /// `lost` are left out, and the encoder skips `pause.1` frames before the picture `pause.0`.
    fn reported(groups: &[u32], lost: Range<i64>, pause: (i64, i64)) -> Vec<i64> {
        let (mut cadence, mut reported) = (Cadence::default(), Vec::new());
        for (index, position) in (0..).zip(groups.iter().flat_map(|&length| 0..length)) {
            let time = 40_000 * (index + if index >= pause.0 { pause.1 } else { 0 }) + 3000 * (index % 3);
            if !lost.contains(&index) && cadence.add(position == 0, position % 16, 16, time) {
                reported.push(index);
            }
        }
        reported
    }

    #[test]
    fn a_lost_idr_picture_is_reported_although_the_frame_numbers_continue() {
        assert_eq!(reported(&[17; 5], 51..52, (0, 0)), [52]);
        assert_eq!(reported(&[50; 5], 150..152, (0, 0)), [152]);
    }

    #[test]
    fn an_encoder_that_skips_frames_has_lost_nothing() {
        for groups in [[17; 5], [50; 5], [30, 9, 17, 40, 33]] {
            for pause in (0..250).flat_map(|before| (0..20).map(move |frames| (before, frames))) {
                assert_eq!(reported(&groups, 0..0, pause), [], "{groups:?} with {pause:?}");
            }
        }
        assert_eq!(reported(&[17, 17, 17, 40], 0..0, (0, 0)), []);
    }
}
