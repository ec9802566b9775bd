//! `watch`, on small programs whose habits are known.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::programs::{Built, build};
use crate::{Outcomes, lowtide};

const MIB: f64 = (1 << 20) as f64;

fn start(command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn report(watch: Child) -> Value {
    let output = watch.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// A watch in the background, for a number of seconds.
struct Watch(Command, Child, f64);

impl Watch {
    fn new(mut command: Command, seconds: f64) -> Self {
        let child = start(&mut command);
        Self(command, child, seconds)
    }

    fn pattern(mut watch: Command, program: &Built, name: &str, seconds: f64) -> Self {
        watch.arg(&program.path).args([name, &seconds.to_string()]);
        Self::new(watch, seconds)
    }

    /// A program that the machine held up did not keep to its pattern, so that run is made again, whatever its verdict.
    fn report(self) -> Value {
        let Self(mut command, child, seconds) = self;
        let was_held_up = |report: &Value| {
            let times: Vec<f64> = serde_json::from_value(report["timeline"]["seconds"].clone()).unwrap();
            times.windows(2).any(|pair| pair[1] - pair[0] > 0.5) || report["seconds"].as_f64() > Some(seconds + 0.2)
        };
        let mut latest = report(child);
        for _ in 0..3 {
            if was_held_up(&latest) {
                latest = report(start(&mut command));
            }
        }
        latest
    }
}

#[track_caller]
fn assert_near(figure: &Value, truth: f64, report: &Value) {
    assert!(figure.as_f64().is_some_and(|figure| (figure / truth - 1.0).abs() < 0.1), "not {truth}: {report}");
}

fn first_lead(report: &Value) -> &str {
    report["leads"][0]["cause"].as_str().unwrap()
}

fn signal(name: &str, process: &Child) {
    Command::new("sh").args(["-c", &format!("kill -{name} {}", process.id())]).text();
}

#[test]
fn tells_the_patterns_apart_with_their_rates() {
    let patterns = build("patterns.c", "patterns");
    let watch = |name: &str| Watch::pattern(lowtide("watch --json --"), &patterns, name, 6.0);
    let steady =
        [("flat", "flat"), ("warm_up", "levels_off"), ("sawtooth", "sawtooth"), ("passing_children", "sawtooth")]
            .map(|case| (case, watch(case.0)));
    let leaks = [
        ("malloc_leak", "main_heap", 4.0, "never freed"),
        ("leak_after_start", "main_heap", 4.0, "never freed"),
        ("mapping_leak", "anonymous", 8.0, "mmap without munmap"),
        ("arena_leak", "thread_arenas", 4.0, "never freed"),
        ("orphan_leak", "main_heap", 4.0, "never freed"),
    ]
    .map(|case| (case, watch(case.0)));
    let handles = [
        ("thread_leak", "threads", "started and never joined"),
        ("unjoined", "thread_stacks", "ended but were never joined"),
        ("descriptor_leak", "descriptors", "never closed"),
    ]
    .map(|case| (case, watch(case.0)));

    for ((_, verdict), watch) in steady {
        let report = watch.report();
        assert_eq!([&report["verdict"], &report["growing"]], [&json!(verdict), &Value::Null], "{report}");
    }
    for ((_, kind, mib_per_second, lead), watch) in leaks {
        let report = watch.report();
        assert_eq!([&report["verdict"], &report["growing"], &report["kind"]], ["grows", "resident", kind], "{report}");
        assert_near(&report["bytes_per_second"], mib_per_second * MIB, &report);
        assert!(first_lead(&report).contains(lead), "{report}");
    }
    for ((_, measure, lead), watch) in handles {
        let report = watch.report();
        assert!(report["verdict"] == "grows" && first_lead(&report).contains(lead), "{report}");
        assert_near(&report["measures"][measure]["per_second"], 16.0, &report);
    }
}

#[test]
fn pages_that_processes_share_count_once() {
    let patterns = build("patterns.c", "patterns");
    let report = Watch::pattern(lowtide("watch --json --"), &patterns, "sharing", 3.0).report();
    assert_eq!(report["processes_seen"], 4);
    assert_near(&report["kinds"]["anonymous"]["bytes"], 32.0 * MIB, &report);
    assert_near(&report["kinds"]["shared_memory"]["bytes"], 16.0 * MIB, &report);
}

#[test]
fn a_running_process_is_counted_as_top_counts_it_and_left_running() {
    let mut cat = start(&mut Command::new("cat"));
    writeln!(cat.stdin.as_ref().unwrap(), "ready").unwrap();
    BufReader::new(cat.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let timed = report(start(&mut lowtide(&format!("watch --json --seconds 0.5 --pid {}", cat.id()))));
    let status = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", cat.id())).unwrap();
    let kib = status.split_whitespace().skip_while(|word| *word != "Rss:").nth(1).unwrap();
    assert_eq!(timed["measures"]["resident"]["latest"], kib.parse::<u64>().unwrap() << 10);
    assert_eq!([&timed["verdict"], &timed["command"]], [&json!("too_short"), &json!(["cat"])]);

    let mut endless = start(&mut lowtide(&format!("watch --json --pid {}", cat.id())));
    BufReader::new(endless.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    signal("TERM", &endless);
    assert_eq!(report(endless)["pid"], cat.id());
    assert!(cat.try_wait().unwrap().is_none());
    assert!(cat.wait().unwrap().success());
}

#[test]
fn a_process_whose_mappings_may_not_be_read_is_still_judged() {
    let patterns = build("patterns.c", "patterns");
    let mut watch = Command::new(env!("CARGO_BIN_EXE_lowtide"));
    if Command::new("id").arg("-u").text().trim() == "0" {
        // Root is refused too, once it has given up its privileges.
        watch = Command::new("setpriv");
        watch.args(["--bounding-set=-all", "--inh-caps=-all", env!("CARGO_BIN_EXE_lowtide")]);
    }
    watch.args(["watch", "--json"]);
    let report = Watch::pattern(watch, &patterns, "secretive", 4.0).report();
    assert!(report["kind"] == "unreadable" && report["notes"].to_string().contains("may not be read"), "{report}");
    assert_near(&report["bytes_per_second"], 4.0 * MIB, &report);
}

#[test]
fn gpu_memory_is_the_programs_own_or_is_said_not_to_be() {
    let (nvml, mut program) = (build("fake_nvml.c", "libnvidia-ml.so.1"), start(&mut Command::new("cat")));
    let watch = |listed: u32, variable: &str| {
        let (variable, value) = variable.split_once('=').unwrap_or((variable, "1"));
        let mut command = lowtide(&format!("watch --json --seconds 3 --pid {}", program.id()));
        command.env("LD_LIBRARY_PATH", nvml.folder.path()).env("FAKE_ID", listed.to_string()).env(variable, value);
        Watch::new(command, 3.0)
    };
    let watches = [watch(program.id(), "FAKE_TOLD"), watch(program.id(), "FAKE_WITHHELD"), watch(1, "FAKE_TOLD")];
    let refusals = ["FAKE_REFUSALS=1", "FAKE_REFUSALS=2"].map(|variable| watch(program.id(), variable));
    let ([own, withheld, other], [refused, patchy]) = (watches.map(Watch::report), refusals.map(Watch::report));
    program.wait().unwrap();

    assert!(
        own["gpu_scope"] == "process" && own["growing"] == "gpu" && first_lead(&own).contains("gradients"),
        "{own}"
    );
    assert_near(&own["bytes_per_second"], 32.0 * MIB, &own);
    assert!(
        withheld["gpu_scope"] == "whole_card" && withheld["notes"].to_string().contains("containers"),
        "{withheld}"
    );
    assert_near(&withheld["bytes_per_second"], 64.0 * MIB, &withheld);
    assert_eq!([&other["gpu_scope"], &other["verdict"]], ["unused", "flat"]);
    assert!(refused["gpu_scope"] == "unreadable" && refused["notes"].to_string().contains("NVML refused"), "{refused}");
    assert_eq!(refused["timeline"]["gpu_bytes"], Value::Null);
    assert_near(&patchy["bytes_per_second"], 32.0 * MIB, &patchy);
    assert!(patchy["timeline"]["gpu_bytes"].as_array().unwrap().iter().all(|bytes| *bytes != 0), "{patchy}");
}

#[test]
fn input_output_and_exit_status_pass_through() {
    let watch = start(lowtide("watch -- sh -c").arg("cat; echo oops >&2; exit 7"));
    watch.stdin.as_ref().unwrap().write_all(b"\xff bytes").unwrap();
    let output = watch.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"\xff bytes"[..]));
    assert!(String::from_utf8(output.stderr).unwrap().starts_with("oops\n\nlowtide watch: sh -c 'cat;"));

    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(lowtide("watch --json -o").arg(file.path()).args(["echo", "--json"]).text(), "--json\n");
    assert_eq!(serde_json::from_reader::<_, Value>(file).unwrap()["exit_status"], 0);

    let file = tempfile::NamedTempFile::new().unwrap();
    lowtide("watch --json -o /dev/stdout echo first").stdout(file.reopen().unwrap()).text();
    assert!(std::io::read_to_string(file).unwrap().starts_with("first\n{"));
}

#[test]
fn signals_pass_through_both_ways() {
    let ready = |script: &str| {
        let mut watch = start(lowtide("watch -- sh -c").arg(script));
        BufReader::new(watch.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        watch
    };
    for name in ["USR1", "40"] {
        let handles = ready(&format!("trap 'exit 9' {name}; echo ready; while :; do sleep 0.05; done"));
        signal(name, &handles);
        assert_eq!(handles.wait_with_output().unwrap().status.code(), Some(9));
    }

    // The output ends only once the program has gone too.
    for (name, number) in [("TERM", 15), ("KILL", 9)] {
        let dies = ready("echo ready; exec sleep 600");
        signal(name, &dies);
        let output = dies.wait_with_output().unwrap();
        assert_eq!((output.status.signal(), output.stderr.is_empty()), (Some(number), name == "KILL"));
    }
}

#[test]
fn passwords_and_control_characters_are_not_printed() {
    let output = lowtide("watch true").args(["--url=rtsp://me:p@ss/w 0rd@camera:554/a", "\x1b[2J"]).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(text.contains(r"'--url=rtsp://me:***@camera:554/a' '\u{1b}[2J'"), "{text}");
}

#[test]
fn what_cannot_be_watched_is_refused() {
    lowtide("watch -- ./no-such-program").fails(127, &["cannot run ./no-such-program"]);
    lowtide("watch --").arg("play rtsp://me:secret@camera").fails(127, &["cannot run play rtsp://me:***@camera"]);
    lowtide("watch -- ./batch.npy").fails(126, &["cannot run"]);
    lowtide("watch --pid 4000000000").fails(1, &["there is no process 4000000000"]);
    lowtide("watch").fails(2, &["--pid"]);
    lowtide("watch --interval 0 true").fails(2, &["0.001"]);
    lowtide("watch --html no/folder/page.html sleep 600").fails(1, &["cannot write no/folder/page.html"]);
}
