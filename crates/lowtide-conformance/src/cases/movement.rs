//! Cases for views, concatenation, padding, updates and gathers.

use lowtide_ir::{DType, NodeId, PadMode, Scalar, ShapeText, Span, UnaryOp};

use super::{Cases, cycled};

/// One element type of each size, since copying depends only on the size.
const SIZES: [DType; 4] = [DType::U8, DType::I16, DType::F32, DType::I64];

pub fn add(cases: &mut Cases) {
    add_views(cases);
    add_copies(cases);
    add_gathers(cases);
}

fn add_views(cases: &mut Cases) {
    let permutations: [(&[usize], &[usize]); 7] = [
        (&[67, 131], &[1, 0]),
        (&[64, 256], &[1, 0]),
        (&[2, 3, 17, 19], &[0, 2, 3, 1]),
        (&[2, 9, 7, 33], &[0, 3, 1, 2]),
        (&[2, 13, 4, 16], &[0, 2, 1, 3]),
        (&[2, 3, 2, 2, 5, 7], &[0, 1, 4, 2, 5, 3]),
        (&[2, 3, 2, 3, 2, 3, 2, 3], &[7, 6, 5, 4, 3, 2, 1, 0]),
    ];
    for (shape, axes) in permutations {
        cases.one(format!("view/permute_{}", ShapeText(shape)), move |net| {
            let x = net.floats(shape);
            net.permute(x, axes)
        });
    }
    for dtype in SIZES {
        cases.many(format!("view/slices_{dtype}"), move |net| {
            let x = net.typed(dtype, &[4, 9, 35]);
            Ok(vec![
                net.slice(x, 0, Span::new(1, 2))?,
                net.slice(x, 1, Span { start: 1, len: 3, step: 3 })?,
                net.slice(x, 2, Span { start: 33, len: 17, step: -2 })?,
                net.slice(x, 2, Span::new(34, 1))?,
                net.flip(x, 0)?,
                net.transpose(x, 0, 2)?,
            ])
        });
    }
    cases.many("view/reshape_that_must_copy", |net| {
        let x = net.floats(&[2, 6, 5, 4]);
        let (turned, cut) = (net.transpose(x, 1, 3)?, net.slice(x, 3, Span::new(1, 2))?);
        let flat = net.reshape(turned, &[8, 30])?;
        Ok(vec![net.unary(UnaryOp::Relu, flat)?, net.reshape(cut, &[3, 40])?])
    });
    cases.many("view/repeats", |net| {
        let x = net.floats(&[3, 1, 5]);
        Ok(vec![net.broadcast(x, &[2, 3, 7, 5])?, net.tile(x, &[2, 3, 2])?, net.repeat_elements(x, 2, 3)?])
    });
    cases.one("view/channel_shuffle_between_convolutions", |net| {
        let x = net.floats(&[2, 6, 5, 7]);
        let y = net.same_conv(x, 12, 3)?;
        let groups = net.reshape(y, &[2, 3, 4, 5, 7])?;
        let swapped = net.transpose(groups, 1, 2)?;
        let shuffled = net.reshape(swapped, &[2, 12, 5, 7])?;
        let half = net.slice(shuffled, 1, Span::new(5, 7))?;
        net.same_conv(half, 9, 3)
    });
}

