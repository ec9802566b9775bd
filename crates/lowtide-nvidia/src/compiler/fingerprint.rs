//! The hash that names the cache's files and checks their contents.

use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3Default;

/// A 128-bit hash that is the same in every process, unlike the standard library's.
pub fn fingerprint(value: &impl Hash) -> u128 {
    let mut hasher = Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.digest128()
}
