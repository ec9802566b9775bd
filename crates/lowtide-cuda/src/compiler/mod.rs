//! From kernel sources to machine code, through a cache on disk.

mod background;
mod cache;
mod find;
mod nvrtc;
mod parallel;
#[cfg(test)]
mod tests;

use std::fmt::{Display, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use lowtide_error::{Result, ensure};
use lowtide_ir::fingerprint;

pub use background::Background;
use cache::Cache;
use nvrtc::Search;
use parallel::in_parallel;

/// Without contraction, each operation rounds as the IR says; kernels write `fmaf` where they want it.
const OPTIONS: [&str; 3] = ["--std=c++17", "--device-as-default-execution-space", "--fmad=false"];

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../../kernels/", $name)))),*] };
}

/// The name and text of all that a source may include.
const FILES: &[(&str, &str)] = files! {
    "attention.cu" "attention.cuh" "common.cuh" "cumsum.cu" "depthwise.cu" "direct_product.cu" "epilogue.cuh"
    "gather.cu" "half_attention.cu" "hopper.cuh" "map.cu" "operators.cuh" "panel.cuh" "picture.cu" "pool.cu"
    "product.cu" "product_finish.cu" "ptx.cuh" "quick_activation.cuh" "reduce.cu" "resample.cu" "rows.cu"
    "short_rows.cu" "thin_product.cu" "warpgroup_attention.cu" "warpgroup_product.cu"
};

/// One variant of a file in `kernels/`. Nothing from a model's file but numbers and operator names reaches it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub file: &'static str,
    definitions: String,
}

impl Source {
    pub fn new(file: &'static str) -> Self {
        Self { file, definitions: String::new() }
    }

    /// Defines a macro.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        let _ = writeln!(self.definitions, "#define {name} {value}");
        self
    }

    fn text(&self) -> String {
        format!("{}#include \"{}\"\n", self.definitions, self.file)
    }
}

pub struct Compiler {
    architecture: usize,
    /// The driver runs code from NVRTC up to this major version.
    cuda_major: i32,
    folders: Vec<PathBuf>,
    cache: Cache,
    /// Of all that the code depends on beside its [`Source`].
    fingerprint: u128,
}

impl Compiler {
    pub fn new(architecture: usize, cuda_major: i32, folders: Vec<PathBuf>) -> Self {
        let fingerprint = fingerprint(&(FILES, OPTIONS, architecture, cuda_major));
        Self { architecture, cuda_major, folders, cache: Cache::from_environment(), fingerprint }
    }

    pub fn cached(&self, source: &Source) -> Option<Vec<u8>> {
        self.cache.read(self.key(source))
    }

    /// Compiles in parallel, and fills the cache. NVRTC is loaded only for as long as that takes.
    /// Once `is_abandoned` is set, no further kernel is begun.
    pub fn compile(&self, sources: &[Source], is_abandoned: &AtomicBool) -> Result<Vec<Vec<u8>>> {
        let codes = self.compile_with(self.search(), sources, is_abandoned);
        self.cache.evict();
        lowtide_os::trim_heap();
        codes
    }

    /// What one NVRTC fails on goes to the next. An old release lacks some instructions, and a broken installation
    /// fails on everything, and neither shows before it is tried.
    fn compile_with(&self, mut search: Search, sources: &[Source], is_abandoned: &AtomicBool) -> Result<Vec<Vec<u8>>> {
        let mut codes = vec![Vec::new(); sources.len()];
        let mut left: Vec<_> = sources.iter().enumerate().collect();
        while !left.is_empty() {
            let nvrtc = search.next_usable()?;
            let results = in_parallel(&left, |(_, source)| {
                ensure!(!is_abandoned.load(Ordering::Relaxed), Interrupted, "nobody waits for these kernels any more");
                let compiled = nvrtc.compile(&source.text(), FILES, &OPTIONS).map_err(|error| error.at(source.file));
                Ok(compiled.map(|(code, _)| code).inspect(|code| self.cache.write(self.key(source), code)))
            })?;
            if let Some(failure) = results.iter().find_map(|result| result.as_ref().err()) {
                search.pass_over(failure);
            }
            for (&(index, _), result) in left.iter().zip(results) {
                codes[index] = result.unwrap_or_default();
            }
            left.retain(|&(index, _)| codes[index].is_empty());
        }
        Ok(codes)
    }

    fn search(&self) -> Search {
        let candidates = find::candidates(&self.folders, &|name| std::env::var_os(name));
        Search::new(candidates, self.architecture, self.cuda_major)
    }

    fn key(&self, source: &Source) -> u128 {
        fingerprint(&(self.fingerprint, source))
    }
}
