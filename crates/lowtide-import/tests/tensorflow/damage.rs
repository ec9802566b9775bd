//! Tests that a damaged TensorFlow file gives an error or a graph, and never a panic.
//!
//! `LOWTIDE_DAMAGE_ROUNDS` sets how many damaged copies are tried.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use lowtide_error::ErrorKind;
use lowtide_import::ImportOptions;

use crate::support::{Call, calls, choosing, copy_of, fixture, open, trace};

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }
}

/// Most random bytes only break the encoding, so most changes here are small ones, which reach the operators.
fn damaged(original: &[u8], random: &mut Random) -> Vec<u8> {
    let mut bytes = original.to_vec();
    let at = random.below(bytes.len());
    match random.below(8) {
        0 => bytes.truncate(at),
        1 => bytes[at] = random.below(256) as u8,
        2 => bytes[at] ^= 1 << random.below(8),
        _ => {
            let is_small = |&at: &usize| bytes[at] < 8 || bytes[at].is_ascii_digit();
            let at = (at..bytes.len()).find(is_small).unwrap_or(at);
            bytes[at] =
                if bytes[at] < 8 { [0, 1, 2, 3, 0x7f, 0xff][random.below(6)] } else { b'0' + random.below(10) as u8 };
        }
    }
    bytes
}

fn survives_damage(model: &Path, file: &Path, call: &Call, options: &ImportOptions) {
    let rounds = std::env::var("LOWTIDE_DAMAGE_ROUNDS").map_or(30, |rounds| rounds.parse().unwrap());
    let (original, mut refusals) = (fs::read(file).unwrap(), 0);
    for seed in 0..rounds {
        fs::write(file, damaged(&original, &mut Random(seed))).unwrap();
        let attempt = || open(model, options).and_then(|program| trace(&*program, &call.inputs)).err();
        let error = catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(|_| panic!("{file:?} with seed {seed}"));
        assert!(
            error.as_ref().is_none_or(|error| error.kind() != ErrorKind::Internal),
            "{file:?} with seed {seed}: {error:?}"
        );
        refusals += u64::from(error.is_some());
    }
    fs::write(file, original).unwrap();
    assert!(refusals > 0, "the damage to {file:?} was never noticed");
}

#[test]
fn damaged_graphs() {
    let folder = tempfile::tempdir().unwrap();
    let families = ["reductions", "shapes", "indexing", "convolutions", "layers", "resizing", "quantization"];
    for family in families.into_iter().chain(["functions", "cycles"]) {
        let (copy, call) = (folder.path().join(family), calls(family).remove(0));
        fs::write(&copy, fs::read(fixture(&format!("{family}.pb"))).unwrap()).unwrap();
        let outputs: Vec<&str> = call.outputs.iter().map(|(name, _)| &name[..]).collect();
        survives_damage(&copy, &copy, &call, &choosing(&[], &outputs));
    }
}

#[test]
fn damaged_saved_models() {
    for (model, file) in [("version_1", "saved_model.pbtxt"), ("version_2", "saved_model.pb")] {
        let copy = copy_of(model);
        for file in [file, "variables/variables.index"] {
            survives_damage(copy.path(), &copy.path().join(file), &calls(model)[0], &ImportOptions::default());
        }
    }
}
