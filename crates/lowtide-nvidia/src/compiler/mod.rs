//! Turns kernel sources into machine code (cubins) with NVRTC, through a cache on disk.
//!
//! `source` describes what to compile, `find` lists the places where NVRTC may be, and `nvrtc` loads and calls it.
//! `parallel` spreads compilations over threads, `background` lets the caller stop waiting for them, and `cache` stores
//! the results under a `fingerprint`.

mod background;
mod cache;
mod find;
mod fingerprint;
mod nvrtc;
mod parallel;
mod source;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use lowtide_error::{Result, ensure};

pub use background::Background;
use cache::Cache;
use fingerprint::fingerprint;
use nvrtc::Search;
use parallel::in_parallel;
pub use source::{Source, SourceFiles};

/// `--fmad=false` stops the compiler from fusing a multiplication and an addition, so each operation is rounded as it
/// is on the CPU. Kernels write `fmaf` where they want the fused form.
const OPTIONS: [&str; 3] = ["--std=c++17", "--device-as-default-execution-space", "--fmad=false"];

/// Compiles for one GPU architecture. It loads NVRTC only while it compiles.
pub struct Compiler {
    architecture: usize,
    /// The driver's major CUDA version. It cannot run code from a newer NVRTC.
    cuda_major: i32,
    folders: Vec<PathBuf>,
    cache: Cache,
}

impl Compiler {
    /// `architecture` is a compute capability, such as 90. `folders` are searched for NVRTC before the usual places.
    pub fn new(architecture: usize, cuda_major: i32, folders: Vec<PathBuf>) -> Self {
        Self { architecture, cuda_major, folders, cache: Cache::from_environment() }
    }

    /// The machine code of `source`, if the cache has it.
    pub(crate) fn cached(&self, source: &Source) -> Option<Vec<u8>> {
        self.cache.read(self.key(source))
    }

    /// Compiles the sources in parallel, and adds them to the cache. Once `is_abandoned` is set, it starts no further
    /// kernel.
    pub(crate) fn compile(&self, sources: &[Source], is_abandoned: &AtomicBool) -> Result<Vec<Vec<u8>>> {
        let codes = self.compile_with(self.search(), sources, is_abandoned);
        self.cache.evict();
        lowtide_os::trim_heap();
        codes
    }

    /// Tries each NVRTC in turn on the sources that the earlier ones failed to compile. An old release lacks some
    /// instructions and a broken installation fails on everything, and neither shows until it is tried.
    fn compile_with(&self, mut search: Search, sources: &[Source], is_abandoned: &AtomicBool) -> Result<Vec<Vec<u8>>> {
        let mut codes = vec![Vec::new(); sources.len()];
        let mut left: Vec<_> = sources.iter().enumerate().collect();
        while !left.is_empty() {
            let nvrtc = search.next_usable()?;
            let results = in_parallel(&left, |(_, source)| {
                ensure!(!is_abandoned.load(Ordering::Relaxed), Interrupted, "nobody waits for these kernels any more");
                let compiled =
                    nvrtc.compile(&source.text(), source.files.texts, &OPTIONS).map_err(|error| error.at(source.file));
                Ok(compiled.map(|(code, _)| code).inspect(|code| self.cache.write(self.key(source), code)))
            })?;
            if let Some(failure) = results.iter().find_map(|result| result.as_ref().err()) {
                search.reject(failure);
            }
            for (&(index, _), result) in left.iter().zip(results) {
                codes[index] = result.unwrap_or_default();
            }
            left.retain(|&(index, _)| codes[index].is_empty());
        }
        Ok(codes)
    }

    /// For tests: compiles the sources past the cache, and gives all errors and warnings, each after its source.
    ///
    /// Each source comes with whether it may use a stack. For the others a stack is a warning, because the driver would
    /// take memory for it that nobody has counted.
    pub fn diagnostics(&self, sources: &[(Source, bool)]) -> Result<String> {
        let nvrtc = self.search().next_usable()?;
        let logs = in_parallel(sources, |(source, may_have_stack)| {
            let strict = (!may_have_stack).then_some("--ptxas-options=--warn-on-local-memory-usage");
            let options: Vec<&str> = OPTIONS.into_iter().chain(strict).collect();
            let compiled = nvrtc.compile(&source.text(), source.files.texts, &options);
            let log = compiled.map_or_else(|error| error.to_string(), |(_, log)| log);
            Ok(if log.is_empty() { log } else { format!("{}{log}\n", source.text()) })
        });
        Ok(logs?.concat())
    }

    fn search(&self) -> Search {
        let candidates = find::candidates(&self.folders, &|name| std::env::var_os(name));
        Search::new(candidates, self.architecture, self.cuda_major)
    }

    /// The cache's key, which covers everything that the machine code depends on except NVRTC's release.
    fn key(&self, source: &Source) -> u128 {
        fingerprint(&(OPTIONS, self.architecture, self.cuda_major, source))
    }
}
