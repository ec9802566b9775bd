//! Tests the ONNX importer against ONNX Runtime's answers. `scripts/fixtures/onnx_models.py` writes the fixtures.

mod cases;
mod external;
mod reference;
mod refusals;
mod signature;

use std::path::{Path, PathBuf};

use lowtide_error::{Error, ErrorKind, Result};
use lowtide_ir::{Array, DType, Op, Scalar, TensorType, Tree};

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/onnx")
}

fn fixture(name: &str) -> PathBuf {
    folder().join(format!("{name}.onnx"))
}

/// A tensor whose elements are -1, 0, 1 and so on.
fn tensor(dtype: DType, shape: &[usize]) -> Tree<Array> {
    Tree::Tensor(Array::from_fn(TensorType::new(dtype, shape).unwrap(), |index| Scalar::Int(index as i64 - 1)))
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error: Error = result.err().unwrap_or_else(|| panic!("expected an error about {words:?}"));
    assert!(error.kind() == kind && words.iter().all(|word| error.message().contains(word)), "{error:?}");
}

#[test]
fn models_match_onnx_runtime() {
    let cases = cases::read(&folder());
    assert!(cases.len() > 10);
    for case in cases {
        let result = reference::open(&case.model).and_then(|model| reference::run(&*model, &case.inputs.clone()?));
        let result = result.unwrap_or_else(|error| panic!("{}: {error}", case.name));
        assert_eq!(case.difference(&result, 0.0), None, "{}", case.name);
    }
}

#[test]
fn quantised_products_ask_for_exact_sums() {
    let case = cases::read(&folder()).into_iter().find(|case| case.model == fixture("quantized")).unwrap();
    let (graph, ..) = reference::trace(&*reference::open(&case.model).unwrap(), &case.inputs.unwrap()).unwrap();
    let needed = graph.needed(|_| false);
    let ops = Vec::from_iter(graph.ids().filter(|id| needed[id.index()]).map(|id| &graph[id].op));
    let products = Vec::from_iter(ops.into_iter().filter(|op| matches!(op, Op::Conv { .. } | Op::MatMul(_))));
    assert!(products.len() > 2 && products.iter().all(|op| op.has_exact_sums()), "{products:?}");
}

#[test]
fn supported_operators_are_listed_once() {
    let names = lowtide_import::supported_onnx_operators();
    assert!(names.contains(&"Conv") && names.windows(2).all(|pair| pair[0] < pair[1]));
}
