//! `-o` writes as it goes, and keeps what it has however the run ends.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::videos::VIDEOS;
use crate::{Outcomes, fixtures, lowtide, outputs, values};

/// The one array in a saved file, as the command reads it back.
fn saved(file: &Path) -> Value {
    outputs(&lowtide("run identity.pt").arg(file).json())[0].clone()
}

fn rows(file: &Path) -> usize {
    saved(file)["shape"][0].as_u64().unwrap() as usize
}

fn contents(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The same command, in a shell that runs `prelude` first.
fn after(prelude: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.current_dir(fixtures()).args(["-c", &format!("{prelude}; exec \"$@\""), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell
}

/// A run with `--json` that has printed its first results. It cannot get far ahead, since nobody reads the rest.
struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
    text: String,
}

impl Running {
    const RESULTS_SEEN: usize = 4;

    fn start(command: &mut Command) -> Self {
        let mut child = command.arg("--json").stdout(Stdio::piped()).spawn().unwrap();
        let (mut output, mut text) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        (0..=Self::RESULTS_SEEN).for_each(|_| assert!(output.read_line(&mut text).unwrap() > 0));
        Self { child, output, text }
    }

    /// Sends the signal twice, as `timeout` does, and gives the exit status and all that was printed.
    fn signal(mut self, name: &str) -> (Option<i32>, String) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &format!("{kill}; {kill}")]).status().unwrap().success());
        self.output.read_to_string(&mut self.text).unwrap();
        (self.child.wait().unwrap().code(), self.text)
    }
}

fn many_pictures(count: usize, file: &Path) -> Command {
    let mut command = lowtide("run identity.pt --size 8 -o");
    command.arg(file).args(vec!["rgb.png"; count]);
    command
}

#[test]
fn a_signal_leaves_a_whole_file_and_whole_json() {
    for (signal, status, name) in [("INT", 130, "out.npy"), ("TERM", 143, "out.npz"), ("HUP", 129, "out.npz")] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join(name);
        let (code, text) = Running::start(&mut many_pictures(2000, &file)).signal(signal);
        let printed = serde_json::from_str::<Value>(&text).unwrap()["results"].as_array().unwrap().len();
        assert_eq!((code, rows(&file), contents(folder.path())), (Some(status), printed, vec![file]));
    }
}

#[test]
fn a_run_under_nohup_outlives_its_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("out.npy");
    let (code, _) = Running::start(&mut after("trap '' HUP", &many_pictures(100, &file))).signal("HUP");
    assert_eq!((code, rows(&file)), (Some(0), 100));
}

#[test]
fn a_killed_run_leaves_valid_arrays() {
    for name in ["out.npy", "out.npz"] {
        let folder = tempfile::tempdir().unwrap();
        Running::start(&mut many_pictures(2000, &folder.path().join(name))).signal("KILL");
        let [left] = &contents(folder.path())[..] else { panic!("there is more than the file or its parts") };
        let array = if name == "out.npy" { folder.path().join(name) } else { left.join("feed0-0-output.npy") };
        assert!(rows(&array) >= Running::RESULTS_SEEN);
    }
}

#[test]
fn a_failure_keeps_the_results_before_it() {
    let alone = values(&outputs(&lowtide("run identity.pt rgb.png").json())[0]);
    for name in ["out.npy", "out.npz"] {
        for (bad, phrase) in [("deep.png", "cannot be joined"), ("animated.png", "several pictures")] {
            let folder = tempfile::tempdir().unwrap();
            let (file, words) =
                (folder.path().join(name), format!("run identity.pt rgb.png rgb.png {bad} rgb.png --json -o"));
            let output = lowtide(&words).arg(&file).output().unwrap();
            let run: Value = serde_json::from_slice(&output.stdout).unwrap();
            assert!(run["error"]["message"].as_str().unwrap().contains(phrase), "{run}");
            assert_eq!((output.status.code(), run["results"].as_array().unwrap().len()), (Some(1), 2));
            assert_eq!((values(&saved(&file)), contents(folder.path())), (alone.repeat(2), vec![file]));
        }
    }
}

