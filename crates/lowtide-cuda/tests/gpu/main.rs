//! Tests the back end's use of memory and contexts on a real GPU.
//!
//! They read the whole card's memory use and depend on the state of the process's context, so `scripts/gpu-suite.sh`
//! runs them one at a time, each in a process of its own.

mod lifetimes;
mod other_user;
mod support;
