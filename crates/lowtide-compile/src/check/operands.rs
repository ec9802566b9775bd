//! Checks that each kernel's operands are what its documentation promises to the back ends.
//!
//! An operand that lies inside its buffer is not yet safe. A kernel takes its loop bounds from one operand and applies
//! them to the others, ignores the strides of an operand that is said to be contiguous, and assumes the element size of
//! an operand whose type is fixed. If any of that is untrue, it touches memory that the layouts do not describe.

use lowtide_error::{Result, ensure};
use lowtide_ir::DType;

use crate::kernel::{
    Action, AttentionKernel, Conv, CumSum, Gather, Kernel, Map, MatMul, Operand, Pool, Reduce, Resample, Rows,
};
use crate::precision::Precision;

pub(super) fn check(kernel: &Kernel, precision: Precision) -> Result<()> {
    ensure!(shapes_agree(kernel) == Some(true), Internal, "the shapes of its operands do not agree");
    ensure!(strides_suit(kernel), Internal, "an operand has strides that the kernel cannot follow");
    ensure!(types_suit(kernel, precision), Internal, "an operand has an element type that the kernel does not take");
    if let Kernel::Map(map) = kernel {
        ensure!(is_well_formed(map), Internal, "its code is too long, or refers to a value that does not exist");
    }
    Ok(())
}

/// Returns the operand's shape, if it has `N` axes.
fn sizes<const N: usize>(operand: &Operand) -> Option<[usize; N]> {
    operand.layout.shape[..].try_into().ok()
}

/// Returns `None` if an operand has the wrong number of axes.
fn shapes_agree(kernel: &Kernel) -> Option<bool> {
    Some(match kernel {
        Kernel::Map(Map { inputs, output, .. }) => inputs.iter().all(|input| input.layout.shape == output.layout.shape),
        Kernel::Conv(Conv { input, filter, window, epilogue, output, expansion, .. }) => {
            let ([images, _, _, inputs], [output_images, _, _, outputs]) = (sizes(input)?, sizes(output)?);
            let channels = match expansion.map(|expansion| expansion.filter) {
                Some(first) if [first.groups, first.height, first.width, first.inputs] != [1, 1, 1, inputs] => {
                    return None;
                }
                Some(first) => first.outputs,
                None => inputs,
            };
            [images, channels, outputs] == [output_images, filter.groups * filter.inputs, filter.rows()]
                && window.map(|axis| axis.size) == [filter.height, filter.width]
                && epilogue.residual.iter().all(|residual| residual.layout.shape == output.layout.shape)
        }
        Kernel::MatMul(MatMul { left, right, output }) => {
            let ([outer, inner, rows, depth], [_, _, _, columns]) = (sizes(left)?, sizes(right)?);
            sizes(right)? == [outer, inner, depth, columns] && sizes(output)? == [outer, inner, rows, columns]
        }
        Kernel::Pool(Pool { input, output, .. }) => {
            let ([images, _, _, channels], [_, height, width, _]) = (sizes(input)?, sizes(output)?);
            sizes(output)? == [images, height, width, channels]
        }
        Kernel::Reduce(Reduce { input, output, .. }) => {
            let [outer, _, inner] = sizes(input)?;
            sizes(output)? == [outer, 1, inner]
        }
        Kernel::CumSum(CumSum { input, output }) => sizes::<3>(input)? == sizes(output)?,
        Kernel::Rows(Rows { input, output, .. }) => sizes::<2>(input)? == sizes(output)?,
        Kernel::Gather(Gather { data, indices, output, .. }) => {
            let ([outer, _, inner], [count]) = (sizes(data)?, sizes(indices)?);
            sizes(output)? == [outer, count, inner]
        }
        Kernel::Resample(Resample { input, indices, weights, output }) => {
            let ([first, second, _, inner], [len, taps]) = (sizes(input)?, sizes(indices)?);
            sizes(weights)? == [len, taps] && sizes(output)? == [first, second, len, inner]
        }
        Kernel::Attention(AttentionKernel { query, key, value, bias, output, .. }) => {
            let ([batch, heads, queries, depth], [_, _, keys, width]) = (sizes(query)?, sizes(value)?);
            let has_matrices = |operand, rows, columns| sizes(operand) == Some([batch, heads, rows, columns]);
            depth.max(width) <= AttentionKernel::MAX_WIDTH
                && has_matrices(key, keys, depth)
                && has_matrices(value, keys, width)
                && has_matrices(output, queries, width)
                && bias.iter().all(|bias| has_matrices(bias, queries, keys))
        }
    })
}

