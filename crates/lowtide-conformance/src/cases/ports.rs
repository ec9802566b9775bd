//! Cases for a plan's inputs and outputs: strided inputs, empty tensors, and outputs that are only inputs, constants or
//! views.

use lowtide_ir::{DType, Layout, PadMode, PoolKind, ReduceOp, Scalar, Span, UnaryOp};

use super::{Cases, window};

pub fn add(cases: &mut Cases) {
    let layouts: [(&str, [isize; 4]); 8] = [
        ("channels_last", [280, 1, 56, 8]),
        ("fortran", [1, 2, 16, 80]),
        ("pitched", [500, 60, 11, 1]),
        ("pitched_channels_last", [401, 1, 77, 9]),
        ("every_other", [560, 70, 14, 2]),
        ("reversed", [-280, -35, -7, -1]),
        ("reversed_channels", [280, -1, 56, 8]),
        ("repeated", [0, 7, 0, 1]),
    ];
    for (name, strides) in layouts {
        cases.many(format!("input/{name}"), move |net| {
            let x = net.laid_out(DType::F32, Layout { shape: vec![2, 8, 5, 7], strides: strides.to_vec(), offset: 0 });
            let (turned, flat) = (net.transpose(x, 2, 3)?, net.reshape(x, &[2, 280])?);
            Ok(vec![
                x,
                net.unary(UnaryOp::Relu, x)?,
                net.same_conv(x, 16, 3)?,
                net.conv_layer(x, 8, &[window(3, 1, 1); 2], 8)?,
                net.pool(x, PoolKind::Max, &[window(2, 2, 0); 2], true)?,
                net.reduce(ReduceOp::Sum, x, &[2, 3], false)?,
                net.softmax(x, 1, false)?,
                net.matmul(x, turned)?,
                net.linear(flat, 5)?,
            ])
        });
    }
    cases.many("input/unused", |net| {
        let (_, x, _) = (net.floats(&[5]), net.floats(&[7]), net.typed(DType::I64, &[2, 2]));
        Ok(vec![net.unary(UnaryOp::Relu, x)?])
    });
    cases.many("output/inputs_and_views", |net| {
        let (x, flag) = (net.floats(&[3, 4]), net.typed(DType::Bool, &[]));
        Ok(vec![x, flag, net.reshape(x, &[12])?, net.slice(x, 0, Span::new(1, 2))?, x])
    });
    cases.many("output/constants_alone", |net| {
        let table = net.parameters(&[9, 11], -1.0, 1.0)?;
        let range = net.tabulate(DType::I64, &[100], |at| Scalar::Int(at as i64))?;
        Ok(vec![
            table,
            range,
            net.linear(table, 3)?,
            net.full(DType::F32, &[4, 5], 2.5)?,
            net.scalar(DType::Bool, true),
        ])
    });
    cases.many("output/duplicates_and_views_of_a_result", |net| {
        let x = net.floats(&[1, 4, 6, 6]);
        let y = net.same_conv(x, 8, 3)?;
        Ok(vec![y, y, net.reshape(y, &[8, 36])?, net.permute(y, &[0, 2, 3, 1])?, net.slice(y, 1, Span::new(2, 3))?])
    });
    cases.many("output/read_by_later_layers", |net| {
        let x = net.floats(&[5, 24]);
        let first = net.linear(x, 24)?;
        let active = net.unary(UnaryOp::Relu, first)?;
        let second = net.linear(active, 24)?;
        Ok(vec![net.add(second, first)?, active, first])
    });
    cases.many("empty/results", |net| {
        let x = net.floats(&[0, 3, 5, 5]);
        Ok(vec![x, net.unary(UnaryOp::Relu, x)?, net.same_conv(x, 4, 3)?, net.softmax(x, 1, false)?])
    });
    cases.many("empty/operands", |net| {
        let (empty, other, full) = (net.floats(&[4, 0]), net.floats(&[0, 3]), net.floats(&[4, 2]));
        let none = net.typed(DType::I64, &[0]);
        Ok(vec![
            net.matmul(empty, other)?,
            net.concat(&[empty, full, empty], 1)?,
            net.reduce(ReduceOp::Sum, empty, &[1], false)?,
            net.reduce(ReduceOp::Mean, empty, &[1], false)?,
            net.pad(empty, &[[0, 0], [1, 1]], PadMode::Constant(Scalar::Float(3.0)))?,
            net.gather(full, none, 0, false)?,
        ])
    });
}
