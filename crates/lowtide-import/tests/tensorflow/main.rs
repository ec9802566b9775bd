//! Tests the TensorFlow importer against TensorFlow's own answers. `scripts/fixtures/tensorflow_fixtures.py` writes
//! them.

mod damage;
mod graphs;
mod operators;
mod saved_models;
mod support;
