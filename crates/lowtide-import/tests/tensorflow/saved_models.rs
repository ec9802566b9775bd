//! Tests whole SavedModels: their signatures, variables and checkpoints.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lowtide_error::{ErrorKind, Result};
use lowtide_import::{Dimension, DiskFiles, Files, ImportOptions};
use lowtide_ir::{ByteSource, DType, Storage};

use crate::support::*;

#[test]
fn keras_models_match_frozen_and_saved() {
    for model in ["keras_vision", "keras_text"] {
        for file in [format!("{model}.pb"), model.into()] {
            assert_answers(&*open(&fixture(&file), &ImportOptions::default()).unwrap(), &calls(model));
        }
    }
}

#[test]
fn both_versions_open_by_folder_or_by_file() {
    for (model, file) in [("version_1", "saved_model.pbtxt"), ("version_2", "saved_model.pb")] {
        for path in [fixture(model), fixture(model).join(file)] {
            assert_answers(&*open(&path, &ImportOptions::default()).unwrap(), &calls(model));
        }
    }
}

#[test]
fn the_description_follows_the_signature() {
    let program = open(&fixture("version_1"), &ImportOptions::default()).unwrap();
    let description = program.description();
    let [features, gain] = &description.inputs[..] else { panic!("{description:?}") };
    assert_eq!((&features.name[..], features.dtype, features.optional), ("features", Some(DType::F32), false));
    assert_eq!(features.shape, Some(vec![Dimension::Free(String::new()), Dimension::Fixed(3)]));
    assert_eq!((&gain.name[..], gain.optional), ("gain", true));
    assert_eq!(description.stored_bytes, 4 * (3 * 30 + 30 + 1));
    assert!(description.notes[0].contains("late, parse, parts"), "{description:?}");
}

#[test]
fn other_signatures_and_tensors_can_be_chosen() {
    let described = run(&*open(&fixture("version_2"), &entry("describe")).unwrap(), &[]).unwrap();
    assert_eq!(described.tensors().iter().map(|array| array.to_i64s()).collect::<Vec<_>>(), [vec![9, 9], vec![1]]);

    let tail = open(&fixture("version_1"), &choosing(&["hidden:0"], &["scores"])).unwrap();
    let result = run(&*tail, &[floats("hidden:0", &[2], &[-1.0, 4.0])]).unwrap();
    assert_eq!(result.tensor().unwrap().to_f64s(), [0.0, 8.0]);
    assert_refused(open(&fixture("version_2"), &entry("predict")), ErrorKind::Input, &["predict", "count, describe"]);
}

#[test]
fn what_the_model_assigns_at_start_up_replaces_the_checkpoint() {
    let result = run(&*open(&fixture("version_1"), &entry("reset")).unwrap(), &[]).unwrap();
    assert_eq!(result.tensor().unwrap().to_f64s(), [5.0]);
}

#[test]
fn a_variable_that_start_up_draws_at_random_keeps_its_stored_value() {
    let program = open(&fixture("version_1"), &entry("with_noise")).unwrap();
    assert_eq!(run(&*program, &[]).unwrap().tensor().unwrap().to_f64s(), [1.0]);
    assert!(program.description().notes.iter().any(|note| note.contains("at random") && note.ends_with("drawn")));
}

#[test]
fn strings_and_state_are_refused_by_name() {
    let refused = |signature, parts| {
        assert_refused(open(&fixture("version_1"), &entry(signature)), ErrorKind::Unsupported, parts)
    };
    refused("parse", &["input text", "string"]);
    refused("late", &["node late", "computed when the model loads"]);
    refused("parts", &["parts/part_0", "partitioned"]);

    // The output does not depend on the assignment, which must still be found and refused.
    let counter = open(&fixture("version_2"), &entry("count")).unwrap();
    let missing: Vec<_> =
        counter.operators().into_iter().filter(|used| !used.supported).map(|used| used.name).collect();
    assert_eq!(missing, ["AssignAddVariableOp"]);
    let result = run(&*counter, &[floats("x", &[1, 9], &[0.0; 9])]);
    assert_refused(result, ErrorKind::Unsupported, &["AssignAddVariableOp", "between calls"]);
}

