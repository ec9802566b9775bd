//! Tests what a file or stream says about its display: which track plays, how it is cropped, and which way is up.

use lowtide::{ErrorKind, FeedOptions, Region, Result, Runtime};

use crate::setup::{Setup, assert_fails};
use crate::support::*;

scenarios!(both_matrices_are_followed, a_clean_aperture_is_cut_out, matroska_is_cropped_and_posed);
scenarios!(the_orientation_message_is_followed, the_default_track_plays);

/// A frame as rows of pixels.
#[derive(Clone, PartialEq)]
struct Grid(Vec<Vec<[u8; 3]>>);

impl Grid {
    fn of(frame: lowtide::Frame) -> Self {
        let (pixels, width) = (bytes(frame.tensor()), frame.tensor().shape()[1]);
        Self(pixels.as_chunks().0.chunks(width).map(<[_]>::to_vec).collect())
    }

    fn mirrored(self) -> Self {
        Self(self.0.into_iter().map(|row| row.into_iter().rev().collect()).collect())
    }

    /// Rotates the frame clockwise.
    fn turned(self, quarters: usize) -> Self {
        let turn =
            |grid: Self| Self((0..grid.0[0].len()).map(|x| grid.0.iter().rev().map(|row| row[x]).collect()).collect());
        (0..quarters).fold(self, |grid, _| turn(grid))
    }

    fn cut(self, [left, top, width, height]: [usize; 4]) -> Self {
        Self(self.0[top..][..height].iter().map(|row| row[left..][..width].to_vec()).collect())
    }
}

fn read(name: &str) -> Vec<u8> {
    std::fs::read(video(name)).unwrap()
}

fn first_frame(runtime: &Runtime, file: &[u8], options: &FeedOptions) -> Result<Grid> {
    runtime.open_feed(scratch(file).path(), options).map(|feed| Grid::of(next(&feed)))
}

/// Checks the whole frame, and that a crop is taken from the upright picture.
#[track_caller]
fn assert_shows(runtime: &Runtime, file: &[u8], expected: Grid) {
    assert!(first_frame(runtime, file, &FeedOptions::default()).unwrap() == expected, "the frame differs");
    let cropped = FeedOptions::default().with_crop(Region { left: 3, top: 6, width: 41, height: 20 });
    assert!(first_frame(runtime, file, &cropped).unwrap() == expected.cut([3, 6, 41, 20]), "the crop differs");
}

fn words(values: &[i32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_be_bytes()).collect()
}

/// Sets the matrix of the movie's or the track's header.
fn set_matrix(file: &mut [u8], header: &[u8; 4], [a, b, c, d]: [i32; 4]) {
    let at = position(file, header) + if header == b"mvhd" { 40 } else { 44 };
    file[at..][..20].copy_from_slice(&words(&[a << 16, b << 16, 0, c << 16, d << 16]));
}

fn both_matrices_are_followed(setup: &Setup) {
    let (runtime, [same, right, mirror]) = (runtime(setup), [[1, 0, 0, 1], [0, 1, -1, 0], [-1, 0, 0, 1]]);
    let plain = || Grid::of(next(&open(&runtime, "h265.mp4")));
    let with = |track, movie| {
        let mut file = read("h265.mp4");
        set_matrix(&mut file, b"tkhd", track);
        set_matrix(&mut file, b"mvhd", movie);
        file
    };
    assert_shows(&runtime, &with(same, right), plain().turned(1));
    assert_shows(&runtime, &with(right, right), plain().turned(2));
    assert_shows(&runtime, &with(mirror, [0; 4]), plain().mirrored());
    assert_shows(&runtime, &with(mirror, right), plain().mirrored().turned(1));
    assert_shows(&runtime, &with(right, mirror), plain().turned(1).mirrored());
    assert_shows(&runtime, &with([1, 0, 0, -1], same), plain().mirrored().turned(2));
    assert_fails(
        first_frame(&runtime, &with(same, [1, 1, -1, 1]), &FeedOptions::default()),
        ErrorKind::Feed,
        &["slant"],
    );
}

fn a_clean_aperture_is_cut_out(setup: &Setup) {
    let runtime = runtime(setup);
    let plain = || Grid::of(next(&open(&runtime, "trimmed.mp4")));
    // This file's index is at its end, so a box can be inserted there without moving any sample.
    let with = |fractions: [i32; 8]| {
        let mut file = read("trimmed.mp4");
        let (movie, added) = (position(&file, b"moov"), [&words(&[40])[..], b"clap", &words(&fractions)].concat());
        for name in [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"] {
            let at = movie + position(&file[movie..], name) - 4;
            let size = i32::from_be_bytes(*file[at..].first_chunk().unwrap());
            file[at..][..4].copy_from_slice(&words(&[size + 40]));
        }
        let at = position(&file, b"avcC") - 4;
        file.splice(at..at, added);
        file
    };
    assert_shows(&runtime, &with([100, 1, 60, 1, 0, 1, 0, 1]), plain().cut([35, 43, 100, 60]));
    let mut off_centre = with([202, 2, 60, 1, -21, 2, 7, 1]);
    assert_shows(&runtime, &off_centre, plain().cut([24, 50, 101, 60]));
    set_matrix(&mut off_centre, b"tkhd", [0, 1, 1, 0]);
    assert_shows(&runtime, &off_centre, plain().cut([24, 50, 101, 60]).mirrored().turned(3));
    for senseless in [[171, 1, 60, 1, 9, 1, 0, 1], [100, 0, 60, 1, 0, 1, 0, 1], [0; 8]] {
        assert_shows(&runtime, &with(senseless), plain());
    }
}

