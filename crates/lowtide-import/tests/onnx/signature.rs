//! Tests how an ONNX model's inputs and outputs are described, chosen and checked.

use lowtide_error::{ErrorKind, Result};
use lowtide_import::{Dimension, DiskFiles, ImportOptions, Program};
use lowtide_ir::DType::{F32, F64, I64};
use lowtide_ir::{Array, Tree};

use crate::reference::{open, run};
use crate::{assert_fails, fixture, tensor};

fn open_part(name: &str, inputs: Option<&[&str]>, outputs: Option<&[&str]>) -> Result<Box<dyn Program>> {
    let names = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    let options = ImportOptions { inputs: inputs.map(names), outputs: outputs.map(names), ..Default::default() };
    lowtide_import::open(&fixture(name), &DiskFiles, &options)
}

fn deciding(name: &str) -> Vec<bool> {
    open(&fixture(name)).unwrap().description().inputs.iter().map(|input| input.decides_shape).collect()
}

#[test]
fn only_inputs_whose_values_reach_a_shape_decide_one() {
    assert_eq!(deciding("symbolic"), [false, false, true]);
    assert_eq!(deciding("functions"), [false, true]);
    assert_eq!(deciding("loops"), [false, true]);
    assert_eq!(deciding("shape_from_values"), [false]);
}

#[test]
fn weights_listed_as_inputs_are_not_parameters() {
    let model = open(&fixture("external")).unwrap();
    let description = model.description();
    assert_eq!(description.inputs.len(), 1);
    assert_eq!(description.inputs[0].shape, Some(vec![Dimension::Free("n".into()), Dimension::Fixed(16)]));
    assert_eq!((description.format.as_str(), description.stored_bytes), ("ONNX (opset 18)", 2 * 16 * 24 * 4));
}

#[test]
fn arguments_are_checked_against_the_declaration() {
    let model = open(&fixture("symbolic")).unwrap();
    let call = |x, mask: &[usize]| run(&*model, &[x, tensor(F32, mask), tensor(I64, &[2])]);
    assert!(call(tensor(F32, &[2, 3, 2]), &[2, 3]).unwrap().get("z").is_some());
    assert_fails(call(tensor(F64, &[2, 3, 2]), &[2, 3]), ErrorKind::Input, &["`x`", "expects f32", "f64"]);
    assert_fails(call(tensor(F32, &[2, 3, 5]), &[2, 3]), ErrorKind::Input, &["[batch, length, 2]", "2x3x5"]);
    assert_fails(call(tensor(F32, &[2, 3]), &[2, 3]), ErrorKind::Input, &["[batch, length, 2]", "2x3"]);
    assert_fails(call(tensor(F32, &[2, 3, 2]), &[2, 1]), ErrorKind::Input, &["`mask`", "`length` is 1", "3 in `x`"]);
    assert_fails(call(Tree::Str("x".into()), &[2, 3]), ErrorKind::Input, &["expects a tensor"]);
}

#[test]
fn a_number_serves_for_a_scalar_input() {
    let model = open(&fixture("loops")).unwrap();
    let result = run(&*model, &[tensor(F32, &[3, 2]), Tree::Int(4)]).unwrap();
    assert_eq!(result.get("all").and_then(Tree::tensor).map(Array::shape), Some(&[5, 3, 2][..]));
    assert_fails(run(&*model, &[tensor(F32, &[3, 2]), Tree::Float(0.5)]), ErrorKind::Input, &["i64", "0.5"]);
}

#[test]
fn chosen_outputs_leave_out_what_follows_them() {
    let model = open_part("lacking", None, Some(&["rectified"])).unwrap();
    assert!(model.operators().iter().all(|operator| operator.supported));
    let result = run(&*model, &[tensor(F32, &[2, 2])]).unwrap();
    assert_eq!(result.tensor().unwrap().to_f64s(), [0.0, 0.0, 1.0, 2.0]);
    assert_eq!(open_part("symbolic", None, Some(&["z"])).unwrap().description().inputs.len(), 1);
    assert_fails(open_part("lacking", None, Some(&["nowhere"])), ErrorKind::Input, &["no value named `nowhere`"]);
}

#[test]
fn chosen_inputs_leave_out_what_precedes_them() {
    let model = open_part("unsorted", Some(&["a"]), None).unwrap();
    let result = run(&*model, &[tensor(F32, &[2])]).unwrap();
    assert_eq!(result.tensor().unwrap().as_slice::<f32>(), [-1.0 + (-1f32).exp(), 1.0]);
    assert_fails(open_part("unsorted", Some(&["b"]), None), ErrorKind::Input, &["also depend on `x`"]);
}
