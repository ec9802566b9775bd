//! Tests the choice of inputs and outputs, the text format, refusals and limits, on small graphs written as text.

use lowtide_error::ErrorKind::{Input, Model, Unsupported};
use lowtide_error::Result;
use lowtide_import::ImportOptions;
use lowtide_ir::{Array, Builder, DType, Tree};

use crate::support::*;

/// Each attribute is `name` followed by its value's fields.
fn node(name: &str, op: &str, inputs: &[&str], attributes: &[(&str, &str)]) -> String {
    let attributes = attributes.iter().map(|(key, value)| format!("attr {{ key: '{key}' value {{ {value} }} }}"));
    format!("node {{ name: '{name}' op: '{op}' input: {inputs:?} {} }}\n", attributes.collect::<String>())
}

fn placeholder(name: &str, dtype: &str, shape: &str) -> String {
    node(name, "Placeholder", &[], &[("dtype", &format!("type: {dtype}")), ("shape", &format!("shape {{ {shape} }}"))])
}

fn constant(name: &str, tensor: &str) -> String {
    node(name, "Const", &[], &[("value", &format!("tensor {{ {tensor} }}"))])
}

/// A graph with the input `x`, of two columns, and then `nodes`.
fn graph(nodes: &[String]) -> String {
    placeholder("x", "DT_FLOAT", "dim { size: -1 } dim { size: 2 }") + &nodes.concat() + "versions { producer: 27 }"
}

/// A function of `a` that returns `result`.
fn function(name: &str, nodes: &[String], result: &str) -> String {
    let signature = format!("signature {{ name: '{name}' input_arg {{ name: 'a' }} output_arg {{ name: 'b' }} }}");
    let nodes = nodes.concat().replace("node {", "node_def {");
    format!("library {{ function {{ {signature} {nodes} ret {{ key: 'b' value: '{result}' }} }} }}\n")
}

fn call(name: &str, function: &str, input: &str) -> String {
    node(name, "PartitionedCall", &[input], &[("f", &format!("func {{ name: '{function}' }}"))])
}

fn run_graph(nodes: &[String]) -> Result<Tree<Array>> {
    run(&*open_text(&graph(nodes), &ImportOptions::default())?, &[floats("x", &[1, 2], &[1.0, -2.0])])
}

fn values(result: &Tree<Array>) -> Vec<Vec<f64>> {
    result.tensors().into_iter().map(Array::to_f64s).collect()
}

#[test]
fn loose_ends_are_the_outputs_and_any_tensor_can_be_fed() {
    let nodes = [
        placeholder("unused", "DT_STRING", ""),
        constant("axis", "dtype: DT_INT32 int_val: 1"),
        node("negated", "Neg", &["x"], &[]),
        node("halves", "Split", &["axis", "negated"], &[("num_split", "i: 2")]),
        node("positive", "Relu", &["negated:0"], &[]),
        node("init", "NoOp", &["^axis"], &[]),
    ];
    let result = run_graph(&nodes).unwrap();
    assert_eq!(values(&result), [vec![-1.0], vec![2.0], vec![0.0, 2.0]]);
    assert!(["halves:0", "halves:1", "positive"].iter().all(|name| result.get(name).is_some()));

    let open = |inputs, outputs| open_text(&graph(&nodes), &choosing(inputs, outputs));
    let tail = open(&["negated"], &["halves:1"]).unwrap();
    assert_eq!(run(&*tail, &[floats("negated", &[1, 2], &[5.0, 6.0])]).unwrap().tensor().unwrap().to_f64s(), [6.0]);
    assert_refused(open(&[], &["neg"]), Input, &["no tensor neg", "negated"]);
    assert_refused(open(&["axis"], &["positive"]), Input, &["placeholder x"]);
    assert_refused(open(&["x", "x:0"], &[]), Input, &["same tensor"]);
}

#[test]
fn arguments_are_checked_against_their_placeholders() {
    let program = open_text(&graph(&[node("y", "Neg", &["x"], &[])]), &ImportOptions::default()).unwrap();
    assert_refused(run(&*program, &[floats("x", &[3], &[0.0; 3])]), Input, &["input x", "?x2", "given 3"]);
    assert_refused(run(&*program, &[("x".into(), Array::scalar(DType::I64, 1))]), Input, &["must be f32", "i64"]);
    assert_refused(run(&*program, &[]), Input, &["input x is missing"]);

    let scalar = placeholder("n", "DT_INT32", "") + &node("y", "Neg", &["n"], &[]);
    let program = open_text(&(scalar.clone() + "versions { producer: 27 }"), &ImportOptions::default()).unwrap();
    let mut builder = Builder::new();
    let result = program.trace(&mut builder, &[Some(Tree::Int(4))]).unwrap();
    assert_eq!(builder.value(*result.tensor().unwrap()).unwrap(), Some(Array::scalar(DType::I32, -4)));
    assert_refused(program.trace(&mut builder, &[Some(Tree::Float(0.5))]), Input, &["cannot hold 0.5"]);
    // Before version 22, an empty shape meant any shape.
    assert_eq!(open_text(&scalar, &ImportOptions::default()).unwrap().description().inputs[0].shape, None);
}

