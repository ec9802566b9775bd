//! Compares decoded frames with the checksums of a corpus, such as the test streams of ChromeOS's cros-codecs.
//!
//! `LOWTIDE_VIDEO_CORPUS` names the folder. For each stream `NAME`, the file `NAME.md5` has the MD5 of each NV12 frame.

use std::path::{Path, PathBuf};

use lowtide::{Device, FeedOptions, Pixels};

use crate::setup::Setup;
use crate::support::{md5, play, runtime};

mod checksums_match {
    scenarios!(@test checksums_match, on_cpu, "needs libavcodec and the video corpus", lowtide::Device::Cpu);
    scenarios!(@test checksums_match, on_gpu, "needs a GPU and the video corpus", lowtide::Device::Cuda(0));
}

fn checksum_lists(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { checksum_lists(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|extension| extension == "md5")).collect()
}

fn checksums_match(setup: &Setup) {
    let folder = std::env::var_os("LOWTIDE_VIDEO_CORPUS").expect("LOWTIDE_VIDEO_CORPUS must name a folder of streams");
    let (lists, runtime, mut matched, mut refused) = (checksum_lists(folder.as_ref()), runtime(setup), 0, 0);
    for list in lists {
        let options = FeedOptions::default().with_pixels(Pixels::Nv12);
        let feed = match runtime.open_feed(list.with_extension(""), &options) {
            // NVDEC cannot decode H.265 pictures smaller than 144x144.
            Err(error)
                if setup.device != Device::Cpu && error.message().contains("H.265 at 64x64: it takes sizes from") =>
            {
                eprintln!("refused: {error}");
                refused += 1;
                continue;
            }
            opened => opened.unwrap(),
        };
        matched += 1;
        let ours: Vec<String> = play(&feed).iter().map(md5).collect();
        assert_eq!(ours, std::fs::read_to_string(list).unwrap().lines().collect::<Vec<_>>(), "{}", feed.name());
        eprintln!("{}: all {} frames match", feed.name(), ours.len());
    }
    eprintln!("{matched} streams match, and {refused} were refused");
    assert!(matched > 0, "the folder has no stream that this device decodes");
}