#[test]
fn a_damaged_or_missing_checkpoint_is_named() {
    let check = |damage: &dyn Fn(&Path), parts| {
        let copy = copy_of("version_1");
        damage(&copy.path().join("variables"));
        assert_refused(open(copy.path(), &ImportOptions::default()), ErrorKind::Model, parts);
    };
    let (index, shard) = ("variables.index", "variables.data-00001-of-00002");
    check(&|folder| fs::remove_file(folder.join(index)).unwrap(), &["variables.index", "whole folder"]);
    check(&|folder| fs::remove_file(folder.join(shard)).unwrap(), &["data-00001-of-00002"]);
    check(&|folder| fs::write(folder.join(shard), [0; 16]).unwrap(), &["node bias", "cut short"]);
    let flip_a_bit = |folder: &Path| {
        let mut bytes = fs::read(folder.join(index)).unwrap();
        bytes[20] ^= 1;
        fs::write(folder.join(index), bytes).unwrap();
    };
    check(&flip_a_bit, &["variables.index", "checksum"]);
    let other_index = fs::read(fixture("version_2/variables").join(index)).unwrap();
    check(&|folder| fs::write(folder.join(index), &other_index).unwrap(), &["another model"]);
}

/// Some releases compressed their indexes. TensorFlow no longer can, so this compresses one.
#[test]
fn an_index_may_be_compressed() {
    let copy = copy_of("version_2");
    let path = copy.path().join("variables/variables.index");
    let plain = fs::read(&path).unwrap();
    let footer = &plain[plain.len() - 48..];
    let varint = |value: usize| [value as u8 | 0x80, (value >> 7) as u8];
    let sealed = |block: &[u8]| {
        let block = [&snap::raw::Encoder::new().compress_vec(block).unwrap()[..], &[1]].concat();
        [&block[..], &crc32c::crc32c(&block).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()].concat()
    };
    // The one data block and its trailer end where the first handle of the footer points.
    let data = sealed(&plain[..(usize::from(footer[0] & 0x7f) | usize::from(footer[1]) << 7) - 5]);
    let index = sealed(&[&[0, 1, 3, b'~', 0][..], &varint(data.len() - 5), &[0, 0, 0, 0, 1, 0, 0, 0]].concat());
    let mut handles = [[0, 0], varint(data.len()), varint(index.len() - 5)].concat();
    handles.resize(40, 0);
    fs::write(&path, [&data, &index, &handles, &footer[40..]].concat()).unwrap();
    assert_answers(&*open(copy.path(), &ImportOptions::default()).unwrap(), &calls("version_2"));
}

/// Counts the bytes that are read from the shards of a checkpoint.
#[derive(Default)]
struct CountedShards(Arc<AtomicU64>);

struct Counted(Storage, Arc<AtomicU64>);

impl Files for CountedShards {
    fn open(&self, path: &Path) -> Result<Storage> {
        let (file, is_shard) = (DiskFiles.open(path)?, path.to_string_lossy().contains("variables.data"));
        Ok(if is_shard { Storage::new(Arc::new(Counted(file, self.0.clone()))) } else { file })
    }
}

impl ByteSource for Counted {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.1.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        self.0.read_at(offset, buffer)
    }
}

#[test]
fn weights_stay_in_the_file_and_every_trace_shares_them() {
    let files = CountedShards::default();
    let program = lowtide_import::open(&fixture("version_2"), &files, &ImportOptions::default()).unwrap();
    let stored = || {
        let (graph, ..) = trace(&*program, &calls("version_2")[0].inputs).unwrap();
        graph
            .ids()
            .filter_map(|id| graph[id].constant.clone())
            .filter(|constant| constant.reads_storage())
            .collect::<Vec<_>>()
    };
    assert!(stored().len() >= 2 && stored() == stored());
    assert_eq!(files.0.load(Ordering::Relaxed), 128 + 4, "only its first bytes, and the variable of two halves");
}