fn add_copies(cases: &mut Cases) {
    for dtype in SIZES {
        cases.many(format!("concat/{dtype}"), move |net| {
            let (a, b) = (net.typed(dtype, &[2, 3, 17]), net.typed(dtype, &[2, 3, 17]));
            let joined = (0..3).map(|axis| net.concat(&[a, b, a], axis)).collect::<Vec<_>>();
            joined.into_iter().chain([net.stack(&[a, b], 3)]).collect()
        });
    }
    cases.one("concat/many_parts", |net| {
        let parts: Vec<NodeId> = (1..=20).map(|len| net.floats(&[3, len])).collect();
        net.concat(&parts, 1)
    });
    cases.many("concat/nested_with_constants_and_shared_parts", |net| {
        let (x, constant) = (net.floats(&[2, 5, 3]), net.parameters(&[2, 1, 3], -1.0, 1.0)?);
        let (part, zeros) = (net.unary(UnaryOp::Relu, x)?, net.full(DType::F32, &[2, 2, 3], 0.0)?);
        let inner = net.concat(&[constant, part], 1)?;
        let outer = net.concat(&[part, inner, zeros, part], 1)?;
        Ok(vec![net.unary(UnaryOp::Neg, outer)?, inner, net.concat(&[part, x], 2)?])
    });
    let modes = [
        ("constant", PadMode::Constant(Scalar::Float(-1.5))),
        ("reflect", PadMode::Reflect),
        ("symmetric", PadMode::Symmetric),
        ("edge", PadMode::Edge),
        ("wrap", PadMode::Wrap),
    ];
    for (name, mode) in modes {
        cases.many(format!("pad/{name}"), move |net| {
            let x = net.floats(&[2, 3, 5, 6]);
            let padded = net.pad(x, &[[0, 0], [0, 0], [2, 1], [1, 3]], mode)?;
            let convolved = net.conv_layer(padded, 4, &[super::window(3, 2, 1); 2], 1)?;
            Ok(vec![convolved, net.pad(x, &[[1, 0], [0, 2], [-1, 2], [3, -2]], mode)?])
        });
    }
    cases.one("pad/integers", |net| {
        let x = net.typed(DType::I64, &[3, 4]);
        net.pad(x, &[[1, 1], [0, 5]], PadMode::Constant(Scalar::Int(i64::MAX)))
    });
    cases.many("update/regions", |net| {
        let (base, patch) = (net.floats(&[4, 7, 9]), net.floats(&[2, 3, 4]));
        let spans = [Span::new(1, 2), Span { start: 6, len: 3, step: -2 }, Span { start: 1, len: 4, step: 2 }];
        let value = net.scalar(DType::F32, 5.0);
        Ok(vec![net.update(base, &spans, patch)?, net.update(base, &spans, value)?])
    });
    cases.many("update/base_is_still_read", |net| {
        let x = net.floats(&[6, 6]);
        let base = net.unary(UnaryOp::Tanh, x)?;
        let earlier = net.slice(base, 0, Span::new(0, 5))?;
        let shifted = net.update(base, &[Span::new(1, 5), Span::new(0, 6)], earlier)?;
        Ok(vec![net.sub(shifted, base)?])
    });
    cases.one("update/row_by_row", |net| {
        let (mut table, mut row) = (net.full(DType::F32, &[5, 8], 0.0)?, net.floats(&[1, 8]));
        for step in 0..4 {
            row = net.linear(row, 8)?;
            table = net.update(table, &[Span::new(step, 1), Span::new(0, 8)], row)?;
        }
        Ok(table)
    });
}

fn add_gathers(cases: &mut Cases) {
    for (dtype, index_type) in SIZES.into_iter().zip([DType::I64, DType::I32].into_iter().cycle()) {
        cases.many(format!("gather/{dtype}_by_{index_type}"), move |net| {
            let data = net.typed(dtype, &[5, 7, 9]);
            let indices = net.given(cycled(index_type, &[2, 4], &[0i64, -1, 4, -5, 2, 2, 1]));
            (0..3).map(|axis| net.gather(data, indices, axis, true)).collect()
        });
    }
    cases.one("gather/embedding", |net| {
        let (table, tokens) = (net.parameters(&[1000, 96], -1.0, 1.0)?, net.uniform(DType::I64, &[2, 50], 0.0, 1000.0));
        let tokens = net.given(tokens);
        let rows = net.gather(table, tokens, 0, false)?;
        net.linear(rows, 16)
    });
    cases.many("gather/elements_and_points", |net| {
        let (data, indices) = (net.floats(&[4, 6]), net.uniform(DType::I64, &[4, 3], -4.0, 4.0));
        let indices = net.given(indices);
        Ok(vec![net.gather_elements(data, indices, 1, true)?, net.gather_points(data, &[indices, indices], true)?])
    });
    let faults = [
        ("past_the_end", DType::I64, 10, true),
        ("negative", DType::I32, -1, false),
        ("before_the_start", DType::I64, -11, true),
        ("that_wraps_in_32_bits", DType::I64, (1 << 32) + 1, true),
        ("most_negative", DType::I64, i64::MIN, true),
    ];
    for (name, dtype, index, from_end) in faults {
        cases.one(format!("gather/index_{name}_fails"), move |net| {
            let data = net.floats(&[10, 33]);
            let indices = net.faulty(cycled(dtype, &[3], &[0, 9, index]), cycled(dtype, &[3], &[0i64, 9, 4]));
            let rows = net.gather(data, indices, 0, from_end)?;
            net.unary(UnaryOp::Relu, rows)
        });
    }
}
