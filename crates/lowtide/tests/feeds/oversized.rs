//! Tests that the memory limit holds, however large a source says that a picture is.

use std::io::{Read, Write};

use lowtide::{ErrorKind, FeedOptions, Result, Runtime};
use tempfile::NamedTempFile;

use crate::mock::{Camera, Fault, Script};
use crate::setup::{Setup, assert_fails, assert_grew_at_most};
use crate::support::*;

scenarios!(on_cpu, "needs libavcodec": files_stay_within_the_limit, an_endless_packet_is_refused);

const LIMIT: usize = 16 << 20;
const HUGE: u32 = 60 << 20;

/// Writes `start` and then 60 MiB of `filling` to a file. The filling is streamed, because holding it in memory would
/// raise the process's peak and hide a later one.
fn padded(start: &[u8], filling: u8) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(start).unwrap();
    std::io::copy(&mut std::io::repeat(filling).take(HUGE.into()), &mut file).unwrap();
    file
}

fn files_stay_within_the_limit(setup: &Setup) {
    let runtime = Runtime::new(&setup.options().with_memory_limit(LIMIT)).unwrap();
    let count = |file: NamedTempFile| -> Result<usize> {
        runtime.open_feed(file.path(), &FeedOptions::default())?.iter().map(|frame| frame.map(|_| 1)).sum()
    };
    let [raw, mut mp4, mut matroska] =
        ["camera.h264", "h265.mp4", "live.mkv"].map(|name| std::fs::read(video(name)).unwrap());
    let first_size = position(&mp4, b"stsz") + 16;
    mp4[first_size..][..4].copy_from_slice(&HUGE.to_be_bytes());
    // Append the header of one more block of the first track, which states a huge size.
    matroska.extend([&[0xa3][..], &(1 << 28 | HUGE).to_be_bytes(), &[0x81, 0, 0, 0]].concat());
    assert_eq!(count(scratch(&raw)), Ok(24));
    let before = setup.peak();
    assert_eq!(count(padded(&raw, 0)), Ok(24));
    for start in [&raw[..], &raw[..40], &mp4, &matroska] {
        assert_fails(count(padded(start, 0xff)), ErrorKind::MemoryLimit, &["its packets", "is needed"]);
    }
    assert_grew_at_most("the peak", before, setup.peak(), LIMIT);
}

fn an_endless_packet_is_refused(setup: &Setup) {
    // Make every packet a further fragment of the same NAL unit.
    let fault: Fault = |number, packets| {
        for (index, packet) in packets.iter_mut().enumerate() {
            packet.truncate(12);
            packet[1] &= 0x7f;
            packet[4..8].fill(0);
            packet.extend([0x7c, if (number, index) == (0, 0) { 0x81 } else { 0x01 }]);
            packet.resize(60_000, 0xff);
        }
    };
    let camera = Camera::start(Script { fault, ..Script::default() });
    let runtime = Runtime::new(&setup.options().with_memory_limit(LIMIT)).unwrap();
    let read = runtime
        .open_feed(camera.url(), &options(|options| options.reconnect = false))
        .and_then(|feed| feed.read(PATIENCE));
    assert_fails(read, ErrorKind::MemoryLimit, &["its packets"]);
}
