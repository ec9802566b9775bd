//! Tests the errors for ONNX models that cannot run, and for damaged files.

use std::fs;
use std::path::Path;

use lowtide_error::ErrorKind::{Internal, Model, Unsupported};
use lowtide_error::Result;
use lowtide_import::{Files, ImportOptions};
use lowtide_ir::{DType, Storage};

use crate::reference::{open, run, trace};
use crate::{assert_fails, cases, fixture, folder, tensor};

#[test]
fn refusals_name_their_cause_and_place() {
    let refusals = [
        ("old_opset", Unsupported, &["opset 6", "version_converter"][..]),
        ("lacking", Unsupported, &["Det at `det`", "lacks"]),
        ("unknown_attribute", Unsupported, &["Relu at `act`", "`leak`"]),
        ("shape_from_values", Unsupported, &["ConstantOfShape at `fill`", "depends on an input's values"]),
        ("guarded_branch", Unsupported, &["If at `guard`", "depends on an input's values"]),
        ("endless_loop", Unsupported, &["Loop", "limit"]),
        ("recursive", Unsupported, &["local.F", "nest deeper"]),
        ("cycle", Model, &["depends on its own result"]),
    ];
    for (name, kind, words) in refusals {
        let result = open(&fixture(name)).and_then(|model| {
            run(&*model, &[tensor(model.description().inputs[0].dtype.unwrap_or(DType::F32), &[2, 2])])
        });
        assert_fails(result, kind, words);
    }
}

#[test]
fn every_lacking_operator_is_listed_at_once() {
    let listed = |name| open(&fixture(name)).unwrap().operators().into_iter().map(|it| (it.name, it.supported));
    let expected = [("Det", false), ("NonZero", false), ("Relu", true), ("local.Custom", false)];
    assert!(listed("lacking").eq(expected.map(|(name, supported)| (name.to_owned(), supported))));
    assert!(listed("constant_indices").chain(listed("functions")).all(|(_, supported)| supported));
    assert!(listed("loops").any(|(name, _)| name == "Sin"));
    assert!(listed("unknown_attribute").all(|(_, supported)| !supported));
}

/// Serves the same bytes for any path.
struct InMemory(Vec<u8>);

impl Files for InMemory {
    fn open(&self, _: &Path) -> Result<Storage> {
        Ok(self.0.clone().into())
    }
}

#[test]
fn damaged_files_give_errors_and_never_panic() {
    let rounds = std::env::var("LOWTIDE_DAMAGE_ROUNDS").map_or(200, |rounds| rounds.parse().unwrap());
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % limit
    };
    let (mut traced, mut refused) = (0, 0);
    for case in cases::read(&folder()) {
        let (sound, inputs) = (fs::read(&case.model).unwrap(), case.inputs.unwrap());
        for round in 0..rounds {
            let (mut bytes, position) = (sound.clone(), below(sound.len()));
            match round % 4 {
                0 => bytes.truncate(position),
                1 => bytes[position] = below(256) as u8,
                2 => bytes[position] = below(8) as u8,
                _ => bytes[position] ^= 1 << below(8),
            }
            let model = lowtide_import::open(&case.model, &InMemory(bytes), &ImportOptions::default());
            match model.and_then(|model| trace(&*model, &inputs).map(|_| model.operators())) {
                Ok(_) => traced += 1,
                Err(error) if error.kind() == Internal => panic!("{} at byte {position}: {error}", case.name),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(traced > 0 && refused > traced / 4, "{traced} traced, {refused} refused");
}
