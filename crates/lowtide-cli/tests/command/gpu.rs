//! The command on a stand-in driver and NVML, which show what it asks of them and what it makes of their answers.

use std::process::Command;

use crate::programs::{Built, build};
use crate::{DIGITS, Outcomes, lowtide};

struct Machine([Built; 2]);

impl Machine {
    fn new() -> Self {
        Self([build("fake_cuda.c", "libcuda.so.1"), build("fake_nvml.c", "libnvidia-ml.so.1")])
    }

    /// An empty batch needs no kernel, and so no NVRTC.
    fn lowtide(&self, subcommand: &str) -> Command {
        let folders = std::env::join_paths(self.0.iter().map(|library| library.folder.path())).unwrap();
        let mut command = lowtide(&format!("{subcommand} {DIGITS}/digits.pt --shape 0x3x16x16 --device cuda"));
        command.env("LD_LIBRARY_PATH", folders).env("FAKE_ID", "1");
        command
    }
}

#[test]
fn plan_finds_the_card_without_starting_the_driver() {
    let machine = Machine::new();
    assert_eq!(machine.lowtide("plan").output().unwrap().stderr, b"");
    let (found, named) = (machine.lowtide("plan").json(), machine.lowtide("plan --card T4").json());
    assert_eq!([&found["card"], &named["card"]], ["Tesla T4", "T4"]);
    assert_eq!(found["total_bytes"], named["total_bytes"]);
}

#[test]
fn soak_judges_nothing_that_nvml_refused_to_tell() {
    let machine = Machine::new();
    for refusals in ["1", "3"] {
        machine.lowtide("soak").env("FAKE_REFUSALS", refusals).fails(1, &["NVML refused", "nvidia-smi"]);
    }
}

#[test]
fn the_command_lowers_the_stack_limit_of_its_own_process() {
    let output = Machine::new().lowtide("bench --seconds 0.01").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && log.contains("stack limit 0"), "{log}");
}
