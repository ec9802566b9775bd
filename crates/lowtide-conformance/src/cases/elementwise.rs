//! Cases for unary and binary operators, casts and broadcasts, with special values such as NaN, infinity and the
//! integer limits.

use lowtide_error::Result;
use lowtide_ir::{Array, BinaryOp, DType, NodeId, Scalar, ShapeText, UnaryOp};

use super::{Cases, cycled};
use crate::case::Net;
use crate::compare::Bound;

/// Functions such as GELU approach zero by cancellation, so near zero only their absolute error is bounded.
const POINTWISE: Bound = Bound::Pointwise(0.1);

const MAGNITUDES: [f64; 16] =
    [0.0, 1e-3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 10.0, 20.0, 88.0, 100.0, 1e4, 1e20, f64::INFINITY];

const INTEGERS: [i64; 13] = [0, 1, 2, 3, 7, 127, 128, 255, 32768, 65535, 1 << 31, (1 << 53) + 1, i64::MAX];

/// These types are tested with every operator. Each other type shares its code with one of them, and is tested only
/// with the operators that could differ.
const CLASSES: [DType; 7] = [DType::F32, DType::F16, DType::F64, DType::I64, DType::I32, DType::U8, DType::Bool];

fn special_values(dtype: DType) -> Vec<Scalar> {
    if dtype.is_float() {
        MAGNITUDES.iter().flat_map(|&x| [x, -x]).chain([f64::NAN]).map(Scalar::Float).collect()
    } else {
        INTEGERS.iter().flat_map(|&x| [x, -x]).chain([i64::MIN]).map(Scalar::Int).collect()
    }
}

/// Adds an input that starts with the special values, followed by enough ordinary ones to reach both the body and the
/// tail of a vector loop.
fn special_input(net: &mut Net, dtype: DType) -> NodeId {
    let mut values = net.uniform(dtype, &[203], -8.0, 8.0);
    special_values(dtype).into_iter().enumerate().for_each(|(at, value)| values.set(at, value));
    net.given(values)
}

pub fn add(cases: &mut Cases) {
    for dtype in DType::ALL {
        let is_class = CLASSES.contains(&dtype);
        cases.many(format!("unary/{dtype}"), move |net| {
            net.bound = POINTWISE;
            let x = special_input(net, dtype);
            let wanted = |op: &UnaryOp| is_class || matches!(op, UnaryOp::Abs | UnaryOp::Not | UnaryOp::Exp);
            UnaryOp::ALL.into_iter().filter(|op| op.accepts(dtype)).filter(wanted).map(|op| net.unary(op, x)).collect()
        });
        cases.many(format!("binary/{dtype}"), move |net| binary_table(net, dtype, is_class));
        cases.many(format!("cast/from_{dtype}"), move |net| {
            net.bound = Bound::Pointwise(1e-3);
            let x = special_input(net, dtype);
            let to_all = matches!(dtype, DType::F32 | DType::I64);
            let targets = if to_all { &DType::ALL[..] } else { &[DType::F32, DType::I64] };
            targets.iter().filter(|&&target| target != dtype).map(|&target| net.cast(x, target)).collect()
        });
    }
    cases.many("unary/tiny_arguments", |net| {
        net.bound = Bound::Pointwise(0.0);
        let x = net.given(cycled(DType::F32, &[37], &[1e-20, -1e-10, 3e-8, -1e-6, 1e-4, -1e-2]));
        [UnaryOp::Expm1, UnaryOp::Log1p, UnaryOp::Sin].into_iter().map(|op| net.unary(op, x)).collect()
    });
    cases.many("unary/any_nonzero_byte_is_true", |net| {
        let ty = cycled(DType::Bool, &[6], &[false]).ty().clone();
        let a = net.given(Array::from_bytes(ty.clone(), &[0, 1, 2, 255, 128, 0])?);
        let b = net.given(Array::from_bytes(ty, &[0, 2, 1, 0, 127, 4])?);
        let pairs = [BinaryOp::And, BinaryOp::Xor, BinaryOp::Equal].map(|op| net.binary(op, a, b));
        pairs.into_iter().chain([net.unary(UnaryOp::Not, a), net.cast(a, DType::I64)]).collect()
    });
    for (op, dtype) in [(BinaryOp::Div, DType::I64), (BinaryOp::Rem, DType::I32)] {
        cases.one(format!("binary/{op:?}_by_zero_fails"), move |net| {
            let (a, sound) = (net.typed(dtype, &[1000]), cycled(dtype, &[1000], &[3i64, -7]));
            let mut faulty = sound.clone();
            faulty.set(999, Scalar::Int(0));
            let b = net.faulty(faulty, sound);
            net.binary(op, a, b)
        });
    }
    add_extremes(cases);
    add_broadcasts(cases);
    add_chains(cases);
}

