//! Tests that no wrong frame is delivered after a loss, and that every frame which is left out is counted.

use crate::setup::Setup;
use crate::support::*;

scenarios!(a_missing_reference_is_noticed, a_gradual_refresh_is_waited_for, an_open_group_loses_only_its_leaders);
scenarios!(a_missing_slice_is_noticed, b_frames_of_a_damaged_frame_are_skipped, a_plain_i_picture_is_no_clean_start);
scenarios!(a_missing_h265_picture_is_noticed, a_gap_that_is_allowed_still_counts_if_it_is_needed);
scenarios!(on_cpu, "needs libavcodec": no_single_loss_lets_a_wrong_frame_through);

const SEI: u8 = 6;

fn kind(nal: &[u8]) -> u8 {
    nal[0] & 0x1f
}

fn frames(ranges: &[std::ops::Range<usize>]) -> Vec<usize> {
    ranges.iter().cloned().flatten().collect()
}

/// Only the slice is removed, so nothing else in the stream shows the loss.
fn a_missing_slice_is_noticed(setup: &Setup) {
    for (name, slice) in [("camera.h264", 1), ("sliced.h265", 1), ("sliced.h265", 2)] {
        let mut pictures = pictures(name);
        pictures[8].remove(slice);
        assert_eq!(outcome(setup, name, &pictures), (frames(&[0..8, 12..24]), 1, 4), "{name} without slice {slice}");
    }
    // Without its first slice, the rest of the picture is taken as part of the previous one, which is then lost too.
    for name in ["camera.h264", "sliced.h265"] {
        let mut pictures = pictures(name);
        pictures[8].remove(0);
        assert_eq!(outcome(setup, name, &pictures), (frames(&[0..7, 12..24]), 1, 4), "{name}");
    }
}

/// The damaged picture is the sixth in decoding order. It is displayed ninth, after three B-frames that depend on it.
fn b_frames_of_a_damaged_frame_are_skipped(setup: &Setup) {
    for name in ["open.h264", "open.h265"] {
        let mut pictures = pictures(name);
        pictures[5].pop();
        assert_eq!(outcome(setup, name, &pictures), (frames(&[0..5, 12..24]), 1, 7), "{name}");
    }
}

fn a_missing_h265_picture_is_noticed(setup: &Setup) {
    for (name, lost, expected) in [
        ("sliced.h265", 8, (frames(&[0..8, 12..24]), 1, 3)),
        // This one is an IDR picture.
        ("sliced.h265", 6, (frames(&[0..6, 12..24]), 1, 5)),
        ("open.h265", 5, (frames(&[0..5, 12..24]), 1, 6)),
        // Nothing depends on this B-frame.
        ("open.h265", 3, (frames(&[0..1, 2..24]), 0, 0)),
    ] {
        let mut pictures = pictures(name);
        pictures.remove(lost);
        assert_eq!(outcome(setup, name, &pictures), expected, "{name} without picture {lost}");
    }
}

fn a_plain_i_picture_is_no_clean_start(setup: &Setup) {
    // The ninth picture is a plain I picture, and those after it refer to pictures before it.
    let mut cut = pictures("cut.h264");
    cut.remove(3);
    assert_eq!(outcome(setup, "cut.h264", &cut), (frames(&[0..3, 8..9, 18..24]), 1, 13));
    // This I picture has lost its recovery point, but the reference lists show that only its leading pictures refer to
    // earlier ones.
    let mut open = pictures("open.h264").split_off(9);
    open[0].retain(|nal| kind(nal) != SEI);
    assert_eq!(outcome(setup, "open.h264", &open), ((12..24).collect(), 0, 3));
}

fn a_gap_that_is_allowed_still_counts_if_it_is_needed(setup: &Setup) {
    let mut pictures = pictures("camera.h264");
    for set in pictures.iter_mut().flatten().filter(|nal| kind(nal) == 7) {
        // Set `gaps_in_frame_num_value_allowed_flag`.
        set[6] |= 0x40;
    }
    assert_eq!(outcome(setup, "camera.h264", &pictures), ((0..24).collect(), 0, 0));
    pictures.remove(8);
    assert_eq!(outcome(setup, "camera.h264", &pictures), (frames(&[0..8, 12..24]), 1, 3));
}

fn no_single_loss_lets_a_wrong_frame_through(setup: &Setup) {
    for name in ["camera.h264", "cut.h264", "open.h264", "refresh.h264", "sliced.h265", "open.h265"] {
        let whole = pictures(name);
        // The first pictures are kept, so that there is always something to play.
        for lost in 2..whole.len() {
            let (mut without_picture, mut without_slice) = (whole.clone(), whole.clone());
            without_picture.remove(lost);
            without_slice[lost].pop();
            for pictures in [without_picture, without_slice] {
                let (seen, ..) = outcome(setup, name, &pictures);
                assert!(seen.len() < 24 && seen.is_sorted(), "{name} at {lost}: {seen:?}");
            }
        }
    }
}

fn a_missing_reference_is_noticed(setup: &Setup) {
    // Picture 8 is a P picture, and picture 6 is an IDR picture.
    for (lost, skipped) in [(8, 3), (6, 5)] {
        let mut pictures = pictures("camera.h264");
        pictures.remove(lost);
        assert_eq!(outcome(setup, "camera.h264", &pictures), ((0..lost).chain(12..24).collect(), 1, skipped));
    }
    let mut pictures = pictures("open.h264");
    pictures.remove(5);
    assert_eq!(outcome(setup, "open.h264", &pictures), ((0..5).chain(12..24).collect(), 1, 6));
}

/// Three B-frames are decoded after the second key frame and displayed before it. They also depend on the previous
/// group of pictures, so they are lost when playback starts at that key frame.
fn an_open_group_loses_only_its_leaders(setup: &Setup) {
    for name in ["open.h264", "open.h265"] {
        assert_eq!(outcome(setup, name, &pictures(name).split_off(9)), ((12..24).collect(), 0, 3), "{name}");
    }
}

/// A refresh starts at every eighth frame, and is complete seven frames later.
fn a_gradual_refresh_is_waited_for(setup: &Setup) {
    let mut pictures = pictures("refresh.h264");
    // The frame numbers wrap at the first picture of the second refresh.
    assert_eq!(outcome(setup, "refresh.h264", &pictures[16..].to_vec()), (vec![23], 0, 7));
    pictures.remove(3);
    let expected = (frames(&[0..3, 15..24]), 1, 11);
    assert_eq!(outcome(setup, "refresh.h264", &pictures), expected);
    for sei in pictures.iter_mut().flatten().filter(|nal| kind(nal) == SEI) {
        let private_message = [5, 17].into_iter().chain([b'A'; 17]);
        sei.splice(1..1, private_message);
    }
    assert_eq!(outcome(setup, "refresh.h264", &pictures), expected);
}
