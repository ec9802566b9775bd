//! What the models of one runtime share: its device, its lanes and its ledgers. None of it knows of any model.

#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
pub mod cuda;
pub mod gate;
pub mod lanes;
pub mod ledgers;
pub mod open_device;
pub mod overlap;
pub mod sizes;