#[test]
fn the_text_format_is_read_in_all_its_spellings() {
    let text = r#"# A comment first.
        node: < name: "a" 'b', op: "Const"; device: "/device:GPU:0" future { [some.type/url] { deep: [{}, {x: "}"}] } }
          attr { key: "value" value { tensor { dtype: DT_UINT8 tensor_shape { dim: [{ size: 0x5 }] }
            tensor_content: "\0011\x7f\n\"" } } } >  # Another.
        node { name: "c" op: "Const" attr { key: "value" value { tensor {
          float_val: [1e1f, -inf] float_val: .5 tensor_shape { dim { size: 4 } } dtype: 1 } } } }"#;
    let result = run(&*open_text(text, &choosing(&[], &["ab", "c"])).unwrap(), &[]).unwrap();
    assert_eq!(values(&result), [vec![1.0, 49.0, 127.0, 10.0, 34.0], vec![10.0, f64::NEG_INFINITY, 0.5, 0.5]]);
    assert_refused(open_text("node {\n name: 'a'\n op: 3 }", &ImportOptions::default()), Model, &["line 3"]);
    assert_refused(
        open_text(&format!("node {{ {}", "a {".repeat(500)), &ImportOptions::default()),
        Unsupported,
        &["nests"],
    );
}

#[test]
fn what_cannot_be_computed_is_refused_by_name() {
    let unknown = [node("found", "Where", &["x"], &[]), node("y", "FFT", &["found"], &[])];
    assert_refused(run_graph(&unknown), Unsupported, &["Where (node found)", "depends on values"]);
    let operators = open_text(&graph(&unknown), &ImportOptions::default()).unwrap().operators();
    let listed: Vec<_> = operators.iter().map(|used| (&used.name[..], used.supported, &used.location[..])).collect();
    assert_eq!(listed, [("FFT", false, "node y"), ("Placeholder", true, "node x"), ("Where", false, "node found")]);

    let sizes = node("sizes", "Cast", &["x"], &[("DstT", "type: DT_INT32")]);
    let reshaped = [sizes, node("y", "Reshape", &["x", "sizes"], &[])];
    assert_refused(run_graph(&reshaped), Unsupported, &["Reshape (node y)", "values in an input"]);
    let truncated = node("y", "Cast", &["x"], &[("DstT", "type: DT_HALF"), ("Truncate", "b: true")]);
    assert_refused(run_graph(&[truncated]), Unsupported, &["Cast (node y)", "truncates"]);
    let vectorised = node("y", "BiasAdd", &["x", "x"], &[("data_format", "s: 'NCHW_VECT_C'")]);
    assert_refused(run_graph(&[vectorised]), Unsupported, &["BiasAdd (node y)", "NCHW_VECT_C"]);

    let unfrozen = graph(&[node("w", "VariableV2", &[], &[]), node("y", "Mul", &["x", "w"], &[])]);
    for options in [ImportOptions::default(), choosing(&[], &["y"])] {
        assert_refused(open_text(&unfrozen, &options), Model, &["not frozen", "variable w"]);
    }
}

#[test]
fn a_branch_on_values_is_refused_even_between_constants() {
    let branch = |name, side| node(name, "Const", &[side], &[("value", "tensor { dtype: DT_FLOAT }")]);
    let nodes = [
        constant("axes", "dtype: DT_INT32 tensor_shape { dim { size: 2 } } int_val: [0, 1]"),
        node("flags", "IsNan", &["x"], &[]),
        node("any", "Any", &["flags", "axes"], &[]),
        node("switch", "Switch", &["any", "any"], &[]),
        node("no", "Identity", &["switch:0"], &[]),
        node("yes", "Identity", &["switch:1"], &[]),
        branch("a", "^no"),
        branch("b", "^yes"),
        node("y", "Merge", &["a", "b"], &[]),
    ];
    assert_refused(run_graph(&nodes), Unsupported, &["Merge (node y)", "values in an input"]);
}

#[test]
fn an_assertion_that_shapes_decide_is_checked() {
    let never = constant("never", "dtype: DT_BOOL bool_val: false");
    let nodes = [never, node("check", "Assert", &["never"], &[]), node("y", "Neg", &["x", "^check"], &[])];
    assert_refused(run_graph(&nodes), Input, &["node check", "own check failed"]);
}

