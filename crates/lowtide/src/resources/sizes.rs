//! What a plan and a device take. [`plan`](crate::plan()) predicts and a runtime charges by this same arithmetic.

use lowtide_compile::{Buffer, Plan, Step, Target, Weight};

use crate::device::Device;

/// What the open device and its lanes take, without their arenas.
pub(crate) fn device_bytes(target: &dyn Target, lanes: usize) -> usize {
    target.device_bytes() + lanes * target.lane_bytes()
}

/// What one allocation that holds these weights takes from the device.
pub(crate) fn block_bytes<'a>(weights: impl IntoIterator<Item = &'a Weight>, target: &dyn Target) -> usize {
    let bytes = weights.into_iter().fold(0, |sum: usize, weight| sum.saturating_add(weight.bytes));
    // A GPU's driver packs small allocations into pages that they share.
    if bytes < target.page_bytes() / 2 {
        bytes.next_multiple_of(4096)
    } else {
        bytes.next_multiple_of(target.page_bytes())
    }
}

/// The arena of one lane.
pub(crate) fn arena_bytes(plan: &Plan, target: &dyn Target) -> usize {
    plan.arena_bytes.checked_next_multiple_of(target.page_bytes()).unwrap_or(usize::MAX)
}

/// What the plan's steps take on the device.
pub(crate) fn plan_bytes(plan: &Plan, device: Device, target: &dyn Target, lanes: usize) -> usize {
    lanes * target.executable_bytes(plan) + if device == Device::Cpu { heap_bytes(plan) } else { 0 }
}

/// What they take on the host, where that is not the device.
pub(crate) fn host_plan_bytes(plan: &Plan, device: Device) -> usize {
    if device == Device::Cpu { 0 } else { heap_bytes(plan) }
}

/// An upper estimate of the plan itself, with its methods and the shapes that its parts point to.
fn heap_bytes(plan: &Plan) -> usize {
    plan.steps.len() * (size_of::<Step>() + 512)
        + plan.steps.iter().map(|step| step.method.total_bytes()).sum::<usize>()
        + plan.buffers.len() * (size_of::<Buffer>() + 64)
        + plan.weights.len() * size_of::<Weight>()
}
