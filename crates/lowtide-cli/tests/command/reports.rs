//! `inspect`, `plan` and `bench`.

use serde_json::{Value, json};

use crate::{DIGITS, Outcomes, lowtide};

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn inspect_lists_inputs_and_every_missing_operator() {
    let spectral = lowtide("inspect spectral.pt").json();
    let missing = spectral["missing_operators"].as_array().unwrap();
    assert_eq!(
        missing.iter().map(|operator| &operator["name"]).collect::<Vec<_>>(),
        ["aten::fft_rfft", "aten::linalg_inv"]
    );
    assert!(lowtide("inspect spectral.pt").text().contains("aten::fft_rfft"));

    let gain = &lowtide("inspect mixed.pt").json()["inputs"][3];
    assert_eq!([&gain["name"], &gain["type"], &gain["optional"]], [&json!("gain"), &json!("float"), &json!(true)]);
    assert_eq!(lowtide("inspect declared.onnx").json()["inputs"][0]["shape"], json!(["batch", 4, 6, 1]));
    assert!(lowtide("inspect declared.onnx").text().contains("picture  <batch>x4x6x1:f32"));
}

#[test]
fn a_plan_gives_what_a_run_holds_and_the_smallest_limit_that_works() {
    let plan = lowtide("plan classifier.pt --threads 2 --shape 2×3×8×8").json();
    assert_eq!(plan, lowtide("plan classifier.pt --threads 2 batch.npy").json());
    assert_eq!(plan["outputs"], json!([{"name": "output", "shape": [2, 5], "dtype": "f32"}]));
    let total = plan["total_bytes"].as_u64().unwrap();
    assert!(number(&plan["weights_bytes"]) + number(&plan["arena_bytes"]) <= total as f64);

    let within = |command: &str, limit: u64| {
        lowtide(&format!("{command} classifier.pt batch.npy --threads 2 --memory-limit {limit}"))
    };
    assert_eq!(within("run", total).json()["memory"]["peak_bytes"], total);
    within("run", total - 1).fails(1, &["no room"]);
    within("plan", total - 1).fails(1, &["1 B over the limit"]);
}

#[test]
fn a_plan_takes_declared_shapes_pictures_and_a_gpu_that_is_not_there() {
    assert_eq!(lowtide("plan declared.onnx").json()["inputs"][0]["shape"], json!([1, 4, 6, 1]));
    let camera = lowtide("plan classifier.pt --shape 1080,1920,3:uint8 --size 8 --device cuda --precision f16").json();
    assert_eq!([&camera["device"], &camera["precision"]], ["cuda:0", "f16"]);
    assert!(number(&camera["arena_bytes"]) >= 1080.0 * 1920.0 * 3.0);
}

#[test]
fn a_plan_names_what_is_alive_at_its_peak_and_marks_estimates() {
    let plan = lowtide(&format!("plan {DIGITS}/digits.pt --shape 8x3x16x16")).json();
    let (peak, alive) = (&plan["peak"], plan["peak"]["tensors"].as_array().unwrap());
    let sum: u64 = alive.iter().map(|tensor| tensor["bytes"].as_u64().unwrap().next_multiple_of(256)).sum();
    assert!(peak["bytes"] == sum && plan["lower_bound_bytes"] == sum, "{plan}");
    assert!((1.0..=1.1).contains(&(number(&plan["packed_bytes"]) / sum as f64)), "{plan}");
    assert!(alive.iter().any(|tensor| tensor["shape"][0] == 8), "{plan}");
    let mut layers = alive.iter().chain([peak]).map(|tensor| tensor["layer"].as_str().unwrap());
    assert!(layers.all(|layer| layer.starts_with("features.")), "{plan}");
    assert_eq!([&plan["estimates"], &plan["largest_batch"]], [&json!([]), &Value::Null]);

    let on_gpu = || lowtide("plan classifier.pt batch.npy --device cuda");
    assert!(on_gpu().text().contains("context and code (estimated)"));
    let named = lowtide("plan classifier.pt batch.npy --card t4").json();
    assert_eq!([&named["device"], &named["card"], &named["precision"]], ["cuda:0", "T4", "f32"]);
    lowtide("plan classifier.pt batch.npy --card Voodoo").fails(1, &["T4", "RTX 4090"]);
    assert!(on_gpu().json()["estimates"].as_array().unwrap().contains(&json!("device_bytes")));
}

#[test]
fn the_largest_batch_runs_within_the_limit_and_the_next_does_not() {
    let within =
        |command: &str, shape: &str| lowtide(&format!("{command} --threads 1 --memory-limit 1M --shape {shape}"));
    let largest = within("plan classifier.pt", "1x3x8x8").json()["largest_batch"].as_u64().unwrap();
    within("bench classifier.pt --seconds 0", &format!("{largest}x3x8x8")).text();
    let next = format!("{}x3x8x8", largest + 1);
    within("bench classifier.pt --seconds 0", &next).fails(1, &["no room"]);
    within("plan classifier.pt", &next).fails(1, &[&format!("largest batch that fits the limit is {largest},")]);
    let refused: Value =
        serde_json::from_slice(&within("plan classifier.pt --json", &next).output().unwrap().stdout).unwrap();
    assert_eq!([&refused["error"]["kind"], &refused["largest_batch"]], [&json!("memory_limit"), &json!(largest)]);

    let pictures = |shape: &str| within("plan classifier.pt --size 8", shape).json()["largest_batch"].as_u64();
    assert!(pictures("48x64x3:u8") > Some(1) && pictures("48x64x3:u8") == pictures("2x48x64x3:u8"));
    assert!(within("plan identity.pt", "1x4").text().contains("no larger one was tried"));
    lowtide("plan classifier.pt batch.npy --memory-limit 1K").fails(1, &["no batch fits"]);
}

#[test]
fn bench_counts_calls_layers_and_arithmetic() {
    let bench = lowtide("bench classifier.pt --shape 1x3x8x8 --seconds 0").json();
    assert_eq!(bench["calls"], 5);
    assert_eq!(bench["flops"], 2 * (4 * 9 * 27 + 5 * 36));
    assert!(["min", "p10", "median", "p90", "max"].map(|key| number(&bench["latency_ms"][key])).is_sorted());
    assert!(number(&bench["peak_resident_bytes"]) > 0.0);
    assert_eq!(bench["layers"].as_array().unwrap().iter().filter(|layer| layer["kernel"] == "conv").count(), 2);

    let text = lowtide("bench classifier.pt batch.npy --seconds 0 --layers").text();
    assert!(
        ["median latency", "first result", "2x3x3x4", "peak resident"].iter().all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn plan_prints_each_stage_of_compiling() {
    let words = format!("plan {DIGITS}/digits.pt --shape 8x3x16x16");
    let print = |stage: &str| lowtide(&format!("{words} --print {stage}"));
    for stage in ["graph", "rewritten", "narrowed"] {
        let graph = print(stage).text();
        assert!(graph.starts_with("%0: 8x3x16x16:f32 = Input(0)") && graph.contains(" = Conv("), "{graph}");
    }
    let plan = print("plan").text();
    let steps = plan.lines().filter(|line| line.contains(" method=["));
    assert_eq!(json!(steps.count()), lowtide(&words).json()["steps"], "{plan}");
    assert_eq!(print("plan").json()["listing"], plan.trim_end());
    assert!(print("plan --card T4 --precision f16").text().starts_with("plan in f16"));
    print("fused").fails(2, &["graph, rewritten, narrowed, plan"]);
    print("plan --html page.html").fails(2, &["--html"]);
}