/// Adds cases at the ends of f32's range. Their errors are relative however small the result is, so no intermediate
/// value may overflow or underflow.
fn add_extremes(cases: &mut Cases) {
    // Multiplied by the tolerance, this floor allows about a hundred units in the last place among the subnormal
    // numbers.
    const RELATIVE: Bound = Bound::Pointwise(1.5e-38);
    fn extremes(magnitudes: &[f64]) -> Vec<f64> {
        let ends = [0.0, 1e-45, 3e-39, f32::MIN_POSITIVE.into(), 1e-30, 1e20, f32::MAX.into(), f64::INFINITY];
        ends.iter().chain(magnitudes).flat_map(|&x| [x, -x]).chain([f64::NAN]).collect()
    }
    cases.many("extremes/unary", |net| {
        net.bound = RELATIVE;
        let values = extremes(&[1e-10, 1e-4, 0.5, 1.0, 4.0, 5.5, 9.0, 10.0, 17.0, 45.0, 87.0, 88.5, 104.0, 1e4, 1e10]);
        let x = net.given(cycled(DType::F32, &[values.len()], &values));
        let is_wanted = |op: &UnaryOp| op.accepts(DType::F32) && !matches!(op, UnaryOp::Gelu | UnaryOp::GeluTanh);
        UnaryOp::ALL.into_iter().filter(is_wanted).map(|op| net.unary(op, x)).collect()
    });
    // In its negative tail, GELU has a relative error of up to 4e-4. Its logarithm is therefore compared, with the
    // tolerance of f16.
    cases.many("extremes/gelu", |net| {
        net.bound = Bound::Pointwise(1e-3);
        let values = extremes(&[1e-10, 0.5, 4.0, 5.5, 7.0, 9.0, 10.0, 20.0, 1e10]);
        let x = net.given(cycled(DType::F32, &[values.len()], &values));
        let logarithm = |op| {
            let y = net.unary(op, x)?;
            let magnitude = net.unary(UnaryOp::Abs, y)?;
            let normal = net.binary(BinaryOp::Max, magnitude, f64::from(f32::MIN_POSITIVE))?;
            let logarithm = net.unary(UnaryOp::Log, normal)?;
            net.cast(logarithm, DType::F16)
        };
        [UnaryOp::Gelu, UnaryOp::GeluTanh].into_iter().map(logarithm).collect()
    });
    cases.many("extremes/binary", |net| {
        net.bound = RELATIVE;
        let values = extremes(&[0.5, 1.0, 2.0, 3.0, 89.0]);
        let a = net.given(cycled(DType::F32, &[values.len(), 1], &values));
        let b = net.given(cycled(DType::F32, &[values.len()], &values));
        BinaryOp::ALL.into_iter().filter(|op| op.accepts(DType::F32)).map(|op| net.binary(op, a, b)).collect()
    });
}

/// Applies binary operators to every pair of special values.
fn binary_table(net: &mut Net, dtype: DType, every_op: bool) -> Result<Vec<NodeId>> {
    net.bound = Bound::Pointwise(1e-3);
    let values = special_values(dtype);
    let a = net.given(cycled(dtype, &[values.len(), 1], &values));
    let b = net.given(cycled(dtype, &[values.len()], &values));
    let divisors: Vec<Scalar> = values.iter().copied().filter(|value| value.cast(dtype).to_bool()).collect();
    let divisor = if dtype.is_float() { b } else { net.given(cycled(dtype, &[values.len()], &divisors)) };
    let wanted = |op: &BinaryOp| every_op || matches!(op, BinaryOp::Mul | BinaryOp::Div | BinaryOp::Less);
    let ops = BinaryOp::ALL.into_iter().filter(|op| op.accepts(dtype)).filter(wanted);
    ops.map(|op| net.binary(op, a, if matches!(op, BinaryOp::Div | BinaryOp::Rem) { divisor } else { b })).collect()
}

