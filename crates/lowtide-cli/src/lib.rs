//! The `lowtide` command. It is a library so that the Python package can offer the same command.
//!
//! [`main`] parses the command line and calls one module of `commands`. Read the files in this order. Each group uses
//! only those before it.
//!
//! 1. `json`, `terminal` and `secrets` print safely.
//! 2. `shape`, `literal`, `flags` and `image_flags` parse what the user types.
//! 3. `host_memory`, `files`, `bind`, `synthetic` and `inputs` turn that into calls.
//! 4. `outputs`, `summary` and `saving` print and save the results.
//! 5. `markup`, `document`, `page` and `progress` draw reports.
//! 6. `commands` has one module for each command.

#![forbid(unsafe_code)]

mod bind;
mod commands;
mod document;
mod files;
mod flags;
mod host_memory;
mod image_flags;
mod inputs;
mod json;
mod literal;
mod markup;
mod outputs;
mod page;
mod progress;
mod saving;
mod secrets;
mod shape;
mod summary;
mod synthetic;
mod terminal;

use std::ffi::OsString;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use clap::{Parser, Subcommand};
use lowtide_error::error;

use crate::commands::{bench, inspect, plan, run, soak, watch};
pub use crate::flags::own_process;
use crate::terminal::Terminal;

/// Runs trained neural networks. It tells you the memory first, never exceeds it, and gives it all back.
#[derive(Parser)]
#[command(name = "lowtide", bin_name = "lowtide", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object in place of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model on arrays, pictures, videos or cameras
    Run(run::Arguments),
    /// Show a model's format, inputs and outputs, and the operators that lowtide lacks
    Inspect(inspect::Arguments),
    /// Work out the memory that a model needs, without running it
    Plan(plan::Arguments),
    /// Measure latency, peak memory and the time of each layer
    Bench(bench::Arguments),
    /// Call and reload a model many times, and fail if memory grows
    Soak(soak::Arguments),
    /// Show where any program's memory is, and whether it grows
    Watch(watch::Arguments),
}

/// Runs a command line, whose first word is the program's name, and returns the exit status.
///
/// That is 0 for success, 1 for a failure and 2 for a command line that cannot be parsed. `watch` returns the status of
/// the program that it ran.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let words: Vec<OsString> = args.into_iter().collect();
    let CommandLine { command, json } = match CommandLine::try_parse_from(&words) {
        Ok(parsed) => parsed,
        Err(usage) => {
            // clap quotes the offending word, so parse again without passwords to get a message that is safe to print.
            let usage =
                CommandLine::try_parse_from(words.iter().map(|word| secrets::hide(word))).err().unwrap_or(usage);
            // If the stream is closed, there is nowhere left to report that.
            usage.print().and_then(|()| std::io::stdout().flush()).ok();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    let terminal = Terminal { json };
    let execute = AssertUnwindSafe(|| match command {
        Command::Run(arguments) => run::run(&arguments, terminal),
        Command::Inspect(arguments) => inspect::run(&arguments, terminal).map(|()| 0),
        Command::Plan(arguments) => plan::run(&arguments, terminal),
        Command::Bench(arguments) => bench::run(&arguments, terminal).map(|()| 0),
        Command::Soak(arguments) => soak::run(&arguments, terminal),
        Command::Watch(arguments) => watch::run(&arguments, terminal),
    });
    // A panic, as in a picture's decoder, must not unwind into the program that embeds this command.
    let outcome = catch_unwind(execute).unwrap_or_else(|_| Err(error!(Internal, "lowtide failed. Please report this")));
    outcome.unwrap_or_else(|error| terminal.fail(&secrets::scrub(&error, &words)))
}
