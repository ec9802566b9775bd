//! Tests that unsupported files, programs and inputs are refused with their cause and remedy.

use lowtide_error::ErrorKind::{Input, Model, Unsupported};
use lowtide_error::Result;
use lowtide_ir::DType::{Bool, F32, I64, U8};
use lowtide_ir::{Array, Tree};

use crate::support::{assert_refused, fixture, open, open_bytes, trace, zeros, zip};

fn call(name: &str, entry: Option<&str>, arguments: &[Tree<Array>]) -> Result<()> {
    trace(&*open(name, entry)?, arguments).map(drop)
}

#[test]
fn files_that_pytorch_saves_without_a_program() {
    assert_refused(open("weights.pt", None), Model, &["weights only", "torch.jit.trace"]);
    assert_refused(open("weights_before_zip.pt", None), Model, &["weights only", "torch.export.save"]);
    assert_refused(open("pickled_model.pt", None), Model, &["pickled Python model", "torch.jit.trace"]);
    assert_refused(open("quantised.pt", None), Unsupported, &["quantised", "floating-point model"]);
    assert_refused(open("no_such_file.pt", None), Model, &["cannot open", "no_such_file.pt"]);
    assert_refused(open("", None), Model, &["folder", "saved_model.pb"]);
}

#[test]
fn files_of_other_kinds() {
    let whole = std::fs::read(fixture("residual.traced.pt")).unwrap();
    let archive = |names: &[&str]| zip(&names.iter().map(|name| (*name, "")).collect::<Vec<_>>());
    let cases: [(&[u8], _, _); 13] = [
        (b"", Model, "empty"),
        (&whole[..whole.len() / 2], Model, "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", Model, "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", Model, "HTML page"),
        (b"\x89HDF\r\n\x1a\n", Model, "model.export"),
        (b"\x1c\0\0\0TFL3", Unsupported, "TensorFlow Lite"),
        (b"\x02\0\0\0\0\0\0\0{}", Model, "safetensors"),
        (b"\nsome notes", Model, "not a model in a known format"),
        (&archive(&["config.json", "model.weights.h5"]), Model, "Keras archive"),
        (&archive(&["a/model.json", "a/tensors/0"]), Unsupported, "2019"),
        (&archive(&["a/archive_format", "a/data/aotinductor/model/a.so"]), Unsupported, "AOTInductor"),
        (&archive(&["serialized_exported_program.json"]), Unsupported, "2.7 or older"),
        (&archive(&["photo.jpg"]), Model, "unpack it"),
    ];
    for (bytes, kind, words) in cases {
        assert_refused(open_bytes(bytes), kind, &[words]);
    }
}

#[test]
fn programs_that_cannot_be_planned() {
    let cases: [(_, &[_]); 11] = [
        ("branches_on_values", &["aten::Bool in branches_on_values", "depends on the values"]),
        ("masks", &["aten::index", "depends on the values"]),
        ("counts_calls", &["self.calls", "keeps state"]),
        ("writes_buffer", &["aten::add_", "keeps state"]),
        ("remembers", &["aten::append", "keeps state"]),
        ("uses_fft", &["aten::fft_rfft", "lowtide inspect"]),
        ("draws_noise", &["aten::randn_like", "random"]),
        ("never_ends", &["may never end"]),
        ("reads_uncertain_alias", &["may share its memory", ".clone()"]),
        ("autocasts", &["torch.autocast"]),
        ("returns_object", &["Counter", "tuples"]),
    ];
    for (entry, words) in cases {
        assert_refused(call("language.pt", Some(entry), &[zeros(F32, &[2, 3])]), Unsupported, words);
    }
    for name in ["stateful.pt2", "stateful.decomposed.pt2"] {
        assert_refused(call(name, None, &[zeros(F32, &[3])]), Unsupported, &["keeps state"]);
    }
}

#[test]
fn training_that_is_built_into_the_graph() {
    for name in ["residual.traced_training.pt", "residual.training.pt2"] {
        assert_refused(
            call(name, None, &[zeros(F32, &[2, 3, 12, 10])]),
            Unsupported,
            &["layer1.0.bn1", "model.eval()"],
        );
    }
}

#[test]
fn inputs_that_do_not_suit_a_layer() {
    for name in ["residual.traced.pt", "residual.training.pt"] {
        assert_refused(call(name, None, &[zeros(F32, &[1, 12, 12, 3])]), Input, &["stem.0", "Nx3xHxW", "1x12x12x3"]);
        assert_refused(call(name, None, &[zeros(U8, &[1, 3, 12, 12])]), Input, &["stem.0", "expects f32", "u8"]);
        assert_refused(call(name, None, &[Tree::Int(3)]), Input, &["`image`", "expected Tensor"]);
        assert_refused(call(name, None, &[]), Input, &["`image` is missing"]);
    }
    assert_refused(call("sequence.scripted.pt", None, &[zeros(F32, &[1, 3])]), Input, &["embed", "integer indices"]);
    assert_refused(
        call("language.pt", Some("checks_rank"), &[zeros(F32, &[2, 3])]),
        Input,
        &["need 4 axes, got [2, 3]"],
    );
    assert_refused(open("language.pt", Some("predict")), Model, &["`predict`", "control_flow"]);
}

#[test]
fn inputs_that_an_export_rules_out() {
    assert_refused(call("sequence.pt2", None, &[zeros(I64, &[2, 4])]), Input, &["`tokens`", "2x3:i64", "2x4:i64"]);
    assert_refused(call("residual.pt2", None, &[zeros(U8, &[2, 3, 12, 10])]), Input, &["?x3x?x?:f32"]);
    assert_refused(call("residual.pt2", None, &[zeros(F32, &[1, 3, 17, 21])]), Input, &["exported for inputs where"]);
    assert_refused(call("derived.pt2", None, &[zeros(F32, &[4, 8])]), Input, &["would be 9, not 8"]);
    assert_refused(call("derived.pt2", None, &[zeros(F32, &[2, 5])]), Input, &["from 3"]);
    assert_refused(call("derived.pt2", None, &[zeros(F32, &[9, 19])]), Input, &["up to 8"]);

    let conventions = |rows: usize, key: &str, repeats: i64| {
        let extra = Tree::Dict(vec![(Tree::Str(key.into()), Tree::List(vec![zeros(F32, &[2 * rows])]))]);
        call("conventions.pt2", None, &[zeros(F32, &[rows, 3]), extra, Tree::Int(repeats), zeros(Bool, &[rows])])
    };
    // With six rows, the source takes a branch that the export did not record.
    assert_refused(conventions(6, "pairs", 2), Input, &["up to 5"]);
    assert_refused(conventions(3, "other", 2), Input, &["`extra`", "pairs"]);
    assert_refused(conventions(3, "pairs", 3), Input, &["`repeats`", "fixed"]);
}
