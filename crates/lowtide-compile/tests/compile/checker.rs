//! Corrupts valid plans in the ways that a bug in the compiler could, and expects the checker to refuse each.

use lowtide_compile::{Action, Activation, BufferId, Conv, Kernel, Operand, Place, Plan, Precision, RowOp, check};
use lowtide_error::ErrorKind;
use lowtide_ir::DType;

use crate::support::{PLAIN, PlainTarget, build, compile_for, inverted_bottleneck, plan_of};

/// Returns the checker's message for a copy of `plan` that `corrupt` has changed.
#[track_caller]
fn refusal(plan: &Plan, corrupt: impl FnOnce(&mut Plan)) -> String {
    let mut plan = plan.clone();
    corrupt(&mut plan);
    let error = check(&plan, &PLAIN).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Internal);
    error.to_string()
}

/// Does the same for a plan that starts with a convolution and ends with a pooling that has scratch.
#[track_caller]
fn complaint(corrupt: impl FnOnce(&mut Plan)) -> String {
    refusal(&plan_of("rewrite/padded_maximum_of_negatives"), corrupt)
}

/// Compiles a single step that has every kind of filter and vector that a convolution can have.
fn expanded_plan() -> Plan {
    compile_for(&build(inverted_bottleneck), PlainTarget { takes_expansions: true, ..PLAIN })
}

fn kernel<'a>(plan: &'a mut Plan, name: &str) -> &'a mut Kernel {
    plan.steps.iter_mut().map(|step| &mut step.kernel).find(|kernel| kernel.name() == name).expect(name)
}

fn conv(plan: &mut Plan) -> &mut Conv {
    let Kernel::Conv(conv) = kernel(plan, "conv") else { unreachable!() };
    conv
}

fn slopes(activation: &mut Option<Activation>) -> &mut BufferId {
    let Some(Activation::PRelu(slopes)) = activation else { panic!("the layer has a PReLU") };
    slopes
}

/// Returns the scale and the bias of the plan's normalisation.
fn norm_vectors(plan: &mut Plan) -> [&mut BufferId; 2] {
    let Kernel::Rows(rows) = kernel(plan, "normalize") else { unreachable!() };
    let RowOp::Normalize { scale, bias, .. } = &mut rows.op else { unreachable!() };
    [scale, bias].map(|vector| vector.as_mut().unwrap())
}

