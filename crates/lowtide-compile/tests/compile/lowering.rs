//! Snapshots of the layouts, copies and places that lowering chooses.

use insta::assert_snapshot;
use lowtide_compile::{InputLayout, Options, Precision};
use lowtide_ir::DType;

use crate::support::{
    PLAIN, PlainTarget, build, compile, compile_for, graph_of, inverted_bottleneck, plan_of, print_cases,
};

#[test]
fn channels_go_last_before_a_resize_makes_the_tensor_larger() {
    assert_snapshot!(plan_of("resize/between_instance_norm_and_conv"));
}

#[test]
fn attention_reads_its_heads_in_place() {
    assert_snapshot!(print_cases(&["attention/block", "attention/block_spelled_out"], compile));
}

#[test]
fn a_transposed_convolution_has_a_step_for_each_phase() {
    assert_snapshot!(plan_of("conv/transposed_3x3"));
}

#[test]
fn results_are_written_into_their_concatenation() {
    assert_snapshot!(plan_of("epilogue/concat_of_convolutions"));
}

#[test]
fn an_expansion_joins_the_next_convolution_if_the_target_takes_it() {
    let graph = build(inverted_bottleneck);
    assert_snapshot!(compile_for(&graph, PlainTarget { takes_expansions: true, ..PLAIN }));
    assert_eq!(compile(&graph).steps.len(), 2);
}

#[test]
fn f16_is_stored_between_products() {
    assert_snapshot!(compile_for(&graph_of("attention/block"), PlainTarget { precision: Precision::F16, ..PLAIN }));
}

#[test]
fn staged_ports_and_scratch_share_the_arena() {
    let inputs = vec![InputLayout { strides: None, staged: true }];
    let options = Options { inputs, staged_outputs: vec![true], guard_bytes: 0 };
    assert_snapshot!(lowtide_compile::compile(&graph_of("rewrite/channels_last_stem"), &PLAIN, &options).unwrap());
}

#[test]
fn names_from_a_file_are_printed_as_inert_text() {
    let plan = compile(&build(|net| {
        let condition = net.typed(DType::Bool, &[2]);
        net.set_origin("a\n1: \"b\"\x1b[2J");
        net.check(condition, "one\rtwo").map(|()| condition)
    }));
    let expected = r#" message="one\rtwo" method=[plain] from "a\n1: \"b\"\u{1b}[2J""#;
    assert!(plan.to_string().lines().any(|line| line.ends_with(expected)), "{plan}");
}