#[test]
fn a_function_can_stand_as_an_operator() {
    let twice = function("Twice", &[node("sum", "AddV2", &["a", "a"], &[])], "sum:z:0");
    let outer = function("outer", &[node("inner", "Twice", &["a"], &[])], "inner:b:0");
    assert_eq!(values(&run_graph(&[call("y", "outer", "x"), outer, twice]).unwrap()), [[2.0, -4.0]]);
}

#[test]
fn old_and_internal_operators_work() {
    let batch_norm = |name, scales| {
        let attributes = [("variance_epsilon", "f: 1"), ("scale_after_normalization", scales)];
        node(name, "BatchNormWithGlobalNormalization", &["left", "three", "three", "three", "three"], &attributes)
    };
    let nodes = [
        constant("three", "dtype: DT_FLOAT tensor_shape { dim { size: 2 } } float_val: 3"),
        constant("one", "dtype: DT_INT32 int_val: 1"),
        node("ways", "_SwitchN", &["x", "one"], &[("num_outs", "i: 3")]),
        node("switch", "RefSwitch", &["ways:1", "one"], &[]),
        node("array", "TensorArrayV3", &["one"], &[("dtype", "type: DT_FLOAT")]),
        node("close", "TensorArrayCloseV3", &["array"], &[]),
        node("same", "RefIdentity", &["switch:1", "^close"], &[]),
        node("enter", "RefEnter", &["same"], &[("frame_name", "s: 'once'")]),
        node("left", "Exit", &["enter"], &[]),
        batch_norm("plain", "b: false"),
        batch_norm("scaled", "b: true"),
    ];
    // The result is (x - 3) / sqrt(3 + 1), optionally times 3, plus 3.
    assert_eq!(values(&run_graph(&nodes).unwrap()), [[2.0, 0.5], [0.0, -4.5]]);
    assert_refused(run_graph(&[node("w", "Variable", &[], &[])]), Model, &["not frozen"]);
}

#[test]
fn a_deep_graph_needs_no_deep_stack() {
    let link = |index: usize| node(&format!("n{}", index + 1), "Neg", &[&format!("n{index}")], &[]);
    let nodes: Vec<_> = (0..30_001).rev().map(link).chain([node("n0", "Identity", &["x"], &[])]).collect();
    assert_eq!(values(&run_graph(&nodes).unwrap()), [[-1.0, 2.0]]);
}

#[test]
fn endless_work_is_refused() {
    let cycle = [node("a", "Neg", &["b"], &[]), node("b", "Neg", &["a"], &[]), node("y", "Neg", &["b"], &[])];
    assert_refused(run_graph(&cycle), Model, &["cycle"]);
    let recursive = function("f", &[call("again", "f", "a")], "again:output:0");
    assert_refused(run_graph(&[call("y", "f", "x"), recursive]), Unsupported, &["nest deeper"]);

    let always = constant("always", "dtype: DT_BOOL bool_val: true");
    let functional = [
        node(
            "y",
            "While",
            &["x"],
            &[("cond", "func { name: 'test' }"), ("body", "func { name: 'step' }"), ("T", "list { type: 1 }")],
        ),
        function("test", std::slice::from_ref(&always), "always:output:0"),
        function("step", &[], "a"),
    ];
    assert_refused(run_graph(&functional), Unsupported, &["While (node y)", "rounds"]);
    let cyclic = [
        always,
        node("enter", "Enter", &["always"], &[("frame_name", "s: 'loop'")]),
        node("merge", "Merge", &["enter", "next"], &[]),
        node("switch", "Switch", &["merge", "merge"], &[]),
        node("next", "NextIteration", &["switch:1"], &[]),
        node("y", "Exit", &["switch:0"], &[]),
    ];
    assert_refused(run_graph(&cyclic), Unsupported, &["node next", "rounds"]);

    let doubling = |level: usize| {
        let next = format!("f{}", level + 1);
        function(&format!("f{level}"), &[call("one", &next, "a"), call("two", &next, "one:output:0")], "two:output:0")
    };
    let nodes: Vec<_> = (0..40).map(doubling).chain([function("f40", &[], "a"), call("y", "f0", "x")]).collect();
    assert_refused(run_graph(&nodes), Unsupported, &["more than the limit"]);
    let laborious_shape = [
        constant("ones", "dtype: DT_INT32 tensor_shape { dim { size: 200000000 } } int_val: 1"),
        constant("axis", "dtype: DT_INT32"),
        node("size", "Sum", &["ones", "axis"], &[]),
        node("y", "Reshape", &["x", "size"], &[]),
    ];
    assert_refused(run_graph(&laborious_shape), Unsupported, &["Reshape (node y)", "the limit"]);
}
