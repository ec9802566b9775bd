//! Tests the descriptions of PyTorch files, and what tracing leaves in the graph.

use lowtide_import::Dimension;
use lowtide_ir::{DType, Op};

use crate::support::{open, trace, zeros};

#[test]
fn torchscript_declares_names_types_and_defaults() {
    let program = open("language.pt", Some("arguments")).unwrap();
    let inputs =
        program.description().inputs.iter().map(|input| (&*input.name, input.annotation.as_deref(), input.optional));
    let expected = [
        ("named", Some("Dict[str, Tensor]"), false),
        ("parts", Some("List[Tensor]"), false),
        ("scale", Some("float"), false),
        ("bias", Some("Optional[Tensor]"), true),
    ];
    assert_eq!(inputs.skip(1).collect::<Vec<_>>(), expected);
    assert!(program.description().outputs.iter().map(|output| &output.name).eq(["first", "times"]));
}

#[test]
fn an_export_declares_shapes() {
    let program = open("residual.pt2", None).unwrap();
    let description = program.description();
    let image = &description.inputs[0];
    assert_eq!((&*image.name, image.dtype), ("image", Some(DType::F32)));
    assert!(matches!(image.shape.as_deref(), Some([Dimension::Free(_), Dimension::Fixed(3), Dimension::Free(_), _])));
    assert_eq!(description.outputs.len(), 2);
    assert_eq!(description.stored_bytes, open("residual.traced.pt", None).unwrap().description().stored_bytes);
}

#[test]
fn only_a_model_in_training_mode_has_a_note() {
    assert!(open("residual.training.pt", None).unwrap().description().notes[0].contains("training mode"));
    assert!(open("residual.traced.pt", None).unwrap().description().notes.is_empty());
}

#[test]
fn every_missing_operator_is_listed_and_no_other() {
    let missing = |name, entry| -> Vec<String> {
        open(name, entry)
            .unwrap()
            .operators()
            .into_iter()
            .filter(|used| !used.supported)
            .map(|used| used.name)
            .collect()
    };
    assert_eq!(missing("language.pt", Some("uses_fft")), ["aten::fft_rfft", "aten::lgamma"]);
    for name in
        ["language.pt", "residual.training.pt", "residual.pt2", "sequence.scripted.pt", "sequence.decomposed.pt2"]
    {
        assert_eq!(missing(name, None), [""; 0], "{name}");
    }
    let operators = open("residual.training.pt", None).unwrap().operators();
    assert!(operators.iter().any(|used| used.name == "aten::prelu" && used.location == "layer1.0.prelu"));
    assert!(lowtide_import::supported_operators().contains(&"aten::conv2d".to_owned()));
}

#[test]
fn nodes_name_their_layer_and_weights_keep_their_identity() {
    for name in ["residual.traced.pt", "residual.training.pt", "residual.pt2"] {
        let program = open(name, None).unwrap();
        let [first, second] = [2, 3].map(|batch| {
            let (graph, _) = trace(&*program, &[zeros(DType::F32, &[batch, 3, 12, 10])]).unwrap();
            let convolutions = graph.ids().map(|id| &graph[id]).filter(|node| matches!(node.op, Op::Conv { .. }));
            let weights =
                convolutions.map(|node| (node.origin.to_string(), graph[node.operands[1]].constant.clone().unwrap()));
            weights.collect::<Vec<_>>()
        });
        assert_eq!(first[1].0, "layer1.0.conv1", "{name}");
        assert_eq!(first, second, "{name}");
    }
}
