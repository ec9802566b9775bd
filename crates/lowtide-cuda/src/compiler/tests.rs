//! Compiles the kernels with the real NVRTC, which needs no GPU.

use std::collections::{BTreeSet, HashSet};

use lowtide_compile::{Options, Precision};
use lowtide_error::ErrorKind;

use super::*;
use crate::card::Card;
use crate::launch::{self, TILES, WARPGROUP_TILES};
use crate::target::{ContextCost, CudaTarget};

const AMPERE: Card = Card { architecture: 80, multiprocessors: 108, shared_bytes: 163 << 10, ..Card::H100 };
const TURING: Card = Card { architecture: 75, multiprocessors: 40, shared_bytes: 64 << 10, ..Card::H100 };
/// As the GPU's tests pretend that an H100 is.
const SMALL: Card = Card { multiprocessors: 2, ..Card::H100 };
const OLDER: Card = Card { architecture: 89, ..Card::H100 };
const PRECISIONS: [Precision; 3] = [Precision::Tf32, Precision::F16, Precision::F32];

/// The sources that the operator suite runs on a card, each with whether it may have a stack.
fn suite_sources(card: Card) -> Vec<(Source, bool)> {
    let (mut sources, mut seen) = (vec![(crate::video::conversion_source(), false)], HashSet::new());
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
    source.definitions.lines().find_map(|line| line.strip_prefix(&format!("#define {name} "))).unwrap_or_default()
}

/// What a source exercises: each switch of its file at its precision, and each operator and type of generated code.
fn features(source: &Source) -> Vec<String> {
    let tile = ["TILE_M", "TILE_N"].map(|name| definition(source, name)).join("x");
    let parts: Vec<&str> = match source.file {
        "map.cu" => source.definitions.split(|c: char| !c.is_alphanumeric()).filter(|word| is_name(word)).collect(),
        _ => source.definitions.lines().chain([tile.as_str()]).collect(),
    };
    parts.iter().map(|part| format!("{} {} {part}", source.file, definition(source, "PRECISION"))).collect()
}

fn is_name(word: &str) -> bool {
    word.starts_with(char::is_alphabetic) && !word.starts_with('v') && !word.starts_with("input")
}

/// A few of the sources that between them have every feature.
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

/// No warning is allowed. A stack is one, since the driver would take memory for it that no plan has counted.
fn compile_cleanly(card: Card, sources: &[(Source, bool)]) {
    let nvrtc = Compiler::new(card.architecture, 13, Vec::new())
        .search()
        .next_usable()
        .unwrap_or_else(|error| panic!("{error}"));
    let complaints = in_parallel(sources, |(source, may_have_stack)| {
        let strict = (!may_have_stack).then_some("--ptxas-options=--warn-on-local-memory-usage");
        let options: Vec<&str> = OPTIONS.into_iter().chain(strict).collect();
        let log = nvrtc.compile(&source.text(), FILES, &options).map_or_else(|error| error.to_string(), |(_, log)| log);
        Ok(if log.is_empty() { log } else { format!("{}{log}\n", source.text()) })
    });
    let complaints = complaints.unwrap().concat();
    assert!(complaints.is_empty(), "for sm_{}:\n{complaints}", card.architecture);
    println!("{} kernels compiled for sm_{}", sources.len(), card.architecture);
}

#[test]
#[ignore = "needs NVRTC: cargo test -p lowtide-cuda --lib -- --ignored nvrtc_"]
fn nvrtc_compiles_every_kind_of_kernel() {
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
#[ignore = "needs NVRTC, and minutes: run it by name"]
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
    for (file, _) in FILES.iter().filter(|(name, _)| name.ends_with(".cu")) {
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

#[test]
fn the_cache_key_covers_the_source_the_card_and_the_driver() {
    let key = |architecture, major, op| {
        Compiler::new(architecture, major, Vec::new()).key(&Source::new("reduce.cu").with("OP", op))
    };
    let keys = [key(90, 13, "Sum"), key(80, 13, "Sum"), key(90, 12, "Sum"), key(90, 13, "Max"), key(90, 13, "Sum")];
    assert_eq!(HashSet::from(keys).len(), 4);
}

#[test]
fn a_missing_nvrtc_says_what_to_install() {
    let broken = tempfile::NamedTempFile::new().unwrap();
    let error =
        Search::new(vec!["libnvrtc-absent.so".into(), broken.path().into()], 90, 12).next_usable().err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.message().contains(&format!("{} does not load", broken.path().display())), "{error}");
    assert!(error.message().contains("pip install nvidia-cuda-nvrtc-cu12"), "{error}");
}

/// A library that passes for NVRTC 12.0 and knows sm_90. Its code is the byte 7, unless it is to fail.
fn pretended_nvrtc(path: &std::path::Path, fails: bool) -> PathBuf {
    let source = path.with_extension("c");
    let text = "int nvrtcVersion(int *major, int *minor) { return *major = 12, *minor = 0; }
        int nvrtcGetNumSupportedArchs(int *count) { return *count = 1, 0; }
        int nvrtcGetSupportedArchs(int *list) { return *list = 90, 0; }
        int nvrtcCreateProgram(void) { return 0; }
        int nvrtcCompileProgram(void) { return STATUS; }
        int nvrtcDestroyProgram(void) { return 0; }
        int nvrtcGetProgramLogSize(void) { return 1; }
        int nvrtcGetProgramLog(void) { return 1; }
        int nvrtcGetCUBINSize(void *program, long *size) { return *size = 1, 0; }
        int nvrtcGetCUBIN(void *program, char *code) { return *code = 7, 0; }";
    std::fs::write(&source, text).unwrap();
    let status = format!("-DSTATUS={}", if fails { 6 } else { 0 });
    let built =
        std::process::Command::new("cc").args(["-shared", "-fPIC", &status, "-o"]).args([path, &source]).status();
    assert!(built.unwrap().success());
    path.to_owned()
}

#[test]
fn an_nvrtc_that_fails_gives_way_to_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] =
        [("old.so", true), ("new.so", false)].map(|(name, fails)| pretended_nvrtc(&folder.path().join(name), fails));
    let cache = Cache::new(&|_| Some(folder.path().into()), 0);
    let compiler = Compiler { cache, ..Compiler::new(90, 13, Vec::new()) };
    let compile = |libraries| {
        compiler.compile_with(Search::new(libraries, 90, 13), &[(); 2].map(|()| Source::new("map.cu")), &false.into())
    };
    assert_eq!(compile(vec![old.clone(), new]), Ok(vec![vec![7]; 2]));
    let error = compile(vec![old]).unwrap_err();
    assert!(
        ["old.so", "NVRTC 12.0 failed", "pip install"].iter().all(|word| error.message().contains(word)),
        "{error}"
    );
}