fn output(kernel: &mut Kernel) -> &mut Operand {
    match kernel {
        Kernel::Map(kernel) => &mut kernel.output,
        Kernel::Conv(kernel) => &mut kernel.output,
        Kernel::MatMul(kernel) => &mut kernel.output,
        Kernel::Pool(kernel) => &mut kernel.output,
        Kernel::Reduce(kernel) => &mut kernel.output,
        Kernel::CumSum(kernel) => &mut kernel.output,
        Kernel::Rows(kernel) => &mut kernel.output,
        Kernel::Gather(kernel) => &mut kernel.output,
        Kernel::Resample(kernel) => &mut kernel.output,
        Kernel::Attention(kernel) => &mut kernel.output,
    }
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

#[test]
fn a_filter_or_vector_that_is_short_misplaced_or_missing() {
    type Field = fn(&mut Plan) -> &mut BufferId;
    let (expanded, norm) = (expanded_plan(), plan_of("rewrite/layer_norm"));
    let fields: [(&Plan, &str, Field); 8] = [
        (&expanded, "(conv): the packed filter", |plan| &mut conv(plan).packed),
        (&expanded, "(conv): the bias", |plan| conv(plan).epilogue.bias.as_mut().unwrap()),
        (&expanded, "(conv): the slope vector", |plan| slopes(&mut conv(plan).epilogue.activation)),
        (&expanded, "expansion: the packed filter", |plan| &mut conv(plan).expansion.as_mut().unwrap().packed),
        (&expanded, "expansion: the bias", |plan| conv(plan).expansion.as_mut().unwrap().bias.as_mut().unwrap()),
        (&expanded, "expansion: the slope vector", |plan| {
            slopes(&mut conv(plan).expansion.as_mut().unwrap().activation)
        }),
        (&norm, "the scale", |plan| norm_vectors(plan).into_iter().next().unwrap()),
        (&norm, "the bias", |plan| norm_vectors(plan).into_iter().last().unwrap()),
    ];
    for (plan, role, field) in fields {
        // A vector is then still long enough for its channels, but not for the padding that kernels load with them.
        let short = refusal(plan, |plan| {
            let id = *field(plan);
            plan.buffers[id.0].bytes -= if role.ends_with("filter") { 256 } else { 4 };
        });
        assert!(short.contains(&format!("{role} has")), "{short}");
        let misplaced = refusal(plan, |plan| *field(plan) = plan.inputs[0].buffer);
        assert!(misplaced.contains(&format!("{role} is not a weight")), "{misplaced}");
        assert!(refusal(plan, |plan| *field(plan) = BufferId(999)).contains("does not exist"), "{role}");
    }
}

#[test]
fn a_buffer_that_does_not_match_its_weight_or_port() {
    assert!(complaint(|plan| plan.weights[0].bytes -= 256).contains("does not match"));
    assert!(complaint(|plan| drop(plan.weights.pop())).contains("does not match"));
    assert!(complaint(|plan| plan.buffers[plan.inputs[0].buffer.0].place = Place::Input(1)).contains("does not match"));
    assert!(complaint(|plan| plan.outputs[0].ty.shape[1] -= 1).contains("wrong size"));
}

#[test]
fn scratch_that_is_short_missing_or_shared() {
    let last = |plan: &Plan| plan.steps.len() - 1;
    let scratch = |plan: &Plan| plan.steps[last(plan)].scratch.unwrap();
    let with_scratch = |choose: fn(&Plan, &Kernel) -> Option<BufferId>| {
        complaint(|plan| {
            let index = last(plan);
            plan.steps[index].scratch = choose(plan, &plan.steps[index].kernel);
        })
    };
    let short = complaint(|plan| {
        let id = scratch(plan);
        plan.buffers[id.0].bytes -= 1;
    });
    assert!(short.contains("has 999 bytes, but the method needs 1000"));
    assert!(with_scratch(|_, _| None).contains("has 0 bytes"));
    assert!(with_scratch(|_, kernel| Some(kernel.inputs()[0].buffer)).contains("also an operand"));
    assert!(with_scratch(|plan, _| Some(plan.inputs[0].buffer)).contains("not in the arena"));
}

#[test]
fn scratch_that_overwrites_a_result_before_it_is_read() {
    let complaint = refusal(&plan_of("block/squeeze_and_excite"), |plan| {
        let reduction = plan.steps.iter().position(|step| step.kernel.name() == "reduce").unwrap();
        plan.steps[reduction + 1].scratch = Some(plan.steps[reduction].kernel.inputs()[0].buffer);
    });
    assert!(complaint.contains("nothing wrote"), "{complaint}");
}

#[test]
fn a_filter_that_disagrees_with_its_operands() {
    let corruptions: [fn(&mut Conv); 4] = [
        |conv| conv.filter.groups -= 1,
        |conv| conv.window[0].size += 1,
        |conv| conv.expansion.as_mut().unwrap().filter.inputs -= 1,
        |conv| conv.expansion.as_mut().unwrap().filter.outputs -= 1,
    ];
    for corrupt in corruptions {
        assert!(refusal(&expanded_plan(), |plan| corrupt(conv(plan))).contains("do not agree"));
    }
}

/// Each change leaves the layout inside its buffer, while the kernel would go on to write all that its inputs imply.
#[test]
fn an_output_that_is_not_what_its_kernel_assumes() {
    for (case, name) in [
        ("conv/stride_2", "conv"),
        ("matmul/5x3_by_3x7", "matmul"),
        ("pool/2x2", "pool"),
        ("reduce/2x49x67", "reduce"),
        ("reduce/2x49x67", "cumsum"),
        ("softmax/9x16", "softmax"),
        ("gather/embedding", "gather"),
        ("resize/linear", "resample"),
        ("attention/block", "attention"),
    ] {
        let plan = plan_of(case);
        let with = |corrupt: fn(&mut Operand)| refusal(&plan, |plan| corrupt(output(kernel(plan, name))));
        assert!(with(|output| output.layout.shape.fill(1)).contains("do not agree"), "{name}");
        assert!(with(|output| output.layout.strides.fill(0)).contains("strides"), "{name}");
        assert!(name == "reduce" || with(|output| output.dtype = DType::F16).contains("element type"), "{name}");
    }
}

#[test]
fn fused_code_that_reads_what_does_not_exist() {
    for action in [Action::Load(5), Action::Cast(0)] {
        let complaint = complaint(|plan| {
            let Kernel::Map(map) = kernel(plan, "elementwise") else { unreachable!() };
            map.code[0].action = action;
        });
        assert!(complaint.contains("does not exist"));
    }
}

/// The operator suite checks only the plans of the back ends that are present, so this covers the others.
#[test]
fn no_valid_plan_is_refused() {
    for case in lowtide_conformance::cases() {
        let graph = case.graph().unwrap();
        for precision in [Precision::F32, Precision::F16] {
            let target = PlainTarget { precision, takes_expansions: precision == Precision::F32, ..PLAIN };
            let plan = lowtide_compile::compile(&graph, &target, &Default::default());
            assert_eq!(plan.err(), None, "{} in {precision}", case.name());
        }
    }
}
