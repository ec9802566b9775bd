//! `soak`, as it is and with leaks planted by a preloaded library.

use std::process::Command;

use serde_json::{Value, json};

use crate::programs::build;
use crate::{DIGITS, Outcomes, lowtide};

fn failed(command: &mut Command) -> Value {
    let leak = build("planted_leak.c", "leak.so");
    let output = command.env("LD_PRELOAD", &leak.path).arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &report["passed"]), (Some(1), &json!(false)), "{}", report["summary"]);
    report
}

#[test]
fn passes_over_calls_shapes_and_reloads() {
    let soak = lowtide(&format!("soak {DIGITS}/digits.pt --shape 1..40x3x16x16 --calls 100 --reloads 4")).json();
    assert_eq!([&soak["passed"], &soak["shapes"], &soak["gpu_bytes"]], [&json!(true), &json!(40), &Value::Null]);
    assert_eq!(
        soak["planned_bytes"],
        lowtide(&format!("plan {DIGITS}/digits.pt --shape 40x3x16x16")).json()["total_bytes"]
    );
    assert!(soak["resident_bytes"]["loaded"].as_u64() > soak["planned_bytes"].as_u64().map(|bytes| bytes / 2));
    assert_eq!([&soak["threads"]["remained"], &soak["descriptors"]["remained"]], [0, 0]);

    let text = lowtide("soak classifier.pt batch.npy --reloads 0").text();
    assert!(text.contains("Passed: no growth in 1000 calls") && !text.contains("each reload"), "{text}");
}

#[test]
fn fails_on_a_planted_leak_and_measures_it() {
    let result_bytes = 4 * 50_176;
    let leaky = |flags: &str| {
        let mut command = lowtide(&format!("soak identity.pt --shape 50176 {flags}"));
        command.env("LEAK_BYTES", result_bytes.to_string());
        command
    };
    let report = failed(&mut leaky("--calls 100 --reloads 8"));
    for key in ["per_call", "per_reload"] {
        let measured = report["resident_bytes"][key].as_f64().unwrap();
        assert!((measured / f64::from(result_bytes) - 1.0).abs() < 0.1, "{key} is {measured}");
    }
    failed(&mut leaky("--calls 0 --reloads 8"));

    let leak = build("planted_leak.c", "leak.so");
    assert_eq!(leaky("--calls 100 --tolerance 64M").env("LD_PRELOAD", &leak.path).json()["passed"], true);
}

#[test]
fn fails_on_what_is_kept_for_each_shape() {
    let soak = || lowtide("soak identity.pt --shape 131072..260096/2048 --calls 128 --reloads 0");
    assert_eq!(soak().json()["passed"], true);
    let report = failed(soak().env("LEAK_SIZES", "1"));
    assert!(report["summary"].as_str().unwrap().ends_with("stayed after close"), "{}", report["summary"]);
}

#[test]
fn fails_on_descriptors_that_stay_open() {
    let report = failed(lowtide("soak classifier.pt batch.npy --calls 10 --reloads 4").env("LEAK_DESCRIPTORS", "1"));
    assert!(report["summary"].as_str().unwrap().starts_with("Failed: descriptors grew by"), "{}", report["summary"]);
}

#[test]
fn refuses_what_measures_nothing() {
    lowtide("soak identity.pt --shape 4 --calls 0 --reloads 0").fails(1, &["nothing to measure"]);
    lowtide("soak identity.pt --shape 9..4").fails(2, &["from low to high"]);
    lowtide("soak classifier.pt --shape 1..999x3x8x8 --memory-limit 200K --threads 1").fails(1, &["no room"]);
}
