//! NVDEC gets the surfaces that its parser asks for.

use lowtide_compile::Memory;
use lowtide_cuda::video::{Chroma, Codec, Coding, Crop, Nvdec, Picture};
use lowtide_error::{ErrorKind, Result};
use lowtide_memory::Ledger;

use crate::support::open;

/// 24 pictures with B-frames, each in one slice. The stream declares a buffer of five.
const STREAM: &[u8] = include_bytes!("../../../lowtide/tests/fixtures/feeds/reordered.h265");

/// Cuts the stream after each slice.
fn access_units() -> Vec<&'static [u8]> {
    let starts: Vec<_> = (0..STREAM.len()).filter(|&at| STREAM[at..].starts_with(&[0, 0, 1])).collect();
    let ends = starts.windows(2).filter(|pair| STREAM[pair[0] + 3] >> 1 < 32).map(|pair| pair[1]);
    let cuts: Vec<_> = [0].into_iter().chain(ends).chain([STREAM.len()]).collect();
    cuts.windows(2).map(|pair| &STREAM[pair[0]..pair[1]]).collect()
}

fn decode(ledger: &Ledger, kept_pictures: usize) -> Result<Vec<Vec<u8>>> {
    let (device, crop) = (open().video(ledger), Crop { left: 0, top: 0, width: 170, height: 146 });
    let coding = Coding { codec: Codec::H265, chroma: Chroma::Yuv420, bits: 8, width: 176, height: 152, kept_pictures };
    let (mut nvdec, mut pictures, bytes) = (Nvdec::new(&device, coding)?, Vec::new(), 170 * 146 * 3 / 2);
    let mut frame = device.allocate(bytes)?;
    let mut keep = |picture: Picture| {
        let mut samples = vec![0; bytes];
        // SAFETY: the frame is on this device, and has the crop's size.
        unsafe { picture.copy_nv12(crop, &mut frame) }?;
        frame.read(0, &mut samples).map(|()| pictures.push(samples))
    };
    for (time, unit) in (0..).zip(access_units()) {
        assert!(nvdec.decode(unit, time, &mut keep)?);
    }
    nvdec.flush(&mut keep)?;
    Ok(pictures)
}

#[test]
#[ignore = "needs a GPU: scripts/gpu-suite.sh"]
fn gpu_decoder_with_too_few_surfaces_is_charged_for_more() {
    let (foreseen, unforeseen) = (Ledger::default(), Ledger::default());
    let expected = decode(&foreseen, 5).unwrap();
    assert_eq!((expected.len(), foreseen.peak()), (24, 0));
    assert!(decode(&unforeseen, 1).unwrap() == expected);
    assert!(unforeseen.peak() > 0 && unforeseen.total() == 0);
    assert_eq!(decode(&Ledger::new(Some(0)), 1).unwrap_err().kind(), ErrorKind::MemoryLimit);
}