#[test]
fn a_full_disk_keeps_the_results_that_fit() {
    // The limit is in blocks of 512 bytes. The header takes 128 bytes, and each result 768.
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("out.npy");
    after("ulimit -f 8", &many_pictures(9, &file)).fails(1, &["cannot write", "File too large"]);
    assert_eq!((rows(&file), fs::metadata(&file).unwrap().len()), (5, 128 + 5 * 768));

    let folder = tempfile::tempdir().unwrap();
    after("ulimit -f 8", &many_pictures(9, &folder.path().join("out.npz"))).fails(1, &["The results are in"]);
    assert_eq!(rows(&contents(folder.path())[0].join("feed0-0-output.npy")), 5);
}

#[test]
fn an_existing_file_stays_until_there_is_a_result() {
    let folder = tempfile::tempdir().unwrap();
    let (file, link) = (folder.path().join("out.npy"), folder.path().join("link.npy"));
    fs::write(&file, "precious").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    symlink("out.npy", &link).unwrap();
    for words in ["nowhere.pt 1", "classifier.pt rgb.png", "odd_names.pt 1", "identity.pt batch.npy --top 1"] {
        lowtide(&format!("run {words} -o")).arg(&link).fails(1, &[]);
    }
    after("ulimit -f 1", &many_pictures(1, &link)).fails(1, &["File too large"]);
    assert_eq!((fs::read_to_string(&file).unwrap(), contents(folder.path()).len()), ("precious".into(), 2));

    lowtide("run identity.pt 7 -o").arg(&link).text();
    assert_eq!((&saved(&file)["values"], link.is_symlink()), (&json!([7]), true));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn the_destination_is_checked_before_the_model_is_opened() {
    let folder = tempfile::tempdir().unwrap();
    let [input, other_name, taken] = ["in.npy", "same.npy", "folder.npy"].map(|name| folder.path().join(name));
    fs::copy(fixtures().join("batch.npy"), &input).unwrap();
    fs::hard_link(&input, &other_name).unwrap();
    fs::create_dir(&taken).unwrap();
    lowtide("run nowhere.pt 1 -o missing/out.npz").fails(1, &["cannot write missing/out.npz"]);
    lowtide("run nowhere.pt 1 -o").arg(&taken).fails(1, &["cannot write", "directory"]);
    lowtide("run nowhere.pt -o").arg(&other_name).arg(format!("x={}", input.display())).fails(1, &["would overwrite"]);
}

#[test]
fn a_pipe_as_the_destination_is_written_at_the_end() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("out.npy");
    symlink("/dev/stderr", &file).unwrap();
    let output = lowtide("run identity.pt batch.npy -o").arg(&file).output().unwrap();
    assert_eq!(output.stderr, fs::read(fixtures().join("batch.npy")).unwrap());
}

#[test]
fn memory_does_not_grow_with_the_results() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("out.npz");
    let peak = |count| {
        let run = lowtide("run identity.pt --size 140 -o").arg(&file).args(vec!["rgb.png"; count]).json();
        run["memory"]["peak_resident_bytes"].as_u64().unwrap()
    };
    let (few, many) = (peak(2), peak(20));
    assert!(many < few + fs::metadata(&file).unwrap().len() / 2, "{few} and then {many}");
}

#[test]
#[ignore = "needs libavcodec"]
fn endless_feeds_are_saved_one_after_another_with_libavcodec() {
    for name in ["out.npy", "out.npz"] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join(name);
        let words = format!("run identity.pt {VIDEOS}/h264.mp4 {VIDEOS}/larger.h264 --size 2 --repeat -o");
        let (code, text) = Running::start(lowtide(&words).arg(&file)).signal("TERM");
        let mut results = serde_json::from_str::<Value>(&text).unwrap()["results"].as_array().unwrap().clone();
        results.sort_by_key(|result| result["feed"] != "h264.mp4");
        let printed: Vec<_> = results.iter().flat_map(|result| values(&result["outputs"][0])).collect();
        assert_eq!((code, values(&saved(&file)), contents(folder.path())), (Some(143), printed, vec![file.clone()]));

        let Running { mut child, output, .. } = Running::start(lowtide(&words).arg(&file));
        drop(output);
        assert!(child.wait().unwrap().success() && rows(&file) >= Running::RESULTS_SEEN);
    }
}
