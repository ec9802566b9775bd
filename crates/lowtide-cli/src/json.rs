//! The JSON forms of errors, models and memory reports, which several commands print. The keys are documented, and must
//! not change.

use lowtide::{Entry, Error, ErrorKind, MemoryReport, Model, Scalar, Shortfall};
use serde_json::{Value, json};

pub fn error(error: &Error) -> Value {
    let kind = match error.kind() {
        ErrorKind::Model => "model",
        ErrorKind::Unsupported => "unsupported",
        ErrorKind::Input => "input",
        ErrorKind::MemoryLimit => "memory_limit",
        ErrorKind::Device => "device",
        ErrorKind::Feed => "feed",
        ErrorKind::Timeout => "timeout",
        _ => "internal",
    };
    let mut object = json!({"kind": kind, "message": error.message()});
    if let Some(Shortfall { needed_bytes, available_bytes, limit_bytes }) = error.shortfall() {
        object["needed_bytes"] = needed_bytes.into();
        object["available_bytes"] = available_bytes.into();
        object["limit_bytes"] = limit_bytes.into();
    }
    object
}

/// Returns the keys that describe the model and its device, followed by the keys of `rest`.
pub fn about(model: &Model, rest: Value) -> Value {
    let mut object = json!({
        "model": model.name(),
        "device": model.runtime().device().to_string(),
        "device_description": model.runtime().device_description(),
        "precision": model.precision().to_string(),
    });
    if let (Some(object), Value::Object(rest)) = (object.as_object_mut(), rest) {
        object.extend(rest);
    }
    object
}

pub fn memory(report: &MemoryReport) -> Value {
    let entry = |entry: &Entry| json!({"owner": *entry.owner, "purpose": entry.purpose.name(), "bytes": entry.bytes});
    json!({
        "entries": report.entries.iter().map(entry).collect::<Value>(),
        "total_bytes": report.total_bytes,
        "peak_bytes": report.peak_bytes,
        "limit_bytes": report.limit_bytes,
        "other_bytes": report.other_bytes(),
        "driver_bytes": report.driver_bytes,
        "card_bytes": report.card_bytes,
        "host_entries": report.host_entries.iter().map(entry).collect::<Value>(),
        "host_bytes": report.host_bytes,
        "file_bytes": report.file_bytes,
        "resident_bytes": report.process.map(|process| process.resident_bytes),
        "peak_resident_bytes": report.process.map(|process| process.peak_resident_bytes),
    })
}

/// Converts one element. JSON has no NaN or infinity, so those become `null`.
pub fn scalar(value: Scalar) -> Value {
    match value {
        Scalar::Bool(value) => value.into(),
        Scalar::Int(value) => value.into(),
        Scalar::Float(value) => value.into(),
    }
}
