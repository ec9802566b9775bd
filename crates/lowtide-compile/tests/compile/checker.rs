//! The checker must catch what a faulty planner or lowering could do.

use lowtide_compile::{Kernel, Place, Plan, check};

use crate::plan_of;

fn complaint(spoil: impl FnOnce(&mut Plan)) -> String {
    let mut plan = plan_of("rewrite/padded_maximum_of_negatives");
    check(&plan).unwrap();
    spoil(&mut plan);
    check(&plan).unwrap_err().to_string()
}

fn offsets(plan: &mut Plan) -> impl Iterator<Item = &mut usize> {
    plan.buffers.iter_mut().filter_map(|buffer| match &mut buffer.place {
        Place::Arena { offset, .. } => Some(offset),
        _ => None,
    })
}

#[test]
fn overlapping_buffers() {
    assert!(complaint(|plan| offsets(plan).for_each(|offset| *offset = 0)).contains("overlap"));
}

#[test]
fn scratch_on_top_of_an_input() {
    let complaint = complaint(|plan| {
        let step = plan.steps.last().unwrap();
        let (input, scratch) = (step.kernel.inputs()[0].buffer, step.scratch.unwrap());
        plan.buffers[scratch.0].place = plan.buffer(input).place.clone();
    });
    assert!(complaint.contains("overlap"));
}

#[test]
fn a_buffer_outside_the_arena_or_misaligned() {
    assert!(complaint(|plan| plan.arena_bytes -= 512).contains("outside the arena"));
    assert!(complaint(|plan| offsets(plan).for_each(|offset| *offset += 4)).contains("misaligned"));
}

#[test]
fn an_operand_outside_its_buffer() {
    let complaint = complaint(|plan| {
        let Kernel::Conv(conv) = &mut plan.steps[0].kernel else { panic!("the stem starts with a convolution") };
        conv.input.layout.offset += 1;
    });
    assert!(complaint.contains("outside the buffer"));
}

#[test]
fn a_missing_step() {
    assert!(complaint(|plan| drop(plan.steps.remove(0))).contains("nothing wrote"));
    assert!(complaint(|plan| drop(plan.steps.pop())).contains("nothing writes"));
}
