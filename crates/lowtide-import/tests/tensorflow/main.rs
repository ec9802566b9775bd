//! The TensorFlow importer, against TensorFlow's own answers. `scripts/fixtures/tensorflow_fixtures.py` makes the files.

mod damage;
mod graphs;
mod operators;
mod saved_models;
mod support;
