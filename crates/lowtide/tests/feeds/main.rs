//! Feeds, through the public API. `scripts/test.sh` installs what they need and runs them.
//!
//! Every scenario runs in a process of its own, on the CPU and, as `gpu_too`, on a GPU. They are short unless
//! `LOWTIDE_STRESS` is set, as `scripts/stress.sh` does.

/// Makes the tests of functions that take a [`Setup`](setup::Setup).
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
            scenarios!(@test $name, with_libavcodec, "needs libavcodec", lowtide::Device::Cpu);
            scenarios!(@test $name, gpu_too, "needs a GPU", lowtide::Device::Cuda(0));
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
