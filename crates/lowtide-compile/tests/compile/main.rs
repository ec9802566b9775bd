//! Tests the structure of graphs and plans. What plans compute is tested on each back end, by the operator suite.
//!
//! Many tests compare a printed graph or plan with a file in `snapshots/`. After an intended change, run them with
//! `INSTA_UPDATE=always` to write those files again, and review the difference.

mod arena;
mod checker;
mod fusion;
mod lowering;
mod rewrites;
mod storage;
mod support;
