//! Tests feeds through the public API. `scripts/test.sh` installs what the tests need and runs them.
//!
//! A scenario is a function that takes a `Setup`. Each runs in a process of its own, so that it can measure that
//! process's memory. Scenarios are short unless `LOWTIDE_STRESS` is set, as `scripts/stress.sh` does.

/// Declares the tests of each scenario, in a module with the scenario's name.
///
/// `scenarios!(a, b)` makes an `on_cpu` and an `on_gpu` test for each. `scenarios!(on_cpu, "needs X": a, b)` makes only
/// `on_cpu`, with those needs.
macro_rules! scenarios {
    (@test $name:ident, $test:ident, $needs:literal, $device:expr) => {
        #[test]
        #[ignore = $needs]
        fn $test() {
            crate::setup::isolated(concat!(module_path!(), "::", stringify!($test)), $device, super::$name);
        }
    };
    ($test:ident, $needs:literal: $($name:ident),+) => {$(
        mod $name {
            scenarios!(@test $name, $test, $needs, lowtide::Device::Cpu);
        }
    )+};
    ($($name:ident),+) => {$(
        mod $name {
            scenarios!(@test $name, on_cpu, "needs libavcodec", lowtide::Device::Cpu);
            scenarios!(@test $name, on_gpu, "needs a GPU", lowtide::Device::Cuda(0));
        }
    )+};
}

mod cameras;
mod corpus;
mod files;
mod flat;
mod groups;
mod lifetimes;
mod logins;
mod mock;
mod oversized;
mod presentation;
mod quirks;
mod real_server;
mod recovery;
mod refusals;
#[expect(dead_code, reason = "it serves the runtime's tests too")]
#[path = "../runtime/setup.rs"]
mod setup;
mod support;
