//! `lowtide watch`, which starts a program or attaches to one, samples its memory, and reports the trend.
//!
//! The sampling and the analysis are in `lowtide_watch`. The program's signals and exit status pass through a
//! [`Supervisor`].

mod describe;
mod json;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use clap::{ArgGroup, Args};
use lowtide::Result;
use lowtide_error::{ensure, error};
use lowtide_os::procfs::Process;
use lowtide_os::supervisor::{Ending, Supervisor};
use lowtide_watch::{Report, Watcher};

use crate::flags::parse_seconds;
use crate::page::{PageFlag, check_writable, write_file};
use crate::terminal::Terminal;

#[derive(Args)]
#[command(group = ArgGroup::new("program").required(true).args(["pid", "command"]))]
pub struct Arguments {
    /// Watch a process that is running already, until it ends or you press Ctrl-C
    #[arg(long, short)]
    pid: Option<u32>,
    /// Report after so long. The program runs on
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// Seconds between samples [default: from 0.04 to 1, and more where samples are costly]
    #[arg(long, value_name = "SECONDS", value_parser = parse_interval)]
    interval: Option<Duration>,
    /// Write the text or JSON to this file, apart from the program's own output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    page: PageFlag,
    /// The program to run, and its arguments
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// What was watched.
struct Subject {
    id: u32,
    words: Vec<String>,
    ending: Option<Ending>,
}

pub fn run(arguments: &Arguments, terminal: Terminal) -> Result<u8> {
    arguments.page.check()?;
    arguments.output.as_deref().map(check_writable).transpose()?;
    let (mut supervisor, root, words) = match (arguments.pid, &arguments.command[..]) {
        (None, [program, rest @ ..]) => match Supervisor::spawn(Command::new(program).args(rest)) {
            Ok(supervisor) => {
                // The child may have ended already.
                let id = supervisor.child().unwrap_or_default();
                let root = Process::read(id).unwrap_or_else(|| Process::ended(id));
                (supervisor, root, arguments.command.iter().map(|word| word.to_string_lossy().into_owned()).collect())
            }
            Err(cause) => {
                let program = without_password(&program.to_string_lossy());
                terminal.fail(&error!(Input, "cannot run {program}: {cause}. Check its name and your PATH"));
                // These are the statuses that shells use.
                return Ok(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 });
            }
        },
        (id, _) => {
            let root = attach(id.unwrap_or(0))?;
            let supervisor = Supervisor::alone().map_err(|cause| error!(Input, "cannot wait for signals: {cause}"))?;
            if arguments.seconds.is_none() {
                terminal.note(format_args!("watching {} until it ends. Press Ctrl-C for the report", root.name));
            }
            let words = root.command_line();
            (supervisor, root, words)
        }
    };
    let (id, mut watcher) = (root.id, Watcher::new(root, supervisor.child().is_some(), arguments.interval));
    let ending = follow(&mut watcher, &mut supervisor, arguments.seconds.unwrap_or(Duration::MAX));

    let subject = Subject { id, words: words.iter().map(|word| without_password(word)).collect(), ending };
    let reported = deliver(&Report::of(&watcher, ending), &subject, arguments, terminal);
    // The program's own failure matters more than a failure to write the report.
    let failure = reported.map_or_else(|error| terminal.fail(&error), |()| 0);
    Ok(Some(supervisor.finish()).filter(|&status| status != 0).unwrap_or(failure))
}

fn attach(id: u32) -> Result<Process> {
    let missing = || error!(Input, "there is no process {id}, or it is hidden from you. Find its id with ps or pgrep");
    let process = Process::read(id).ok_or_else(missing)?;
    ensure!(process.address_bytes > 0, Input, "process {id} ({}) has no memory of its own to watch", process.name);
    Ok(process)
}

/// Samples until the program ends, a signal arrives or `limit` has passed.
fn follow(watcher: &mut Watcher, supervisor: &mut Supervisor, limit: Duration) -> Option<Ending> {
    loop {
        let pause = watcher.sample();
        let left = limit.saturating_sub(watcher.elapsed());
        // A child that has no memory left is exiting, so wait for its status without sampling again.
        let pause = pause.or(supervisor.child().map(|_| left))?;
        let ending = supervisor.wait(pause.min(left));
        if ending.is_some() || left.is_zero() {
            return ending;
        }
    }
}

fn deliver(report: &Report, subject: &Subject, arguments: &Arguments, terminal: Terminal) -> Result<()> {
    let (document, object) = (describe::document(report, subject), json::object(report, subject));
    arguments.page.write(&document)?;
    match &arguments.output {
        Some(path) => write_file(path, &if terminal.json { object.to_string() } else { document.text() }),
        None if terminal.json => terminal.object(&object),
        None if arguments.pid.is_some() => terminal.text(document.text()),
        None => {
            // Standard output belongs to the watched program.
            writeln!(std::io::stderr(), "\n{}", document.text()).ok();
            Ok(())
        }
    }
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(86_400);
    Some(parse_seconds(text)?).filter(|interval| allowed.contains(interval)).ok_or("write from 0.001 to 86400 seconds")
}

/// Hides the password in every address such as `rtsp://user:password@camera`, since reports get passed around.
fn without_password(word: &str) -> String {
    let hide = |piece: &str| if piece.contains("://") { lowtide::redact(piece) } else { piece.to_owned() };
    // Try the whole word and then each piece. A password may contain spaces, and a shell command may contain several
    // addresses.
    hide(word).split(' ').map(hide).collect::<Vec<_>>().join(" ")
}
