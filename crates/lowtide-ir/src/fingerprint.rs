//! Hashes that identify a value, so that nodes, constants and weights can be matched without comparing their contents.

use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3Default;

/// Hashes `value` to 128 bits, which is wide enough that equal hashes can be taken to mean equal values.
pub fn fingerprint(value: &impl Hash) -> u128 {
    let mut hasher = Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.digest128()
}
