//! Helpers for the feeds' tests. They use the videos, and FFmpeg's frames of them, that `scripts/fixtures/videos.py`
//! makes.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use lowtide::{Feed, FeedOptions, Frame, Purpose, Runtime, Tensor};
use md5::{Digest, Md5};
use serde_json::Value;

use crate::setup::Setup;

/// The timeout for things that should happen at once. Only a failing test waits this long.
pub const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
/// The fixtures store only every 23rd row and column of FFmpeg's frames.
const GRID: usize = 23;

pub fn video(name: &str) -> PathBuf {
    let roots = [Path::new("."), Path::new("crates/lowtide")];
    roots.iter().map(|root| root.join("tests/fixtures/feeds").join(name)).find(|path| path.exists()).expect(name)
}

pub fn answers() -> serde_json::Map<String, Value> {
    serde_json::from_slice(&std::fs::read(video("answers.json")).unwrap()).unwrap()
}

pub fn runtime(setup: &Setup) -> Runtime {
    Runtime::new(&setup.options()).unwrap()
}

pub fn options(change: impl FnOnce(&mut FeedOptions)) -> FeedOptions {
    let mut options = FeedOptions::default();
    options.reconnect_delay = Duration::from_millis(1);
    change(&mut options);
    options
}

pub fn open(runtime: &Runtime, name: &str) -> Feed {
    runtime.open_feed(video(name), &FeedOptions::default()).unwrap()
}

#[track_caller]
pub fn next(feed: &Feed) -> Frame {
    feed.read(PATIENCE).unwrap().expect("the feed has ended")
}

pub fn bytes(tensor: &Tensor) -> Vec<u8> {
    tensor.to_host().unwrap().as_bytes().unwrap().to_vec()
}

/// Reads the feed to its end, and returns a copy of every frame.
pub fn play(feed: &Feed) -> Vec<Vec<u8>> {
    feed.iter().map(|frame| bytes(frame.unwrap().tensor())).collect()
}

pub fn md5(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Md5::digest(bytes))
}

pub fn largest_difference(ours: &[u8], theirs: &[u8]) -> u8 {
    assert_eq!(ours.len(), theirs.len());
    ours.iter().zip(theirs).map(|(ours, theirs)| ours.abs_diff(*theirs)).max().unwrap()
}

/// Returns the index of FFmpeg's frame of the video `name` that matches `frame`, or `None` if none does.
pub fn identify(name: &str, frame: &Tensor) -> Option<usize> {
    let (pixels, width) = (bytes(frame), frame.shape()[1]);
    let rows = pixels.chunks(3 * width).step_by(GRID);
    let grid: Vec<u8> = rows.flat_map(|row| row.chunks(3).step_by(GRID).flatten().copied()).collect();
    let theirs = std::fs::read(video(&format!("{name}.rgb"))).unwrap();
    let differences = theirs.chunks_exact(grid.len()).map(|theirs| largest_difference(&grid, theirs));
    differences.zip(0..).min().filter(|(difference, _)| *difference <= 2).map(|(_, index)| index)
}

/// Returns the owner and the size of each of the ledger's entries for feeds.
pub fn feed_entries(runtime: &Runtime) -> Vec<(String, usize)> {
    let entries = runtime.memory().entries.into_iter().filter(|entry| entry.purpose == Purpose::Feed);
    entries.map(|entry| (entry.owner.to_string(), entry.bytes)).collect()
}

#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(Some(start.elapsed()) < PATIENCE, "the condition never became true");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The NAL units of each picture, without their start codes.
pub type Pictures = Vec<Vec<Vec<u8>>>;

/// Splits a raw stream that has a delimiter before each picture. The delimiters are left out.
pub fn pictures(name: &str) -> Pictures {
    let stream = std::fs::read(video(name)).unwrap();
    let starts: Vec<_> =
        (0..=stream.len()).filter(|&at| at == stream.len() || stream[at..].starts_with(&[0, 0, 1])).collect();
    let trimmed = |nal: &[u8]| nal.strip_suffix(&[0]).unwrap_or(nal).to_vec();
    let nals: Vec<_> = starts.windows(2).map(|pair| trimmed(&stream[pair[0] + 3..pair[1]])).collect();
    let is_delimiter = |nal: &Vec<u8>| if name.ends_with("h264") { nal[0] & 0x1f == 9 } else { nal[0] >> 1 == 35 };
    nals.split(is_delimiter).skip(1).map(<[_]>::to_vec).collect()
}

pub fn raw_file(pictures: &Pictures) -> tempfile::NamedTempFile {
    scratch(&pictures.iter().flatten().flat_map(|nal| [&[0, 0, 0, 1][..], nal].concat()).collect::<Vec<_>>())
}

/// Plays a changed copy of the raw stream `name`, and checks that every frame is right. Returns the frames' indices,
/// the number of damaged places and the number of skipped frames.
#[track_caller]
pub fn outcome(setup: &Setup, name: &str, pictures: &Pictures) -> (Vec<usize>, u64, u64) {
    let (runtime, file) = (runtime(setup), raw_file(pictures));
    let feed = runtime.open_feed(file.path(), &FeedOptions::default()).unwrap();
    let seen: Vec<_> = feed.iter().map(|frame| identify(name, frame.unwrap().tensor())).collect();
    assert!(!seen.contains(&None), "a wrong frame got through: {seen:?}");
    (seen.into_iter().flatten().collect(), feed.stats().damaged, feed.stats().skipped)
}

pub fn position(bytes: &[u8], name: &[u8]) -> usize {
    bytes.windows(name.len()).position(|window| window == name).unwrap()
}

/// Writes the bytes to a temporary file, whose name says nothing about its content.
pub fn scratch(bytes: &[u8]) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}
