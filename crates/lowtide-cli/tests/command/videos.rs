//! Videos and cameras.

use std::io::{BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::{Outcomes, fixtures, lowtide, values};

pub const VIDEOS: &str = "../../../lowtide/tests/fixtures/feeds";

fn run(words: &str) -> Command {
    lowtide(&format!("run {}", words.replace('~', VIDEOS)))
}

fn results_of<'a>(run: &'a Value, feed: &str) -> Vec<&'a Value> {
    run["results"].as_array().unwrap().iter().filter(|result| result["feed"] == feed).collect()
}

/// An address whose port is held by the local end of a connection, so that nobody listens on it.
fn dead_camera() -> (String, impl Sized) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (format!("rtsp://ann:hunter2@{}/door?channel=1", holder.local_addr().unwrap()), (holder, listener))
}

#[test]
#[ignore = "needs libavcodec"]
fn the_model_gets_the_pixels_of_ffmpeg_with_libavcodec() {
    let run = run("identity.pt ~/h264.mp4 --crop 0,0,1,1 --scale 1").json();
    let theirs = std::fs::read(fixtures().join(VIDEOS).join("h264.mp4.rgb")).unwrap();
    let results = results_of(&run, "h264.mp4");
    assert_eq!((results.len(), &results[5]["frame"], &results[5]["time"]), (24, &json!(5), &json!(0.2)));
    for (result, theirs) in results.iter().zip(theirs.chunks(theirs.len() / 24)) {
        let ours = values(&result["outputs"][0]);
        assert!(
            ours.len() == 3 && ours.iter().zip(theirs).all(|(ours, theirs)| (ours - f64::from(*theirs)).abs() <= 2.0)
        );
    }
    assert_eq!((&run["feeds"][0]["frames"], &run["feeds"][0]["state"]), (&json!(24), &json!("ended")));
    assert!(run["memory"]["entries"].as_array().unwrap().iter().any(|entry| entry["owner"] == "h264.mp4"));
}

#[test]
#[ignore = "needs libavcodec"]
fn a_batch_gives_what_each_video_gives_alone_with_libavcodec() {
    let folder = tempfile::tempdir().unwrap();
    for flags in ["--size 4x6", "--size 4x6 --no-batch", "--size 4 --shorter-side 5"] {
        let saved = folder.path().join("all.npy");
        let together = run(&format!("identity.pt ~/h265.mkv ~/larger.h264 {flags} --frames 9 -o")).arg(&saved).json();
        let mut expected = Vec::new();
        for name in ["h265.mkv", "larger.h264"] {
            let alone = run(&format!("identity.pt ~/{name} {flags} --frames 9")).json();
            assert_eq!(results_of(&together, name), results_of(&alone, name), "{flags}");
            expected.extend(results_of(&alone, name).iter().flat_map(|result| values(&result["outputs"][0])));
        }
        let echoed = lowtide("run identity.pt").arg(&saved).json();
        assert_eq!(
            (values(&echoed["results"][0]["outputs"][0]), &echoed["results"][0]["outputs"][0]["shape"][0]),
            (expected, &json!(15))
        );
    }
}

#[test]
#[ignore = "needs libavcodec"]
fn an_axis_that_only_looks_like_the_batch_is_not_split_with_libavcodec() {
    let words = "channel_means.pt ~/h264.mp4 ~/h265.mp4 ~/h265.mkv --size 2 --frames 2";
    assert_eq!(run(words).json()["results"], run(words).arg("--no-batch").json()["results"]);
}

#[test]
#[ignore = "needs libavcodec"]
fn a_dead_camera_holds_up_no_video_with_libavcodec() {
    let (camera, _port) = dead_camera();
    run(&format!("identity.pt {camera}")).fails(1, &["ann:***@127.0.0.1", "Connection refused"]);
    run(&format!("identity.pt {camera} {camera}")).fails(1, &["Connection refused"]);
    let output = run(&format!("identity.pt {camera} ~/h264.mp4 --size 2 --json")).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), results_of(&report, "h264.mp4").len()), (Some(1), 24));
    assert_eq!(report["error"]["kind"], "feed");
    assert!(!String::from_utf8([output.stdout, output.stderr].concat()).unwrap().contains("hunter2"));
}

#[test]
#[ignore = "needs libavcodec"]
fn bad_videos_are_explained_with_libavcodec() {
    run("identity.pt ~/sound.mp4").fails(1, &["sound.mp4", "no video track"]);
    run("identity.pt ~/h264.mp4 ~/vp9.webm").fails(1, &["V_VP9"]);
    run("identity.pt ~/1080p.h264 --memory-limit 9M").fails(1, &["1920x1080", "is needed"]);
    let cut = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&cut, &std::fs::read(fixtures().join(VIDEOS).join("h265.mp4")).unwrap()[..6000]).unwrap();
    run("identity.pt --size 2").arg(cut.path()).fails(1, &["cut short"]);
}

#[test]
#[ignore = "needs libavcodec"]
fn ctrl_c_or_a_closed_pipe_ends_an_endless_run_with_libavcodec() {
    for interrupts in [true, false] {
        let mut child =
            run("identity.pt ~/h264.mp4 --size 2 --realtime --repeat").stdout(Stdio::piped()).spawn().unwrap();
        let (mut output, mut text) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        while !text.contains("h264.mp4, frame") {
            assert!(output.read_line(&mut text).unwrap() > 0, "{text}");
        }
        if interrupts {
            assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
            output.read_to_string(&mut text).unwrap();
            assert!(text.contains("dropped") && text.contains("h264.mp4 feed"), "{text}");
        }
        drop(output);
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn videos_and_their_flags_are_refused_elsewhere() {
    lowtide(&format!("bench identity.pt {VIDEOS}/h264.mp4")).fails(1, &["lowtide run"]);
    run("identity.pt rgb.png --frames 3").fails(1, &["no video or camera"]);
    run("identity.pt ~/h264.mp4 rgb.png").fails(1, &["too many inputs"]);
}

#[test]
fn an_address_in_the_wrong_place_keeps_its_password() {
    let (camera, _port) = dead_camera();
    for words in [
        "@",
        "run @",
        "run @ identity.pt",
        "run identity.pt rgb.png --size @",
        "run identity.pt rgb.png --size=@",
        "run identity.pt rgb.png --labels @",
        "run identity.pt rgb.png -o @",
        "run identity.pt absent=@",
        "inspect identity.pt @",
        "bench identity.pt @",
    ] {
        for camera in [camera.clone(), camera.replace("://", ":/"), camera.replace("hunter2", "x=\"hunter2")] {
            let output = lowtide(&words.replace('@', &camera)).arg("--json").output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(!output.status.success() && !text.contains("hunter2"), "{words}: {text}");
        }
    }
}
