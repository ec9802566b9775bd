//! Checks that `docs/operators.md` matches the importers' tables. With `LOWTIDE_UPDATE=1` it writes the page instead.

use lowtide_import::{supported_onnx_operators, supported_operators, supported_tensorflow_operators};

const INTRODUCTION: &str = "# Supported operators

To check a model, run `lowtide inspect MODEL`, which lists any of its operators that are missing from this page. A listed
operator may still refuse an attribute or an element type, and its error then says which.

This page is generated from the importers' tables. [Adding an operator](../CONTRIBUTING.md#adding-an-operator) explains
how to extend them.
";

fn section(title: &str, page: &str, names: &[impl AsRef<str>]) -> String {
    let mut text = format!("\n## {title}\n\n{} operators. See [{page}]({page}) for the limits.\n\n", names.len());
    let (mut width, mut initial) = (0, None);
    for name in names.iter().map(AsRef::as_ref) {
        let word = format!("`{}`", name.strip_prefix("aten::").unwrap_or(name));
        let previous = std::mem::replace(&mut initial, word.chars().nth(1));
        if width > 0 {
            // Each letter starts a new line, so that adding an operator changes only a few lines.
            let fits = width + word.len() < 120 && previous == initial;
            text.push(if fits { ' ' } else { '\n' });
            width = if fits { width + 1 } else { 0 };
        }
        width += word.len();
        text += &word;
    }
    text + "\n"
}

#[test]
fn the_page_lists_what_the_importers_support() {
    let page = [
        INTRODUCTION,
        &section("TorchScript and torch.export", "pytorch.md", &supported_operators()),
        &section("ONNX", "onnx.md", &supported_onnx_operators()),
        &section("TensorFlow", "tensorflow.md", &supported_tensorflow_operators()),
    ]
    .concat();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
    if std::env::var_os("LOWTIDE_UPDATE").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "docs/operators.md is out of date: set LOWTIDE_UPDATE=1");
}
