//! `inspect`, `plan` and `bench`.

use serde_json::{Value, json};

use crate::{Outcomes, lowtide};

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
    assert_eq!(within("run", total).json()["memory"]["total_bytes"], total);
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
