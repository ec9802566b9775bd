//! Helpers that open fixtures, run them in the reference evaluator, and compare the results.

use std::fs;
use std::path::{Path, PathBuf};

use lowtide_error::{ErrorKind, Result};
use lowtide_import::{DiskFiles, ImportOptions, Program};
use lowtide_ir::{Array, Builder, DType, Graph, TensorType, Tree, evaluate};

pub type Named = Vec<(String, Array)>;

#[derive(Default)]
pub struct Call {
    pub inputs: Named,
    pub outputs: Named,
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tensorflow").join(name)
}

/// A copy of a SavedModel that a test may change.
pub fn copy_of(name: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    fs::create_dir(copy.path().join("variables")).unwrap();
    for folder in ["", "variables"] {
        let entries = fs::read_dir(fixture(name).join(folder)).unwrap().map(|entry| entry.unwrap());
        for file in entries.filter(|entry| entry.path().is_file()) {
            fs::write(copy.path().join(folder).join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
    }
    copy
}

pub fn calls(name: &str) -> Vec<Call> {
    let bytes = fs::read(fixture(&format!("{name}.calls"))).unwrap();
    let (mut rest, mut calls) = (&bytes[..], Vec::<Call>::new());
    while let Some(end) = rest.iter().position(|&byte| byte == b'\n') {
        let words: Vec<&str> = str::from_utf8(rest.split_off(..=end).unwrap()).unwrap().split_whitespace().collect();
        let [role, name, dtype, sizes @ ..] = &words[..] else {
            calls.push(Call::default());
            continue;
        };
        let dtype = DType::ALL.into_iter().find(|known| known.name() == *dtype).unwrap();
        let ty = TensorType::new(dtype, sizes.iter().map(|size| size.parse().unwrap()).collect::<Vec<_>>()).unwrap();
        let array = Array::from_bytes(ty.clone(), rest.split_off(..ty.bytes()).unwrap()).unwrap();
        let call = calls.last_mut().unwrap();
        if *role == "input" { &mut call.inputs } else { &mut call.outputs }.push((name.to_string(), array));
    }
    assert!(!calls.is_empty());
    calls
}

pub fn open(path: &Path, options: &ImportOptions) -> Result<Box<dyn Program>> {
    lowtide_import::open(path, &DiskFiles, options)
}

pub fn open_text(text: &str, options: &ImportOptions) -> Result<Box<dyn Program>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), text).unwrap();
    open(file.path(), options)
}

/// Options that choose inputs and outputs by name. An empty list keeps the file's own.
pub fn choosing(inputs: &[&str], outputs: &[&str]) -> ImportOptions {
    let names = |names: &[&str]| (!names.is_empty()).then(|| names.iter().map(|name| name.to_string()).collect());
    ImportOptions { inputs: names(inputs), outputs: names(outputs), ..ImportOptions::default() }
}

pub fn entry(name: &str) -> ImportOptions {
    ImportOptions { entry: Some(name.into()), ..ImportOptions::default() }
}

pub fn floats(name: &str, shape: &[usize], values: &[f32]) -> (String, Array) {
    (name.into(), Array::from_slice(shape, values).unwrap())
}

/// Traces as the runtime does. Returns the graph, its inputs, and the result with each tensor's index among its
/// outputs.
pub fn trace(program: &dyn Program, inputs: &[(String, Array)]) -> Result<(Graph, Vec<Array>, Tree<usize>)> {
    let (mut builder, mut arrays, mut arguments) = (Builder::new(), Vec::new(), Vec::new());
    for parameter in &program.description().inputs {
        arguments.push(inputs.iter().find(|(name, _)| *name == parameter.name).map(|(_, array)| {
            if parameter.decides_shape {
                return Tree::Tensor(builder.literal(array.clone()));
            }
            arrays.push(array.clone());
            Tree::Tensor(builder.input(array.ty().clone()))
        }));
    }
    let mut outputs = Vec::new();
    let places = program.trace(&mut builder, &arguments)?.map(|&id| {
        outputs.push(id);
        outputs.len() - 1
    });
    Ok((builder.finish(outputs), arrays, places))
}

pub fn run(program: &dyn Program, inputs: &[(String, Array)]) -> Result<Tree<Array>> {
    let (graph, arrays, places) = trace(program, inputs)?;
    let results = evaluate::run(&graph, &arrays)?;
    Ok(places.map(|&place| results[place].clone()))
}

fn agrees(actual: &Array, expected: &Array) -> bool {
    let tolerance = if expected.dtype().is_float() { 1e-5 } else { 0.0 };
    let close = |(a, b): (f64, f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= tolerance * (1.0 + b.abs()))
    };
    actual.ty() == expected.ty() && actual.to_f64s().into_iter().zip(expected.to_f64s()).all(close)
}

#[track_caller]
pub fn assert_answers(program: &dyn Program, calls: &[Call]) {
    for call in calls {
        let result = run(program, &call.inputs).unwrap();
        assert_eq!(result.tensors().len(), call.outputs.len());
        for (name, expected) in &call.outputs {
            let actual = if call.outputs.len() == 1 { Some(&result) } else { result.get(name) };
            let actual = actual.and_then(Tree::tensor).unwrap();
            assert!(agrees(actual, expected), "{name} is {actual:?}, not {expected:?}");
        }
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let Err(error) = result else { panic!("it was accepted") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(parts.iter().all(|part| error.message().contains(part)), "{error}");
}
