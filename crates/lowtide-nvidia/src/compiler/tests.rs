//! Tests the cache's keys and the search for NVRTC, with stand-in libraries. They need neither NVRTC nor a GPU.

use std::collections::HashSet;

use lowtide_error::ErrorKind;

use super::*;

static FILES: SourceFiles = SourceFiles::new(&[("kernel.cu", "one text")]);
static EDITED_FILES: SourceFiles = SourceFiles::new(&[("kernel.cu", "another text")]);

#[test]
fn the_cache_key_covers_the_source_the_card_and_the_driver() {
    let key = |architecture, major, files: &SourceFiles, op| {
        Compiler::new(architecture, major, Vec::new()).key(&files.source("kernel.cu").with("OP", op))
    };
    let keys = [
        key(90, 13, &FILES, "Sum"),
        key(80, 13, &FILES, "Sum"),
        key(90, 12, &FILES, "Sum"),
        key(90, 13, &EDITED_FILES, "Sum"),
        key(90, 13, &FILES, "Max"),
    ];
    assert_eq!(HashSet::from(keys).len(), keys.len());
    assert_eq!(key(90, 13, &FILES, "Sum"), keys[0]);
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

/// Builds a library that claims to be NVRTC 12.0 with support for sm_90. It compiles anything to the single byte 7, or
/// else always fails.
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
        compiler.compile_with(
            Search::new(libraries, 90, 13),
            &[(); 2].map(|()| FILES.source("kernel.cu")),
            &false.into(),
        )
    };
    assert_eq!(compile(vec![old.clone(), new]), Ok(vec![vec![7]; 2]));
    let error = compile(vec![old]).unwrap_err();
    assert!(
        ["old.so", "NVRTC 12.0 failed", "pip install"].iter().all(|word| error.message().contains(word)),
        "{error}"
    );
}
