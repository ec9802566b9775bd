//! The public API, and each rule of the memory promise as the operating system or the driver sees it.
//!
//! Every scenario runs in a process of its own, as `on_cpu` and as `on_gpu`. They are short and use small
//! models, unless `LOWTIDE_STRESS` names a folder of full-size ones, as `scripts/stress.sh` does.

/// Makes the tests of a function that takes a [`Setup`](setup::Setup).
macro_rules! scenarios {
    (cpu: $($name:ident),+) => {$(
        mod $name {
            #[test]
            fn on_cpu() {
                crate::setup::isolated(concat!(module_path!(), "::on_cpu"), lowtide::Device::Cpu, super::$name);
            }
        }
    )+};
    (gpu: $($name:ident),+) => {$(
        mod $name {
            #[test]
            #[ignore = "needs a GPU"]
            fn on_gpu() {
                crate::setup::isolated(concat!(module_path!(), "::on_gpu"), lowtide::Device::Cuda(0), super::$name);
            }
        }
    )+};
    ($($name:ident),+) => {$(
        mod $name {
            #[test]
            fn on_cpu() {
                crate::setup::isolated(concat!(module_path!(), "::on_cpu"), lowtide::Device::Cpu, super::$name);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn on_gpu() {
                crate::setup::isolated(concat!(module_path!(), "::on_gpu"), lowtide::Device::Cuda(0), super::$name);
            }
        }
    )+};
}

mod calls;
mod cgroup;
mod device_faults;
mod driver;
mod faults;
mod flat;
#[cfg(target_arch = "x86_64")]
mod float_mode;
mod forks;
mod hooks;
mod indices;
mod interrupts;
mod limit;
mod returned;
mod setup;
mod threads;
mod wide;
