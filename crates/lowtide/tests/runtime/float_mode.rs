//! The host's floating-point mode neither changes results nor is changed.

use std::arch::asm;

use crate::setup::{Setup, fixture, floats, picture};

scenarios!(the_hosts_floating_point_mode_is_set_aside);

/// Values of MXCSR, with no exception flag raised.
const DEFAULT: u32 = 0x1f80;
const FLUSHING_AND_ROUNDING_UP: u32 = DEFAULT | 0xc040;
const TRAPPING_UNDERFLOW_AND_INVALID: u32 = DEFAULT & !0x880;

/// Runs `work` in `mode`, and checks that it leaves both the mode and the flags as they were.
#[track_caller]
fn in_mode<T>(mode: u32, work: impl FnOnce() -> T) -> T {
    let mut after = 0u32;
    // SAFETY: the modes have no reserved bit set, and this function itself does no arithmetic.
    unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode) };
    let result = work();
    // SAFETY: the store goes to `after`, and the load brings back the default mode.
    unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut after, in(reg) &DEFAULT) };
    assert_eq!(after, mode, "MXCSR is {after:#x}, and was {mode:#x}");
    result
}

fn the_hosts_floating_point_mode_is_set_aside(setup: &Setup) {
    let (input, wrong) = (picture(300, 300), crate::setup::tokens(3));
    let results = [DEFAULT, FLUSHING_AND_ROUNDING_UP, TRAPPING_UNDERFLOW_AND_INVALID].map(|mode| {
        // The workers start here, and so would inherit the mode.
        let model = in_mode(mode, || lowtide::load(fixture("segmenter.pt"), &setup.options(), &setup.exact())).unwrap();
        assert!(in_mode(mode, || model.run_one(&wrong)).is_err());
        let result = floats(&in_mode(mode, || model.run_one(&input)).unwrap());
        in_mode(mode, || drop(model));
        result
    });
    assert!(results.iter().all(|result| *result == results[0]));
}
