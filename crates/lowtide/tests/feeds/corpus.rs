//! The test streams of ChromeOS's cros-codecs, or any others that have the MD5 of each NV12 frame in `NAME.md5`.

use std::path::{Path, PathBuf};

use lowtide::{FeedOptions, Pixels};

use crate::setup::Setup;
use crate::support::{md5, play, runtime};

scenarios!(with_corpus, "needs libavcodec, and a folder of streams in LOWTIDE_VIDEO_CORPUS": checksums_match);

fn checksum_lists(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { checksum_lists(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|extension| extension == "md5")).collect()
}

fn checksums_match(setup: &Setup) {
    let lists = checksum_lists(std::env::var("LOWTIDE_VIDEO_CORPUS").unwrap().as_ref());
    assert!(!lists.is_empty());
    for list in lists {
        let options = FeedOptions::default().with_pixels(Pixels::Nv12);
        let feed = runtime(setup).open_feed(list.with_extension(""), &options).unwrap();
        let ours: Vec<String> = play(&feed).iter().map(md5).collect();
        assert_eq!(ours, std::fs::read_to_string(list).unwrap().lines().collect::<Vec<_>>(), "{}", feed.name());
        eprintln!("{}: all {} frames match", feed.name(), ours.len());
    }
}
