//! Opens fixtures, evaluates them with the reference evaluator, and compares with what PyTorch gave.

use std::io::Write;
use std::path::{Path, PathBuf};

use lowtide_error::{ErrorKind, Result};
use lowtide_import::{DiskFiles, Files, ImportOptions, Program};
use lowtide_ir::{Array, Builder, DType, Graph, NodeId, Storage, TensorType, Tree, evaluate};
use serde_json::Value;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/torch").join(name)
}

pub fn open(name: &str, entry: Option<&str>) -> Result<Box<dyn Program>> {
    let options = ImportOptions { entry: entry.map(str::to_owned), ..ImportOptions::default() };
    lowtide_import::open(&fixture(name), &DiskFiles, &options)
}

pub fn zeros(dtype: DType, shape: &[usize]) -> Tree<Array> {
    Tree::Tensor(Array::zeros(TensorType::new(dtype, shape).unwrap()))
}

pub fn trace(program: &dyn Program, arguments: &[Tree<Array>]) -> Result<(Graph, Tree<NodeId>)> {
    let mut builder = Builder::new();
    let mut nodes: Vec<_> =
        arguments.iter().map(|tree| Some(tree.map(|array| builder.input(array.ty().clone())))).collect();
    nodes.resize(program.description().inputs.len().max(nodes.len()), None);
    let result = program.trace(&mut builder, &nodes)?;
    Ok((builder.finish(result.tensors().into_iter().copied().collect()), result))
}

pub fn run(program: &dyn Program, arguments: &[Tree<Array>]) -> Result<Tree<Array>> {
    let (graph, result) = trace(program, arguments)?;
    let inputs: Vec<Array> = arguments.iter().flat_map(Tree::tensors).cloned().collect();
    let mut outputs = evaluate::run(&graph, &inputs)?.into_iter();
    Ok(result.map(|_| outputs.next().unwrap()))
}

/// A call that PyTorch made, and its result.
pub struct Call {
    pub file: String,
    pub entry: Option<String>,
    pub arguments: Vec<Tree<Array>>,
    pub result: Tree<Array>,
}

/// Reads `NAME.calls`, as `scripts/fixtures/torch_store.py` writes it.
pub fn calls(name: &str) -> Vec<Call> {
    let packed = std::fs::read(fixture(&format!("{name}.calls"))).unwrap();
    let bytes = miniz_oxide::inflate::decompress_to_vec_zlib(&packed).unwrap();
    let (header, data) = bytes.split_at(bytes.iter().position(|&byte| byte == 0).unwrap());
    let calls: Vec<Value> = serde_json::from_slice(header).unwrap();
    let calls = calls.iter().map(|call| Call {
        file: call["file"].as_str().unwrap().to_owned(),
        entry: call["entry"].as_str().map(str::to_owned),
        arguments: call["arguments"].as_array().unwrap().iter().map(|argument| tree(argument, &data[1..])).collect(),
        result: tree(&call["result"], &data[1..]),
    });
    calls.collect()
}

fn tree(json: &Value, data: &[u8]) -> Tree<Array> {
    let all = |items: &Value| items.as_array().unwrap().iter().map(|item| tree(item, data)).collect::<Vec<_>>();
    match json {
        Value::Null => Tree::None,
        Value::Bool(value) => Tree::Bool(*value),
        Value::Number(number) => number.as_i64().map_or_else(|| Tree::Float(number.as_f64().unwrap()), Tree::Int),
        Value::String(text) => Tree::Str(text.clone()),
        Value::Array(_) => Tree::List(all(json)),
        Value::Object(fields) if fields.contains_key("tuple") => Tree::Tuple(all(&json["tuple"])),
        Value::Object(fields) if fields.contains_key("keys") => {
            Tree::Dict(all(&json["keys"]).into_iter().zip(all(&json["values"])).collect())
        }
        Value::Object(_) => {
            let dtype = DType::ALL.into_iter().find(|dtype| json["dtype"] == dtype.name()).unwrap();
            let ty =
                TensorType::new(dtype, serde_json::from_value::<Vec<usize>>(json["shape"].clone()).unwrap()).unwrap();
            let bytes = &data[json["offset"].as_u64().unwrap() as usize..][..ty.bytes()];
            Tree::Tensor(Array::from_bytes(ty, bytes).unwrap())
        }
    }
}

