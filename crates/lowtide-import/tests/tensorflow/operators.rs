//! Compares every TensorFlow operator, over a range of attributes, with TensorFlow's recorded results.

use std::collections::HashSet;

use lowtide_import::{ImportOptions, supported_tensorflow_operators};
use lowtide_ir::Op;

use crate::support::{assert_answers, calls, choosing, entry, fixture, open, trace};

macro_rules! families {
    ($($family:ident),*) => {
        const FAMILIES: &[&str] = &[$(stringify!($family)),*];
        $(#[test]
        fn $family() {
            check_family(stringify!($family));
        })*
    };
}
families!(elementwise, reductions, shapes, indexing, convolutions, layers, resizing, quantization, functions, cycles);

fn check_family(family: &str) {
    let calls = calls(family);
    let cases: Vec<&str> = calls[0].outputs.iter().map(|(name, _)| &name[..]).collect();
    assert_answers(&*open(&fixture(&format!("{family}.pb")), &choosing(&[], &cases)).unwrap(), &calls);
}

#[test]
fn every_supported_operator_has_a_case() {
    // These are tested on a graph written by hand, in `graphs`.
    const OLD_AND_INTERNAL: &[&str] = &[
        "BatchNormWithGlobalNormalization",
        "RefEnter",
        "RefIdentity",
        "RefSwitch",
        "TensorArrayCloseV3",
        "Variable",
        "_SwitchN",
    ];
    let graphs = FAMILIES.iter().map(|family| format!("{family}.pb"));
    let models = ["keras_vision.pb", "keras_text.pb", "keras_text", "version_1", "version_2"].map(String::from);
    let files = graphs.chain(models).map(|file| (file, ImportOptions::default()));
    let programs =
        files.chain([("version_2".into(), entry("describe"))]).map(|(file, options)| open(&fixture(&file), &options));
    let used: HashSet<String> =
        programs.flat_map(|program| program.unwrap().operators()).map(|used| used.name).collect();
    let supported = supported_tensorflow_operators();
    assert!(supported.windows(2).all(|pair| pair[0] < pair[1]), "an operator is listed twice");
    assert_eq!(supported.into_iter().filter(|name| !used.contains(*name)).collect::<Vec<_>>(), OLD_AND_INTERNAL);
}

#[test]
fn a_convolution_between_tilings_becomes_a_dilated_one() {
    let call = calls("convolutions").remove(0);
    let dilated: Vec<_> = call.outputs.iter().filter(|(name, _)| name.starts_with("case/dilated")).collect();
    assert_eq!(dilated.len(), 7);
    for (name, _) in dilated {
        let program = open(&fixture("convolutions.pb"), &choosing(&[], &[name])).unwrap();
        let (graph, ..) = trace(&*program, &call.inputs).unwrap();
        let needed = graph.needed(|_| false);
        let work: Vec<_> = graph.ids().filter(|id| needed[id.index()]).map(|id| &graph[id].op).collect();
        let work: Vec<_> =
            work.into_iter().filter(|op| !op.is_view() && !matches!(op, Op::Input(_) | Op::Constant)).collect();
        assert!(matches!(work[..], [Op::Conv { window, .. }] if window[1].dilation > 1), "{name}: {work:?}");
    }
}

#[test]
fn only_inputs_that_steer_the_graph_decide_its_shape() {
    for family in ["functions.pb", "cycles.pb"] {
        let program = open(&fixture(family), &ImportOptions::default()).unwrap();
        let decisive = program.description().inputs.iter().filter(|input| input.decides_shape);
        assert_eq!(decisive.map(|input| &input.name[..]).collect::<Vec<_>>(), ["x1", "x2"], "{family}");
    }
    // Sequence lengths and indices are integers too, but any values fit one plan.
    let program = open(&fixture("indexing.pb"), &ImportOptions::default()).unwrap();
    assert!(program.description().inputs.iter().all(|input| !input.decides_shape));
}
