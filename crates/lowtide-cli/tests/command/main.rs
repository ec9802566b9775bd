//! Runs the `lowtide` binary as a user would. `scripts/fixtures/command_line.py` writes the files and the answers.

mod arrays;
mod gpu;
mod pictures;
mod programs;
mod refusals;
mod reports;
mod saving;
mod soak;
mod videos;
mod watch;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

const DIGITS: &str = "../../../../examples/digits";

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// A command line, split at spaces, that runs in the fixtures' folder.
fn lowtide(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowtide"));
    command.current_dir(fixtures()).args(words.split(' '));
    command
}

trait Outcomes {
    /// The standard output of a command that must succeed.
    fn text(&mut self) -> String;

    fn json(&mut self) -> Value;

    /// Checks the exit status, and that standard error has all of `phrases`.
    fn fails(&mut self, status: i32, phrases: &[&str]);
}

impl Outcomes for Command {
    #[track_caller]
    fn text(&mut self) -> String {
        let output = self.output().unwrap();
        assert!(output.status.success(), "{self:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.arg("--json").text()).unwrap()
    }

    #[track_caller]
    fn fails(&mut self, status: i32, phrases: &[&str]) {
        let output = self.output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{self:?}: {message}");
        assert!(!message.contains("panicked"), "{self:?}: {message}");
        phrases.iter().for_each(|phrase| assert!(message.contains(phrase), "{self:?}: no {phrase:?} in {message}"));
    }
}

fn expected(key: &str) -> Value {
    serde_json::from_slice::<Value>(&std::fs::read(fixtures().join("expected.json")).unwrap()).unwrap()[key].take()
}

fn outputs(run: &Value) -> &[Value] {
    run["results"][0]["outputs"].as_array().unwrap()
}

fn values(tensor: &Value) -> Vec<f64> {
    tensor["values"].as_array().unwrap().iter().map(|value| value.as_f64().unwrap()).collect()
}

/// Compares the first output of a command with the framework's.
#[track_caller]
fn assert_gives(command: &mut Command, expected: &Value, tolerance: f64) {
    let run = command.json();
    let actual = &outputs(&run)[0];
    assert_eq!(actual["shape"], expected["shape"], "{command:?}");
    for (got, wanted) in values(actual).into_iter().zip(values(expected)) {
        assert!((got - wanted).abs() <= tolerance, "{command:?}: {got} should be {wanted}");
    }
}
