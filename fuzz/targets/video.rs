//! MP4, Matroska and raw streams, what a camera sends (RTSP, SDP and RTP), its address, and the codecs' parameter sets.

#![no_main]

use libfuzzer_sys::{Corpus, fuzz_target};
use lowtide_error::ErrorKind;

fuzz_target!(|data: &[u8]| -> Corpus {
    lowtide_fuzz::watch(data, || {
        if let Err(error) = lowtide_video::fuzzing::count_pictures(data) {
            assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
        }
    })
});