/// Replays every call of `NAME.calls`, and reports all differences at once.
pub fn assert_matches_pytorch(name: &str) {
    let (calls, mut faults) = (calls(name), Vec::new());
    assert!(!calls.is_empty());
    for call in &calls {
        let place = format!("{} {}", call.file, call.entry.as_deref().unwrap_or_default());
        match open(&call.file, call.entry.as_deref()).and_then(|program| run(&*program, &call.arguments)) {
            Ok(result) => compare(&result, &call.result, &place, &mut faults),
            Err(error) => faults.push(format!("{place}: {error}")),
        }
    }
    assert!(faults.is_empty(), "{} differences from PyTorch:\n{}", faults.len(), faults.join("\n"));
}

fn compare(got: &Tree<Array>, expected: &Tree<Array>, place: &str, faults: &mut Vec<String>) {
    match (got, expected) {
        (Tree::Tensor(got), Tree::Tensor(expected)) => {
            faults.extend(difference(got, expected).map(|fault| format!("{place}: {fault}")))
        }
        (Tree::Tuple(got), Tree::Tuple(expected)) | (Tree::List(got), Tree::List(expected))
            if got.len() == expected.len() =>
        {
            for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
                compare(got, expected, &format!("{place}[{index}]"), faults);
            }
        }
        (Tree::Dict(got), Tree::Dict(expected))
            if got.iter().map(|(key, _)| key).eq(expected.iter().map(|(key, _)| key)) =>
        {
            for ((key, got), (_, expected)) in got.iter().zip(expected) {
                compare(got, expected, &format!("{place} {key:?}"), faults);
            }
        }
        _ if got == expected => {}
        _ => faults.push(format!("{place}: {got:?} is not {expected:?}")),
    }
}

fn difference(got: &Array, expected: &Array) -> Option<String> {
    if got.ty() != expected.ty() {
        return Some(format!("the type is {}, not {}", got.ty(), expected.ty()));
    }
    let tolerance = match got.dtype() {
        DType::BF16 => 2e-2,
        DType::F16 => 3e-3,
        DType::F32 | DType::F64 => 1e-5,
        _ => 0.0,
    };
    let (got, expected) = (got.to_f64s(), expected.to_f64s());
    let finite = expected.iter().filter(|value| value.abs() < 1e30);
    let typical = finite.map(|value| value.abs()).sum::<f64>() / expected.len() as f64;
    let close = |a: f64, b: f64| {
        a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= tolerance * (b.abs() + typical))
    };
    let index = (0..got.len()).find(|&index| !close(got[index], expected[index]))?;
    Some(format!("element {index} is {}, not {}", got[index], expected[index]))
}

struct InMemory<'a>(&'a [u8]);

impl Files for InMemory<'_> {
    fn open(&self, _: &Path) -> Result<Storage> {
        Ok(self.0.to_vec().into())
    }
}

pub fn open_bytes(bytes: &[u8]) -> Result<Box<dyn Program>> {
    lowtide_import::open(Path::new("model"), &InMemory(bytes), &ImportOptions::default())
}

/// The names and contents of a fixture's entries.
pub fn unzip(name: &str) -> Vec<(String, Vec<u8>)> {
    let archive = rawzip::ZipArchive::from_slice(std::fs::read(fixture(name)).unwrap()).unwrap();
    let entries = archive.entries().map(|record| {
        let record = record.unwrap();
        let data = archive.get_entry(record.wayfinder()).unwrap().data();
        let is_stored = record.compression_method() == rawzip::CompressionMethod::STORE;
        let content = if is_stored { data.to_vec() } else { miniz_oxide::inflate::decompress_to_vec(data).unwrap() };
        (String::from_utf8(record.file_path().as_bytes().to_vec()).unwrap(), content)
    });
    entries.collect()
}

pub fn zip(entries: &[(impl AsRef<str>, impl AsRef<[u8]>)]) -> Vec<u8> {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for (name, content) in entries {
        let (mut entry, config) = archive.new_file(name.as_ref()).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        writer.write_all(content.as_ref()).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap()
}

/// Asserts that `result` is an error of `kind` whose message has each of `words`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("expected a refusal that says {words:?}") };
    assert!(
        error.kind() == kind && words.iter().all(|word| error.message().contains(word)),
        "{error:?} lacks {words:?}"
    );
}