fn strides_suit(kernel: &Kernel) -> bool {
    let are_contiguous = |operands: &[&Operand]| operands.iter().all(|operand| operand.layout.is_contiguous());
    match kernel {
        Kernel::Map(_) => true,
        Kernel::Conv(Conv { input, epilogue, output, .. }) => {
            [input, output].into_iter().chain(&epilogue.residual).all(has_dense_rows)
        }
        Kernel::MatMul(MatMul { output, .. }) => are_contiguous(&[output]),
        Kernel::Pool(Pool { input, output, .. }) => [input, output].into_iter().all(has_dense_rows),
        Kernel::Reduce(Reduce { input, output, .. })
        | Kernel::CumSum(CumSum { input, output })
        | Kernel::Rows(Rows { input, output, .. }) => are_contiguous(&[input, output]),
        Kernel::Gather(Gather { data, indices, output, .. }) => are_contiguous(&[data, indices, output]),
        Kernel::Resample(Resample { input, indices, weights, output }) => {
            has_dense_rows(input) && are_contiguous(&[indices, weights, output])
        }
        Kernel::Attention(AttentionKernel { query, key, value, output, .. }) => {
            [query, key, value, output].into_iter().all(has_dense_rows)
        }
    }
}

/// Returns whether the last axis has stride 1 and no axis runs backwards. Axes of size 1 may have any stride.
fn has_dense_rows(Operand { layout, .. }: &Operand) -> bool {
    let mut axes = layout.shape.iter().zip(&layout.strides).rev();
    axes.next().is_some_and(|(&size, &stride)| size == 1 || stride == 1)
        && axes.all(|(&size, &stride)| size == 1 || stride >= 0)
}

fn types_suit(kernel: &Kernel, precision: Precision) -> bool {
    let is_float =
        |operand: &Operand| operand.dtype == DType::F32 || (operand.dtype, precision) == (DType::F16, Precision::F16);
    match kernel {
        // These kernels take each operand's element size from its type.
        Kernel::Map(_) | Kernel::Reduce(_) => true,
        Kernel::Conv(_) | Kernel::MatMul(_) | Kernel::Pool(_) | Kernel::Rows(_) | Kernel::Attention(_) => {
            kernel.inputs().into_iter().all(is_float) && is_float(kernel.output())
        }
        Kernel::CumSum(CumSum { input, output }) => input.dtype == output.dtype,
        Kernel::Gather(Gather { data, indices, output, .. }) => {
            data.dtype == output.dtype && matches!(indices.dtype, DType::I32 | DType::I64)
        }
        Kernel::Resample(Resample { input, indices, weights, output }) => {
            (is_float(input) || matches!(input.dtype, DType::U8 | DType::U16))
                && (indices.dtype, weights.dtype) == (DType::I32, DType::F32)
                && is_float(output)
        }
    }
}

/// Returns whether the code is within its limits, and each instruction reads only inputs and earlier values.
fn is_well_formed(Map { inputs, code, .. }: &Map) -> bool {
    let reads_what_exists = |index: usize| match code[index].action {
        Action::Load(input) => input < inputs.len(),
        Action::Literal(_) => true,
        Action::Unary(_, a) | Action::Cast(a) | Action::Check(a) => a < index,
        Action::Binary(_, a, b) => a.max(b) < index,
        Action::Select(a, b, c) => a.max(b).max(c) < index,
    };
    inputs.len() <= Map::MAX_INPUTS
        && (1..=Map::MAX_INSTRUCTIONS).contains(&code.len())
        && (0..code.len()).all(reads_what_exists)
}
