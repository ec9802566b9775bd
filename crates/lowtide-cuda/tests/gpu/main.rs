//! Tests on a real GPU. `scripts/gpu-suite.sh` runs them, each in a process of its own.

mod lifetimes;
mod operators;
mod other_user;
mod support;
