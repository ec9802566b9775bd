//! Fails if `include/lowtide.h` is out of date. With `LOWTIDE_UPDATE=1` it rewrites the header instead.
//!
//! cbindgen writes every declaration, but two things are arranged for it. It would turn the crate's pointer wrappers
//! into typedefs such as `Lent_lowtide_model`, so they are first replaced by the raw pointers that they stand for. And
//! it would sort the items by kind, so it is given one at a time, and the header follows the order of the source.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use cbindgen::{Builder, Config, DocumentationStyle, Language};
use quote::ToTokens;
use syn::visit_mut::{VisitMut, visit_type_mut};
use syn::{Item, PathArguments, Type, Visibility, parse_quote};

/// The modules that have public items, in the order in which C needs them. Each one's first line is its heading.
const SECTIONS: &[&str] = &[
    "error",
    "device",
    "options",
    "value",
    "tensor",
    "runtime",
    "arguments",
    "model",
    "description",
    "memory",
    "feed_options",
    "feed",
    "feed_group",
];

const CLOSING: &str = "\n#ifdef __cplusplus\n}\n#endif\n\n#endif\n";

fn main() -> Result<(), Box<dyn Error>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut header = include_str!("../preamble.h").to_owned();
    for section in SECTIONS {
        let source = fs::read_to_string(folder.join(format!("src/{section}.rs")))?;
        let heading = source.lines().next().unwrap_or_default().trim_start_matches("//! ");
        header += &format!("\n/* ---- {heading} ---- */\n");
        for item in syn::parse_file(&source)?.items {
            header += &declaration(item)?;
        }
    }
    header += CLOSING;

    let path = folder.join("include/lowtide.h");
    if env::var_os("LOWTIDE_UPDATE").is_some_and(|value| value == "1") {
        fs::write(path, header)?;
    } else if fs::read_to_string(path)? != header {
        return Err("lowtide.h is out of date. Run this again with LOWTIDE_UPDATE=1".into());
    }
    Ok(())
}

/// Returns a public item's declaration in C, and nothing for any other item.
fn declaration(mut item: Item) -> Result<String, Box<dyn Error>> {
    let (name, gap) = match &item {
        Item::Fn(it) if matches!(it.vis, Visibility::Public(_)) => (it.sig.ident.to_string(), "\n"),
        Item::Struct(it) if matches!(it.vis, Visibility::Public(_)) => (it.ident.to_string(), "\n"),
        Item::Type(it) if matches!(it.vis, Visibility::Public(_)) => (it.ident.to_string(), "\n"),
        // The codes of a type follow it without a blank line.
        Item::Const(it) if matches!(it.vis, Visibility::Public(_)) => (it.ident.to_string(), ""),
        _ => return Ok(String::new()),
    };
    RawPointers.visit_item_mut(&mut item);
    let source = tempfile::NamedTempFile::with_suffix(".rs")?;
    fs::write(&source, item.to_token_stream().to_string())?;

    let mut config = Config::default();
    (config.language, config.documentation_style) = (Language::C, DocumentationStyle::Cxx);
    (config.no_includes, config.usize_is_size_t) = (true, true);
    (config.line_length, config.tab_width) = (120, 4);
    let mut text = Vec::new();
    Builder::new().with_config(config).with_src(&source).include_item(&name).generate()?.write(&mut text);
    let text = String::from_utf8(text)?;
    if !text.contains(&name) {
        return Err(format!("cbindgen cannot write {name} in C").into());
    }
    Ok(format!("{gap}{}\n", text.trim()))
}

/// Replaces the transparent wrappers of `pointer.rs` and `handle.rs` by raw pointers.
struct RawPointers;

impl VisitMut for RawPointers {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        visit_type_mut(self, ty);
        let Type::Path(path) = ty else { return };
        let Some(wrapper) = path.path.segments.last() else { return };
        let target = if let PathArguments::AngleBracketed(it) = &wrapper.arguments { it.args.first() } else { None };
        *ty = match wrapper.ident.to_string().as_str() {
            "Handle" | "Record" | "Out" => parse_quote!(*mut #target),
            "Lent" | "Items" | "Versioned" => parse_quote!(*const #target),
            "Text" => parse_quote!(*const c_char),
            "Buffer" => parse_quote!(*mut c_void),
            "Status" => parse_quote!(*mut lowtide_error),
            _ => return,
        };
    }
}
