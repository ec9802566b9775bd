//! Tests, without a GPU, the kernels that the operator suite would launch: that the suite reaches every file and tile,
//! and that they compile with the real NVRTC.

use std::collections::{BTreeSet, HashSet};

use lowtide_compile::{Options, Precision};
use lowtide_nvidia::{Compiler, Source};

use crate::card::Card;
use crate::kernels::KERNELS;
use crate::launch::{self, Launch, TILES, WARPGROUP_TILES};
use crate::target::{ContextCost, CudaTarget};

const AMPERE: Card = Card { architecture: 80, multiprocessors: 108, shared_bytes: 163 << 10, ..Card::H100 };
const TURING: Card = Card { architecture: 75, multiprocessors: 40, shared_bytes: 64 << 10, ..Card::H100 };
/// `SMALL` and `OLDER` are the cards that `tests/operators.rs` makes an H100 imitate.
const SMALL: Card = Card { multiprocessors: 2, ..Card::H100 };
const OLDER: Card = Card { architecture: 89, ..Card::H100 };
const PRECISIONS: [Precision; 3] = [Precision::Tf32, Precision::F16, Precision::F32];

/// The sources that the operator suite runs on a card, each with whether it may have a stack.
fn suite_sources(card: Card) -> Vec<(Source, bool)> {
    let (mut sources, mut seen) = (Vec::new(), HashSet::new());
    for case in lowtide_conformance::cases() {
        let (graph, named) = (case.graph().unwrap(), |error: lowtide_error::Error| error.at(case.name()));
        for precision in PRECISIONS.into_iter().filter(|&precision| card.precision(Some(precision)).is_ok()) {
            let target = CudaTarget { card, precision, context: ContextCost::Bare };
            let plan = lowtide_compile::compile(&graph, &target, &Options::default()).map_err(named).unwrap();
            for (step, launch) in launch::lower(&card, &plan).map_err(named).unwrap() {
                assert!(launch.grid.shared_bytes <= card.shared_bytes, "{}: {:?}", case.name(), launch.grid);
                if seen.insert(launch.source.clone()) {
                    sources.push((launch.source, launch::stack_bytes(&plan.steps[step].kernel) > 0));
                }
            }
        }
    }
    sources
}

fn sources_run_on_an_h100() -> Vec<(Source, bool)> {
    [Card::H100, SMALL, OLDER].into_iter().flat_map(suite_sources).collect()
}

fn definition<'a>(source: &'a Source, name: &str) -> &'a str {
    source.definitions().lines().find_map(|line| line.strip_prefix(&format!("#define {name} "))).unwrap_or_default()
}

/// Lists what a source exercises: each of its macros at its precision, or for generated code each operator and type.
fn features(source: &Source) -> Vec<String> {
    let tile = ["TILE_M", "TILE_N"].map(|name| definition(source, name)).join("x");
    let parts: Vec<&str> = match source.file {
        "map.cu" => source.definitions().split(|c: char| !c.is_alphanumeric()).filter(|word| is_name(word)).collect(),
        _ => source.definitions().lines().chain([tile.as_str()]).collect(),
    };
    parts.iter().map(|part| format!("{} {} {part}", source.file, definition(source, "PRECISION"))).collect()
}

fn is_name(word: &str) -> bool {
    word.starts_with(char::is_alphabetic) && !word.starts_with('v') && !word.starts_with("input")
}

/// Greedily picks a few sources that between them have every feature, so that the test stays quick.
fn covering(sources: Vec<(Source, bool)>, features: impl Fn(&Source) -> Vec<String>) -> Vec<(Source, bool)> {
    let mut left: Vec<_> = sources.into_iter().map(|entry| (BTreeSet::from_iter(features(&entry.0)), entry)).collect();
    let mut chosen = Vec::new();
    while let Some(best) = (0..left.len()).max_by_key(|&index| left[index].0.len()) {
        let (covered, entry) = left.swap_remove(best);
        left.iter_mut().for_each(|(features, _)| features.retain(|feature| !covered.contains(feature)));
        left.retain(|(features, _)| !features.is_empty());
        chosen.push(entry);
    }
    chosen
}

