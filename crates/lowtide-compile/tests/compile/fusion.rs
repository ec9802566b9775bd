//! Tests which operators are fused into one kernel, and that fusion never gives an input shape weights of its own.

use std::collections::HashSet;

use insta::assert_snapshot;
use lowtide_compile::Plan;
use lowtide_error::{ErrorKind, Result};
use lowtide_ir::{
    Builder, Constant, DType, Graph, Layout, NodeId, Scalar, Span, Storage, TensorType, UnaryOp, WindowAxis,
};

use crate::support::{PLAIN, compile, print_cases};

fn kernels(plan: &Plan) -> String {
    plan.steps.iter().map(|step| step.kernel.name()).collect::<Vec<_>>().join(" ")
}

#[test]
fn epilogues_join_their_layer() {
    let cases = [
        "rewrite/gelu",
        "rewrite/layer_norm",
        "rewrite/layer_norm_distributed",
        "epilogue/linear_prelu",
        "block/channels_last_through_permutes",
    ];
    assert_snapshot!(print_cases(&cases, compile));
}

#[test]
fn other_elementwise_operators_share_a_kernel() {
    assert_snapshot!(print_cases(&["rewrite/almost_gelu", "rewrite/attention_in_windows"], compile));
}

/// Compiles a linear layer followed by `scale`, which receives the layer's result and the constant vector `[1, 0, 1]`.
fn scaled_layer(scale: fn(&mut Builder, NodeId, NodeId) -> Result<NodeId>) -> Plan {
    let mut builder = Builder::new();
    builder.set_origin("head");
    let x = builder.input(TensorType::new(DType::F32, [2, 4]).unwrap());
    let matrix = builder.tabulate(DType::F32, &[4, 3], |index| Scalar::Int(index as i64 - 6)).unwrap();
    let values = builder.tabulate(DType::F32, &[3], |index| Scalar::Int((index as i64 - 1).abs())).unwrap();
    let y = builder.matmul(x, matrix).and_then(|y| scale(&mut builder, y, values)).unwrap();
    compile(&builder.finish(vec![y]))
}

#[test]
fn a_divisor_that_may_be_zero_is_not_folded_into_a_filter() {
    for plan in [
        scaled_layer(|b, y, values| b.div(y, values)),
        scaled_layer(|b, y, values| b.unary(UnaryOp::Sqrt, values).and_then(|roots| b.div(y, roots))),
        scaled_layer(|b, y, values| b.batch_norm(y, 1, [values; 2], [Some(values); 2], 0.0)),
    ] {
        assert_eq!(kernels(&plan), "conv elementwise");
    }
    assert_eq!(kernels(&scaled_layer(|b, y, values| b.batch_norm(y, 1, [values; 2], [Some(values); 2], 1e-5))), "conv");
}

#[test]
fn a_factor_that_is_stored_as_infinity_is_refused() {
    let plan = scaled_layer(|b, y, _| {
        let factors = b.tabulate(DType::F32, &[3], |index| Scalar::Float([1.0, f64::INFINITY, 2.0][index]))?;
        b.mul(y, factors)
    });
    let error = plan.weights[0].write(&PLAIN, &Default::default(), &mut |_| Ok(())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.message().contains("layer head") && error.message().contains("channel 1"), "{error}");
}

#[test]
fn the_last_row_of_a_table_gives_no_weights_of_its_own() {
    let stored = |shape: &[usize]| {
        let layout = Layout::contiguous(shape);
        Constant::stored(Storage::from(vec![0; 4 * layout.elements()]), DType::F32, layout).unwrap()
    };
    let constants = [stored(&[32, 32]), stored(&[8, 32])];
    let keys = [8, 7, 6].map(|length| {
        let mut builder = Builder::new();
        let x = builder.input(TensorType::new(DType::F32, [length, 32]).unwrap());
        let [matrix, table] = constants.clone().map(|constant| builder.constant(constant));
        let rows = builder.slice(table, 0, Span::new(0, length)).unwrap();
        let y = builder.matmul(x, matrix).and_then(|y| builder.mul(y, rows)).unwrap();
        let last = builder.slice(y, 0, Span::new(length - 1, 1)).unwrap();
        compile(&builder.finish(vec![last])).weights.iter().map(|weight| weight.key).collect::<HashSet<_>>()
    });
    assert!(keys[0] == keys[1] && keys[1] == keys[2]);
}

/// Builds a residual block with batch norm and a concatenation. Its result is divided by the input's width and added to
/// a slice of a position table, which both depend on the input's shape.
fn block(file: &Storage, width: usize) -> lowtide_error::Result<Graph> {
    let mut builder = Builder::new();
    let mut offset = 0;
    let mut weight = |builder: &mut Builder, shape: &[usize]| {
        offset += 1;
        Constant::stored(file.clone(), DType::F32, Layout { offset, ..Layout::contiguous(shape) })
            .map(|weight| builder.constant(weight))
    };
    let window = [WindowAxis { size: 3, padding: [1, 1], ..WindowAxis::POINT }; 2];
    let input = builder.input(TensorType::new(DType::F32, [1, 32, 8, width])?);
    let mut layers = vec![input];
    for layer in 0..3 {
        let filter = weight(&mut builder, &[32, 32, 3, 3])?;
        let x = builder.conv(layers[layer], filter, &window, 1)?;
        let statistics = [weight(&mut builder, &[32])?, weight(&mut builder, &[32])?];
        let x = builder.batch_norm(x, 1, statistics, [None; 2], 1e-5)?;
        let x = if layer == 2 { builder.add(x, layers[1])? } else { x };
        layers.push(builder.unary(UnaryOp::Relu, x)?);
    }
    let (joined, filter) = (builder.concat(&[layers[1], layers[3]], 1)?, weight(&mut builder, &[32, 64, 3, 3])?);
    let x = builder.conv(joined, filter, &window, 1)?;
    let (x, table) = (builder.div(x, width as f64)?, weight(&mut builder, &[512])?);
    let positions = builder.slice(table, 0, Span::new(0, width))?;
    let x = builder.add(x, positions)?;
    Ok(builder.finish(vec![x]))
}

#[test]
fn batch_norm_residuals_and_concatenation_cost_no_steps() {
    let file = Storage::from(vec![0; 1 << 17]);
    assert_snapshot!(compile(&block(&file, 20).unwrap()));
}

#[test]
fn every_shape_uses_the_same_weights() {
    let file = Storage::from(vec![0; 1 << 17]);
    let keys =
        |width| compile(&block(&file, width).unwrap()).weights.iter().map(|weight| weight.key).collect::<HashSet<_>>();
    assert_eq!(keys(20), keys(33));
}
