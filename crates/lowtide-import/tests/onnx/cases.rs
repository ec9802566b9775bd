//! Reads the cases that `scripts/fixtures/onnx_cases.py` writes, and judges results against them.

use std::fs;
use std::path::{Path, PathBuf};

use lowtide_error::{Result, error};
use lowtide_ir::{Array, DType, TensorType, Tree};
use serde_json::Value;

pub struct Case {
    pub name: String,
    pub model: PathBuf,
    /// The inputs, or an error if one has an element type that lowtide lacks.
    pub inputs: Result<Vec<Tree<Array>>>,
    outputs: Result<Vec<Tree<Array>>>,
    relative_tolerance: f64,
    absolute_tolerance: f64,
}

pub fn read(folder: &Path) -> Vec<Case> {
    let elements = fs::read(folder.join("tensors.bin")).unwrap();
    let cases: Vec<Value> = serde_json::from_slice(&fs::read(folder.join("cases.json")).unwrap()).unwrap();
    let case = |case: &Value| Case {
        name: case["name"].as_str().unwrap().to_owned(),
        model: folder.join(case["model"].as_str().unwrap()),
        inputs: values(&case["inputs"], &elements),
        outputs: values(&case["outputs"], &elements),
        relative_tolerance: case["rtol"].as_f64().unwrap(),
        absolute_tolerance: case["atol"].as_f64().unwrap(),
    };
    cases.iter().map(case).collect()
}

fn values(list: &Value, elements: &[u8]) -> Result<Vec<Tree<Array>>> {
    let value = |value: &Value| match value {
        Value::Null => Ok(Tree::None),
        Value::Array(_) => values(value, elements).map(Tree::List),
        _ => {
            let dtype = DType::ALL.into_iter().find(|dtype| value["dtype"] == dtype.name());
            let dtype = dtype.ok_or_else(|| error!(Unsupported, "lowtide has no {} tensors", value["dtype"]))?;
            let ty = TensorType::new(dtype, serde_json::from_value::<Vec<usize>>(value["shape"].clone()).unwrap())?;
            let bytes = &elements[value["offset"].as_u64().unwrap() as usize..][..ty.bytes()];
            Array::from_bytes(ty, bytes).map(Tree::Tensor)
        }
    };
    list.as_array().unwrap().iter().map(value).collect()
}

impl Case {
    /// Describes how `result` differs from the expected one, if it does. Integers must be equal. Floats may differ by
    /// the case's tolerance, plus `roundings` rounding errors of the tensor's largest element.
    pub fn difference(&self, result: &Tree<Array>, roundings: f64) -> Option<String> {
        match (self.outputs.as_deref(), result) {
            (Err(error), _) => Some(format!("a result was given although {error}")),
            (Ok([only]), _) => self.tree_difference(only, result, roundings),
            (Ok(all), Tree::Dict(entries)) if all.len() == entries.len() => {
                all.iter().zip(entries).find_map(|(expected, (name, given))| {
                    self.tree_difference(expected, given, roundings).map(|difference| format!("{name:?}: {difference}"))
                })
            }
            _ => Some("the number of outputs differs".to_owned()),
        }
    }

    fn tree_difference(&self, expected: &Tree<Array>, given: &Tree<Array>, roundings: f64) -> Option<String> {
        let (expected_types, given_types) = (expected.map(Array::ty), given.map(Array::ty));
        if expected_types != given_types {
            return Some(format!("expected {expected_types:?}, got {given_types:?}"));
        }
        let mut pairs = expected.tensors().into_iter().zip(given.tensors());
        pairs.find_map(|(expected, given)| self.array_difference(expected, given, roundings))
    }

    fn array_difference(&self, expected: &Array, given: &Array, roundings: f64) -> Option<String> {
        let rounding = match expected.dtype() {
            DType::BF16 => 2f64.powi(-8),
            DType::F16 => 2f64.powi(-11),
            DType::F32 => 2f64.powi(-24),
            _ => 2f64.powi(-53),
        };
        let largest = expected.to_f64s().into_iter().map(f64::abs).filter(|x| x.is_finite()).fold(0.0, f64::max);
        let floor = self.absolute_tolerance + roundings * rounding * largest;
        let is_close = |a: f64, b: f64| {
            (a.is_nan() && b.is_nan()) || (a.is_finite() && (a - b).abs() <= floor + self.relative_tolerance * a.abs())
        };
        let mut pairs = expected.iter().zip(given.iter()).enumerate();
        let (index, (a, b)) =
            pairs.find(|(_, (a, b))| a != b && !(expected.dtype().is_float() && is_close(a.to_f64(), b.to_f64())))?;
        Some(format!("element {index} of {} is {b:?}, not {a:?}", expected.ty()))
    }
}