/// Asserts that the sources compile without a warning.
fn compile_cleanly(card: Card, sources: &[(Source, bool)]) {
    let compiler = Compiler::new(card.architecture, 13, Vec::new());
    let complaints = compiler.diagnostics(sources).unwrap_or_else(|error| panic!("{error}"));
    assert!(complaints.is_empty(), "for sm_{}:\n{complaints}", card.architecture);
    println!("{} kernels compiled for sm_{}", sources.len(), card.architecture);
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kind_of_kernel_compiles() {
    compile_cleanly(Card::H100, &covering(sources_run_on_an_h100(), features));
    // Older cards differ only in the instructions for products, copies and activations.
    let family = |source: &Source| {
        let switches = ["PRECISION", "COPY_INPUT", "ACTIVATION"].map(|name| definition(source, name));
        vec![format!("{} {switches:?}", source.file)]
    };
    for card in [AMPERE, TURING] {
        let sources = covering(suite_sources(card), family);
        compile_cleanly(card, &sources);
    }
}

#[test]
#[ignore = "needs NVRTC and minutes"]
fn every_variant_compiles_for_older_cards() {
    for card in [AMPERE, TURING] {
        let mut sources = suite_sources(card);
        sources.retain(|(source, _)| source.file != "map.cu");
        compile_cleanly(card, &sources);
    }
}

#[test]
fn the_suite_reaches_every_file_and_tile() {
    let sources = sources_run_on_an_h100();
    for (file, _) in KERNELS.texts.iter().filter(|(name, _)| name.ends_with(".cu")) {
        assert!(sources.iter().any(|(source, _)| source.file == *file), "no case runs {file}");
    }
    let reached: HashSet<String> = sources.iter().flat_map(|(source, _)| features(source)).collect();
    let wanted = ["TF32", "F16", "F32"].iter().flat_map(|precision| {
        TILES.iter().map(move |tile| format!("product.cu {precision} {}x{}", tile.pixels, tile.channels))
    });
    let wanted = wanted.chain(WARPGROUP_TILES.iter().map(|tile| {
        let precision = if tile.channels < 64 { "TF32" } else { "F16" };
        format!("warpgroup_product.cu {precision} {}x{}", tile.pixels, tile.channels)
    }));
    let missing: Vec<String> = wanted.filter(|feature| !reached.contains(feature)).collect();
    assert!(missing.is_empty(), "no case runs {missing:?}");
}

#[test]
fn a_method_names_the_kernel_and_the_tile_that_are_launched() {
    let target = CudaTarget { card: Card::H100, precision: Precision::F16, context: ContextCost::Bare };
    let mut files = HashSet::new();
    for case in lowtide_conformance::cases().iter().filter(|case| case.name().starts_with("tiles/")) {
        let plan = lowtide_compile::compile(&case.graph().unwrap(), &target, &Options::default()).unwrap();
        for (step, Launch { source, grid, .. }) in launch::lower(&Card::H100, &plan).unwrap() {
            let kind = match source.file {
                "product.cu" => "tiled",
                "warpgroup_product.cu" => "wgmma",
                _ => continue,
            };
            let tile = ["TILE_M", "TILE_N"].map(|name| definition(&source, name)).join("x");
            let split = if grid.parts > 1 { format!(" split {}", grid.parts) } else { String::new() };
            let name = plan.steps[step].method.name();
            let mut choices = name.trim_end_matches(" on the caller's memory").split(", or ");
            assert!(choices.any(|choice| choice == format!("{kind} {tile}{split}")), "{}: {name}", case.name());
            files.insert(source.file);
        }
    }
    assert_eq!(files.len(), 2);
}

#[test]
fn smaller_clusters_need_no_more_scratch_than_was_planned() {
    let target = CudaTarget { card: Card::H100, precision: Precision::Tf32, context: ContextCost::Bare };
    for case in lowtide_conformance::cases().iter().filter(|case| case.name().starts_with("tiles/")) {
        let plan = lowtide_compile::compile(&case.graph().unwrap(), &target, &Options::default()).unwrap();
        for (step, launch) in launch::lower(&Card { cluster_blocks: 2, ..Card::H100 }, &plan).unwrap() {
            assert!(!launch.grid.is_clustered || launch.grid.parts == 2, "{}", case.name());
            let uses_scratch = launch.source.file == "product_finish.cu";
            assert!(!uses_scratch || plan.steps[step].scratch.is_some(), "{}", case.name());
        }
    }
}