fn matroska_is_cropped_and_posed(setup: &Setup) {
    let (runtime, [yaw, pitch, roll]) = (runtime(setup), [0x73, 0x74, 0x75]);
    // The new elements overwrite the track's colour element. That has the same length, and is not missed because the
    // stream states its colours too.
    let with = |elements: &[u8; 11]| {
        let mut file = read("h265.mkv");
        let at = position(&file, &[0x55, 0xb0, 0x88]);
        file[at..][..elements.len()].copy_from_slice(elements);
        file
    };
    let posed = |angle: u8, degrees: f32| {
        let [a, b, c, d] = degrees.to_be_bytes();
        with(&[0x76, 0x70, 0x88, 0x76, angle, 0x40, 4, a, b, c, d])
    };
    let cropped = |first: (u8, u8), second: (u8, u8)| {
        with(&[0x54, first.0, 0x81, first.1, 0x54, second.0, 0x81, second.1, 0xec, 0x81, 0])
    };
    let plain = || Grid::of(next(&open(&runtime, "h265.mkv")));
    let [bottom, top, left, right] = [0xaa, 0xbb, 0xcc, 0xdd];
    assert_shows(&runtime, &cropped((left, 9), (bottom, 20)), plain().cut([9, 0, 161, 126]));
    assert_shows(&runtime, &cropped((right, 30), (top, 5)), plain().cut([0, 5, 140, 141]));
    assert_shows(&runtime, &cropped((left, 100), (right, 100)), plain());
    assert_shows(&runtime, &posed(roll, -90.0), plain().turned(1));
    assert_shows(&runtime, &posed(yaw, 180.0), plain().mirrored());
    assert_shows(&runtime, &posed(pitch, -180.0), plain().mirrored().turned(2));
    for (angle, degrees) in [(yaw, 90.0), (roll, 30.0), (roll, f32::NAN)] {
        let refused = first_frame(&runtime, &posed(angle, degrees), &FeedOptions::default());
        assert_fails(refused, ErrorKind::Feed, &["at a slant", "ffmpeg"]);
    }
}

fn the_orientation_message_is_followed(setup: &Setup) {
    let runtime = runtime(setup);
    // This file's stream asks for half a turn, but its container's rotation takes precedence.
    assert_shows(&runtime, &read("turned-twice.mp4"), Grid::of(next(&open(&runtime, "turned-left.mp4"))));
    for name in ["camera.h264", "camera.h265"] {
        // The rotation is anticlockwise, and a whole turn is 65,536.
        let message = |is_mirrored: bool, rotation: u32, persists: bool| {
            let (header, ends): (&[u8], _) =
                if name == "camera.h264" { (&[6], [0b10100, 0b01001]) } else { (&[39 << 1, 1], [0b01000, 0b11000]) };
            let payload = u32::from(is_mirrored) << 22 | rotation << 5 | ends[usize::from(persists)];
            [header, &[47, 3], &payload.to_be_bytes()[1..], &[0x80]].concat()
        };
        let mut pictures = pictures(name);
        let plain: Vec<_> = open(&runtime, name).iter().map(|frame| Grid::of(frame.unwrap())).collect();
        pictures[0].insert(0, message(false, 0x4000, true));
        pictures[8].insert(0, message(true, 0xc000, true));
        pictures[14].insert(0, message(false, 0x8000, false));
        let file = raw_file(&pictures);
        let feed = runtime.open_feed(file.path(), &FeedOptions::default()).unwrap();
        assert_eq!(feed.stats().size, Some((170, 146)));
        // Every sixth picture is an IDR picture, which cancels the orientation message.
        for (index, plain) in plain.into_iter().enumerate() {
            let expected = match index {
                0..6 => plain.turned(3),
                8..12 => plain.mirrored().turned(1),
                14 => plain.turned(2),
                _ => plain,
            };
            assert!(Grid::of(next(&feed)) == expected, "frame {index} of {name} differs");
        }
        pictures[0][0] = message(false, 0x2000, true);
        assert_fails(
            runtime.open_feed(raw_file(&pictures).path(), &FeedOptions::default()),
            ErrorKind::Feed,
            &["slant"],
        );
    }
}

fn the_default_track_plays(setup: &Setup) {
    for name in ["two-tracks.mp4", "two-tracks.mkv"] {
        assert_eq!(next(&open(&runtime(setup), name)).tensor().shape(), [64, 96, 3], "{name}");
    }
}