fn add_broadcasts(cases: &mut Cases) {
    let shapes: [(&[usize], &[usize]); 10] = [
        (&[], &[]),
        (&[1], &[67]),
        (&[5, 1], &[1, 19]),
        (&[2, 3, 5, 7], &[3, 1, 1]),
        (&[2, 5, 7, 3], &[3]),
        (&[2, 32, 6, 6], &[2, 32, 1, 1]),
        (&[2, 1, 3, 1, 2, 1, 3], &[2, 1, 3, 1, 2, 1]),
        (&[2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1], &[2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2]),
        (&[70_001], &[70_001]),
        (&[1031, 33], &[1031, 1]),
    ];
    for (left, right) in shapes {
        cases.one(format!("broadcast/{}_with_{}", ShapeText(left), ShapeText(right)), move |net| {
            let (a, b) = (net.floats(left), net.floats(right));
            net.sub(a, b)
        });
    }
    for dtype in [DType::F32, DType::I64, DType::Bool] {
        cases.one(format!("broadcast/select_{dtype}"), move |net| {
            let condition = net.typed(DType::Bool, &[3, 1, 21]);
            let (a, b) = (net.typed(dtype, &[5, 21]), net.typed(dtype, &[3, 5, 1]));
            net.select(condition, a, b)
        });
    }
    cases.one("broadcast/select_hides_nan", |net| {
        let x = net.floats(&[131]);
        let (negative, root) = (net.binary(BinaryOp::Less, x, 0.0)?, net.unary(UnaryOp::Sqrt, x)?);
        let fill = net.scalar(DType::F32, f64::NEG_INFINITY);
        net.select(negative, fill, root)
    });
}

/// Adds chains of several operators, which the compiler fuses into one kernel or splits among several.
fn add_chains(cases: &mut Cases) {
    cases.one("chain/longer_than_one_kernel", |net| {
        net.bound = Bound::Deep;
        let x = net.floats(&[7, 41]);
        (0..30).try_fold(x, |y, step| {
            let scaled = net.mul(y, 0.5 + f64::from(step) / 100.0)?;
            if step % 2 == 0 { net.add(scaled, x) } else { net.unary(UnaryOp::Tanh, scaled) }
        })
    });
    cases.one("chain/more_inputs_than_one_kernel", |net| {
        let parts: Vec<NodeId> = (0..20).map(|_| net.floats(&[3, 37])).collect();
        parts[1..].iter().try_fold(parts[0], |sum, &part| net.add(sum, part))
    });
    cases.many("chain/shared_intermediate", |net| {
        let x = net.floats(&[9, 9]);
        let shared = net.unary(UnaryOp::Sigmoid, x)?;
        let turned = net.transpose(shared, 0, 1)?;
        Ok(vec![net.mul(shared, x)?, net.sub(turned, shared)?])
    });
    cases.many("chain/narrow_types_wrap_at_each_step", |net| {
        let (a, b) = (net.typed(DType::U8, &[99]), net.typed(DType::I8, &[99]));
        let (sum, product) = (net.add(a, 200i64)?, net.mul(b, 3i64)?);
        let quotient = net.div(product, 2i64)?;
        Ok(vec![net.cast(sum, DType::F32)?, net.cast(quotient, DType::I32)?])
    });
    cases.many("chain/half_floats_round_at_each_step", |net| {
        let x = net.given(cycled(DType::F32, &[50], &[0.25, 1.25, -3.125, 7.75, 20.0]));
        let through = |(dtype, large)| {
            let narrow = net.cast(x, dtype)?;
            let raised = net.add(narrow, large)?;
            let lowered = net.sub(raised, large)?;
            net.cast(lowered, DType::F32)
        };
        [(DType::F16, 2048.0), (DType::BF16, 256.0)].into_iter().map(through).collect()
    });
    cases.many("chain/python_division", |net| {
        let a = net.typed(DType::I64, &[40, 1]);
        let b = net.given(cycled(DType::I64, &[4], &[7i64, -7, 1, -3]));
        Ok(vec![net.floor_div(a, b)?, net.floor_rem(a, b)?])
    });
    cases.one("chain/wide_literals", |net| {
        let x = net.typed(DType::I64, &[33]);
        let raised = net.add(x, (1i64 << 60) + 1)?;
        net.binary(BinaryOp::Xor, raised, i64::MIN)
    });
}
