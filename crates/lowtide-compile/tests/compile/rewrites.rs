//! Snapshots of the graph after each rewrite rule, and after narrowing. A near miss must come out unchanged.

use insta::assert_snapshot;
use lowtide_compile::{Pass, graph_after};
use lowtide_ir::{Graph, Op};

use crate::support::{PLAIN, PlainTarget, build, graph_of, print_cases};

fn rewritten(graph: &Graph) -> Graph {
    graph_after(Pass::Rewrite, graph, &PLAIN).unwrap()
}

#[test]
fn padding_moves_past_views_and_into_windows() {
    let cases = ["rewrite/channels_last_stem", "rewrite/padded_maximum_of_negatives"];
    assert_snapshot!(print_cases(&cases, rewritten));
}

#[test]
fn activations_become_one_operator() {
    let cases = [
        "rewrite/silu",
        "rewrite/gelu",
        "rewrite/gelu_by_erfc",
        "rewrite/gelu_tanh",
        "rewrite/hard_sigmoid",
        "rewrite/hard_swish",
    ];
    assert_snapshot!(print_cases(&cases, rewritten));
}

#[test]
fn norms_become_one_operator() {
    let cases = [
        "rewrite/layer_norm",
        "rewrite/layer_norm_scaled_early",
        "rewrite/layer_norm_by_variance",
        "rewrite/layer_norm_distributed",
        "rewrite/rms_norm",
    ];
    assert_snapshot!(print_cases(&cases, rewritten));
}

#[test]
fn attention_becomes_one_operator() {
    let cases = [
        "rewrite/attention_filled",
        "rewrite/attention_guarded",
        "rewrite/attention_in_windows",
        "rewrite/attention_hides_a_key_of_nan",
    ];
    assert_snapshot!(print_cases(&cases, rewritten));
}

#[test]
fn wide_attention_is_decomposed() {
    assert_snapshot!(print_cases(&["attention/1x1x9x20x320x300"], rewritten));
}

#[test]
fn a_constant_matrix_moves_to_the_right() {
    assert_snapshot!(rewritten(&build(|net| {
        let (matrix, x) = (net.weights(&[5, 7], 7)?, net.floats(&[7, 3]));
        net.matmul(matrix, x)
    })));
}

#[test]
fn a_variable_filter_becomes_a_product() {
    assert_snapshot!(print_cases(&["conv/weights_from_an_input_plain"], rewritten));
}

#[test]
fn a_huge_transposed_matrix_is_split_only_where_weights_stay_on_the_host() {
    let graph = graph_of("rewrite/huge_transposed_matrix");
    assert_snapshot!(rewritten(&graph));
    let on_a_card = graph_after(Pass::Rewrite, &graph, &PlainTarget { keeps_weights_on_host: false, ..PLAIN }).unwrap();
    assert_eq!(on_a_card.to_string(), graph.to_string());
}

#[test]
fn near_misses_are_left_alone() {
    // Copying a graph drops the nodes that nothing needs, which renumbers the others, so only the operators are compared.
    let operators = |graph: &Graph| -> Vec<Op> {
        let needed = graph.needed(|_| false);
        graph.ids().filter(|id| needed[id.index()]).map(|id| graph[id].op.clone()).collect()
    };
    for case in [
        "almost_gelu",
        "almost_hard_sigmoid",
        "hard_sigmoid_with_epsilon",
        "layer_norm_by_unbiased_variance",
        "attention_filled_then_scaled",
        "softmax_over_queries",
    ] {
        let graph = graph_of(&format!("rewrite/{case}"));
        assert_eq!(operators(&rewritten(&graph)), operators(&graph), "{case}");
    }
}

#[test]
fn narrowing_leaves_only_the_rows_that_are_read() {
    let cases = ["rewrite/read_tokens_first", "rewrite/read_tokens_two", "rewrite/read_tokens_causal"];
    assert_snapshot!(print_cases(&cases, |graph| graph_after(Pass::Narrow, graph, &PLAIN).unwrap()));
}
