//! Checks the buffers that a kernel names without a layout: packed filters, per-channel vectors and scratch.
//!
//! A kernel derives how much of these it touches from its shapes and its method, so the checker derives the same sizes.

use lowtide_error::{Result, ensure};

use super::buffer;
use crate::backend::Target;
use crate::buffer::{BufferId, Place};
use crate::kernel::{Activation, Conv, Expansion, FilterShape, Kernel, RowOp, Rows};
use crate::plan::{Plan, Step};

/// Kernels may load a per-channel vector in whole blocks of this many elements.
const VECTOR_BLOCK: usize = 64;

pub(super) fn check(plan: &Plan, step: &Step, target: &dyn Target) -> Result<()> {
    check_scratch(plan, step)?;
    // Every kernel and field is spelled out, so that a new one does not compile until it has been considered here.
    match &step.kernel {
        Kernel::Conv(Conv { filter, packed, epilogue, expansion, input: _, window: _, summation: _, output: _ }) => {
            check_layer(plan, target, filter, *packed, epilogue.bias, epilogue.activation)?;
            expansion.iter().try_for_each(|Expansion { filter, packed, bias, activation }| {
                check_layer(plan, target, filter, *packed, *bias, *activation)
                    .map_err(|error| error.at("the expansion"))
            })
        }
        Kernel::Rows(Rows { op: RowOp::Normalize { scale, bias, epsilon: _, centered: _ }, output, input: _ }) => {
            check_vector(plan, "scale", *scale, output.layout.shape[1])?;
            check_vector(plan, "bias", *bias, output.layout.shape[1])
        }
        Kernel::Rows(Rows { op: RowOp::Softmax { log: _ }, .. })
        | Kernel::Map(_)
        | Kernel::MatMul(_)
        | Kernel::Pool(_)
        | Kernel::Reduce(_)
        | Kernel::CumSum(_)
        | Kernel::Gather(_)
        | Kernel::Resample(_)
        | Kernel::Attention(_) => Ok(()),
    }
}

fn check_scratch(plan: &Plan, step: &Step) -> Result<()> {
    let (needed, mut available) = (step.method.scratch_bytes(), 0);
    if let Some(id) = step.scratch {
        let scratch = buffer(plan, id)?;
        ensure!(matches!(scratch.place, Place::Arena { .. }), Internal, "the scratch is not in the arena");
        available = scratch.bytes;
    }
    ensure!(available >= needed, Internal, "the scratch has {available} bytes, but the method needs {needed}");
    Ok(())
}

fn check_layer(
    plan: &Plan,
    target: &dyn Target,
    filter: &FilterShape,
    packed: BufferId,
    bias: Option<BufferId>,
    activation: Option<Activation>,
) -> Result<()> {
    let slopes = if let Some(Activation::PRelu(slopes)) = activation { Some(slopes) } else { None };
    check_weight(plan, "packed filter", packed, target.packed_filter_bytes(filter))?;
    check_vector(plan, "bias", bias, filter.rows())?;
    check_vector(plan, "slope vector", slopes, filter.rows())
}

fn check_vector(plan: &Plan, role: &str, id: Option<BufferId>, channels: usize) -> Result<()> {
    id.map_or(Ok(()), |id| check_weight(plan, role, id, channels.next_multiple_of(VECTOR_BLOCK) * size_of::<f32>()))
}

/// The buffer must be a weight, because liveness in the arena is tracked only for operands and scratch.
fn check_weight(plan: &Plan, role: &str, id: BufferId, needed: usize) -> Result<()> {
    let buffer = buffer(plan, id)?;
    ensure!(matches!(buffer.place, Place::Weight(_)), Internal, "the {role} is not a weight");
    ensure!(buffer.bytes >= needed, Internal, "the {role} has {} bytes, but the kernel reads {needed}", buffer.bytes);
    Ok(())
}
