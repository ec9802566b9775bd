//! Tests that the picture kernel compiles, and that NVDEC gets the surfaces that its parser asks for.

use lowtide_memory::Memory;
use lowtide_nvidia::driver::Driver;
use lowtide_nvidia::{Compiler, Context, Device};

use super::*;
use crate::format::{Chroma, Codec};

#[test]
#[ignore = "needs NVRTC"]
fn the_picture_kernel_compiles() {
    for architecture in [75, 80, 90] {
        let diagnostics = Compiler::new(architecture, 13, Vec::new()).diagnostics(&[(convert::source(), false)]);
        assert_eq!(diagnostics, Ok(String::new()), "for sm_{architecture}");
    }
}

fn open() -> Result<OpenDevice> {
    let device = Device::new(Driver::get()?, 0)?;
    OpenDevice::new(&Context::primary(device)?, device.properties()?, device.driver.version()?, Vec::new())
}

/// 24 pictures with B-frames, each in one slice. The stream declares a buffer of five.
const STREAM: &[u8] = include_bytes!("../../../lowtide/tests/fixtures/feeds/reordered.h265");

/// Splits the stream into access units, each of which ends with its slice.
fn access_units() -> Vec<&'static [u8]> {
    let starts: Vec<_> = (0..STREAM.len()).filter(|&at| STREAM[at..].starts_with(&[0, 0, 1])).collect();
    let ends = starts.windows(2).filter(|pair| STREAM[pair[0] + 3] >> 1 < 32).map(|pair| pair[1]);
    let cuts: Vec<_> = [0].into_iter().chain(ends).chain([STREAM.len()]).collect();
    cuts.windows(2).map(|pair| &STREAM[pair[0]..pair[1]]).collect()
}

fn decode(ledger: &Ledger, dpb_frames: usize) -> Result<Vec<Vec<u8>>> {
    let (device, crop) = (open()?, Region { left: 0, top: 0, width: 170, height: 146 });
    let coding = Coding { codec: Codec::H265, chroma: Chroma::Yuv420, bits: 8, width: 176, height: 152, dpb_frames };
    let (mut nvdec, mut pictures, bytes) = (Nvdec::new(&device, ledger, coding)?, Vec::new(), 170 * 146 * 3 / 2);
    let mut frame = Allocation::new(&device.stream, bytes)?;
    let mut collect = |picture: DecodedPicture| {
        let mut samples = vec![0; bytes];
        // SAFETY: the frame is on this device, and has the crop's size.
        unsafe { picture.copy_nv12(crop, &mut frame) }?;
        frame.read(0, &mut samples).map(|()| pictures.push(samples))
    };
    for (time, unit) in (0..).zip(access_units()) {
        assert!(nvdec.decode(unit, time, &mut collect)?);
    }
    nvdec.flush(&mut collect)?;
    Ok(pictures)
}

#[test]
#[ignore = "needs a GPU"]
fn a_decoder_with_too_few_surfaces_is_charged_for_more() {
    let (foreseen, unforeseen) = (Ledger::default(), Ledger::default());
    let expected = decode(&foreseen, 5).unwrap();
    assert_eq!((expected.len(), foreseen.peak()), (24, 0));
    assert!(decode(&unforeseen, 1).unwrap() == expected);
    assert!(unforeseen.peak() > 0 && unforeseen.total() == 0);
    assert_eq!(decode(&Ledger::new(Some(0)), 1).unwrap_err().kind(), ErrorKind::MemoryLimit);
}
