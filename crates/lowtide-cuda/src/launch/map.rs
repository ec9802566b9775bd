//! Launches `map.cu`, for which it translates a fused elementwise step's instructions into CUDA C++.
//!
//! Instruction `n` becomes a constant named `v{n}`, and operators are calls of the functions in `operators.cuh`.

use lowtide_compile::{Action, Fault, Instruction, Kernel, Map};
use lowtide_error::Result;
use lowtide_ir::{Array, BinaryOp, DType, MAX_RANK, UnaryOp};

use super::{Args, Grid, Launch, Site, quads, type_name};
use crate::kernels::KERNELS;

/// Shapes of up to this rank are padded to it, so that they share one compiled kernel.
const COMMON_RANK: usize = 5;

/// The stack that each thread of a kernel needs. Only sine and cosine need one, for the range reduction of large
/// arguments.
pub fn stack_bytes(kernel: &Kernel) -> usize {
    let is_periodic = |it: &Instruction| matches!(it.action, Action::Unary(UnaryOp::Sin | UnaryOp::Cos, _));
    if matches!(kernel, Kernel::Map(map) if map.code.iter().any(is_periodic)) { 96 } else { 0 }
}

pub fn lower(site: &Site, map: &Map) -> Result<Launch> {
    let shape = &map.output.layout.shape;
    let slots = if shape.len() <= COMMON_RANK { COMMON_RANK } else { shape.len().max(MAX_RANK) };
    let mut args = Args::default();
    for operand in map.inputs.iter().chain([&map.output]) {
        args.operand(operand)
            .longs(operand.layout.strides.iter().rev().copied().chain(std::iter::repeat(0)).take(slots));
    }
    let (compute, literals) = statements(map);
    let mut axes: Vec<usize> = shape.iter().rev().copied().chain(std::iter::repeat(1)).take(slots).collect();
    let row_length = axes[0];
    axes[0] = quads(row_length);
    let threads = axes.iter().product();
    args.fault(site.step, Fault::DivisionByZero).fault(site.step, Fault::FailedCheck).longs(literals.iter().copied());
    args.divisors(axes).counts([shape.len(), row_length, threads]);

    let loads = map.inputs.iter().enumerate().map(|(n, input)| format!("LOAD({}, {n})", type_name(input.dtype)));
    let source = KERNELS
        .source("map.cu")
        .with("RANK", slots)
        .with("INPUTS", map.inputs.len())
        .with("LITERALS", literals.len())
        .with("Output", type_name(map.output.dtype))
        .with("LOADS", loads.collect::<Vec<_>>().join(" "))
        .with("COMPUTE", compute);
    args.launch(source, Grid::flat(threads, 256))
}

/// Gives the code that computes one element, and the bits of its literals. Literals are passed as arguments because
/// many depend on shapes, and compiling them in would need a new kernel for each shape.
fn statements(map: &Map) -> (String, Vec<isize>) {
    let (mut code, mut literals) = (String::new(), Vec::new());
    for (index, &Instruction { dtype, action }) in map.code.iter().enumerate() {
        let ty = type_name(dtype);
        let value = match action {
            Action::Load(input) => format!("input{input}.at[i]"),
            Action::Literal(value) => {
                let mut bits = [0; 8];
                bits[..dtype.size()].copy_from_slice(Array::scalar(dtype, value).bytes());
                literals.push(i64::from_le_bytes(bits) as isize);
                format!("literal<{ty}>(args.literals[{}])", literals.len() - 1)
            }
            Action::Unary(UnaryOp::Not, x) if dtype == DType::Bool => format!("!number(v{x})"),
            Action::Unary(op, x) => format!("{op:?}(wide(v{x}))"),
            Action::Binary(op, a, b) => {
                if matches!(op, BinaryOp::Div | BinaryOp::Rem) && !dtype.is_float() {
                    code += &format!("if (i < count && v{b} == 0) args.zero_divisor.raise(); ");
                }
                format!("{op:?}(wide(v{a}), wide(v{b}))")
            }
            Action::Select(condition, a, b) => format!("number(v{condition}) ? v{a} : v{b}"),
            Action::Cast(x) => format!("v{x}"),
            Action::Check(x) => {
                code += &format!("if (i < count && !number(v{x})) args.failed_check.raise(); ");
                format!("v{x}")
            }
        };
        code += &format!("const {ty} v{index} = cast<{ty}>({value}); ");
    }
    // C++ has no empty arrays.
    literals.resize(literals.len().max(1), 0);
    (code + &format!("result.at[i] = cast<Output>(v{});", map.code.len() - 1), literals)
}
