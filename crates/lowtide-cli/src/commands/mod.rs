//! A module for each command, with its `Arguments` and its `run`.

pub mod bench;
pub mod inspect;
pub mod plan;
pub mod run;
pub mod soak;
pub mod watch;
