//! Cases for attention, both as one operator and written out as products and a softmax.

use lowtide_error::Result;
use lowtide_ir::{Attention, DType, NodeId, Real, ShapeText, Span, UnaryOp};

use super::{Cases, cycled};
use crate::case::Net;

/// The batch size, the numbers of heads, queries and keys, the width of a query, and the width of a value.
type Sizes = [usize; 6];

const SIZES: [Sizes; 13] = [
    [1, 1, 1, 1, 1, 1],
    [2, 3, 5, 7, 3, 5],
    [1, 2, 33, 33, 16, 16],
    [2, 4, 49, 49, 32, 32],
    [1, 2, 20, 45, 40, 24],
    [1, 2, 197, 197, 64, 64],
    [1, 1, 128, 128, 64, 64],
    [1, 3, 1, 300, 64, 64],
    [1, 2, 70, 3, 80, 80],
    [1, 1, 65, 66, 128, 128],
    [1, 1, 17, 40, 256, 256],
    [1, 1, 9, 20, 320, 300],
    [1, 1, 18, 1100, 8, 8],
];

const INNER_SIZES: [Sizes; 4] =
    [[2, 2, 197, 197, 64, 64], [1, 2, 20, 45, 40, 24], [1, 1, 70, 330, 8, 32], [1, 1, 130, 66, 128, 128]];

fn options(depth: usize) -> Attention {
    Attention { scale: Real((depth as f32).powf(-0.5)), causal: false, zero_masked_rows: false }
}

fn operands(net: &mut Net, [batch, heads, queries, keys, depth, width]: Sizes) -> [NodeId; 3] {
    [[queries, depth], [keys, depth], [keys, width]].map(|[rows, len]| net.floats(&[batch, heads, rows, len]))
}

pub fn add(cases: &mut Cases) {
    for sizes @ [_, heads, queries, keys, depth, _] in SIZES {
        cases.many(format!("attention/{}", ShapeText(&sizes)), move |net| {
            let (operands, bias) = (operands(net, sizes), net.floats(&[heads, queries, keys]));
            Ok(vec![
                net.attention(operands, None, options(depth))?,
                net.attention(operands, None, Attention { causal: true, ..options(depth) })?,
                net.attention(operands, Some(bias), options(depth))?,
            ])
        });
    }
    // A GPU stores an intermediate result with its own element type and alignment, unlike an output. These cases
    // therefore put another operator after the attention.
    for sizes @ [_, heads, queries, keys, depth, _] in INNER_SIZES {
        cases.many(format!("attention/inner_{}", ShapeText(&sizes)), move |net| {
            let operands = operands(net, sizes);
            let hidden = (keys..2 * keys).chain(3 * keys..4 * keys - 1).map(|at| (at, f64::NEG_INFINITY));
            let lowest = (4 * keys..5 * keys).map(|at| (at, f32::MIN.into()));
            let bias = net.floats_with(&[heads, queries, keys], hidden.chain(lowest));
            let attend = |(bias, causal, zero_masked_rows)| {
                let mixed = net.attention(operands, bias, Attention { causal, zero_masked_rows, ..options(depth) })?;
                net.unary(UnaryOp::Neg, mixed)
            };
            let variants =
                [(None, false, false), (None, true, false), (Some(bias), false, false), (Some(bias), true, true)];
            variants.into_iter().map(attend).collect()
        });
    }
    add_masks(cases);
    cases.one("attention/keys_shared_by_heads", |net| {
        let operands = [net.floats(&[2, 4, 9, 16]), net.floats(&[2, 1, 11, 16]), net.floats(&[1, 1, 11, 16])];
        net.attention(operands, None, options(16))
    });
    cases.one("attention/transposed_keys_and_constant_queries", |net| {
        let (query, key, value) = (net.weights(&[2, 5, 16], 1)?, net.floats(&[2, 16, 21]), net.floats(&[2, 21, 16]));
        let (key, value) = (net.transpose(key, 1, 2)?, net.flip(value, 1)?);
        net.attention([query, key, value], None, options(16))
    });
    cases.one("attention/block", |net| block(net, false));
    cases.one("attention/block_spelled_out", |net| block(net, true));
}

fn add_masks(cases: &mut Cases) {
    const MASKED: f64 = f64::NEG_INFINITY;
    for (name, hidden) in [("infinity", MASKED), ("the_lowest_float", f32::MIN.into())] {
        cases.one(format!("attention/padding_masked_by_{name}"), move |net| {
            // Whole leading blocks of keys are masked, which the running maximum of an online softmax must survive.
            let mask: Vec<f64> = (0..600).map(|at| if (270..500).contains(&at) { 0.0 } else { hidden }).collect();
            let (operands, bias) = (operands(net, [2, 2, 19, 300, 32, 32]), cycled(DType::F32, &[2, 1, 1, 300], &mask));
            let bias = net.given(bias);
            net.attention(operands, Some(bias), options(32))
        });
    }
    cases.many("attention/rows_with_every_key_masked", |net| {
        let operands = operands(net, [1, 2, 20, 35, 16, 16]);
        let bias = net.floats_with(&[20, 35], (70..105).chain([0]).map(|at| (at, MASKED)));
        let variants = [(false, false), (false, true), (true, true)];
        let attend = |(causal, zero_masked_rows)| {
            net.attention(operands, Some(bias), Attention { causal, zero_masked_rows, ..options(16) })
        };
        variants.into_iter().map(attend).collect()
    });
    cases.many("attention/bias_layouts", |net| {
        let operands = operands(net, [2, 3, 18, 18, 32, 32]);
        let (constant, square) = (net.parameters(&[3, 18, 18], -3.0, 3.0)?, net.floats(&[18, 18]));
        let biases = [constant, net.transpose(square, 0, 1)?, net.flip(square, 1)?, net.floats(&[18, 1])];
        biases.into_iter().map(|bias| net.attention(operands, Some(bias), options(32))).collect()
    });
    cases.one("attention/scores_too_large_for_exp", |net| {
        let (operands, bias) = (operands(net, [1, 1, 17, 40, 16, 16]), cycled(DType::F32, &[40], &[96.0, 0.0, 95.0]));
        let bias = net.given(bias);
        net.attention(operands, Some(bias), options(16))
    });
}

/// Builds a transformer's attention block, in which the heads are sliced from one projection, and are joined and
/// projected again afterwards.
fn block(net: &mut Net, spelled_out: bool) -> Result<NodeId> {
    let x = net.floats(&[2, 23, 96]);
    let normed = net.normalize(x, 2, 1e-5, true)?;
    let projected = net.linear(normed, 288)?;
    let mut head = |part: usize| {
        let part = net.slice(projected, 2, Span::new(96 * part, 96))?;
        let heads = net.reshape(part, &[2, 23, 3, 32])?;
        net.transpose(heads, 1, 2)
    };
    let [query, key, value] = [head(0)?, head(1)?, head(2)?];
    let mixed = if spelled_out {
        let (key, mask) = (net.transpose(key, 2, 3)?, net.floats(&[2, 1, 1, 23]));
        let scores = net.matmul(query, key)?;
        let scores = net.div(scores, 32f64.sqrt())?;
        let scores = net.add(scores, mask)?;
        let shares = net.softmax(scores, 3, false)?;
        net.matmul(shares, value)?
    } else {
        net.attention([query, key, value], None, options(32))?
    };
    let tokens = net.transpose(mixed, 1, 2)?;
    let joined = net.reshape(tokens, &[2, 23, 96])?;
    let y = net.linear(joined, 96)?;
    net.add(x, y)
}
