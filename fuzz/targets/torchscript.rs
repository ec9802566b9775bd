//! TorchScript's source, its interpreter and the ATen operators.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{Corpus, fuzz_mutator, fuzz_target};
use lowtide_fuzz::case::Case;
use lowtide_fuzz::{model, mutate, watch};

static OPERATORS: LazyLock<Vec<String>> = LazyLock::new(|| mutate::bare_names(lowtide_import::supported_operators()));

fuzz_target!(|data: &[u8]| -> Corpus { watch(data, || model::exercise(&Case::parse(data).zipped())) });

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::mutate(data, size, max_size, seed, &OPERATORS)
});
