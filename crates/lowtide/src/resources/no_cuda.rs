//! Takes the place of `cuda.rs` in a build without the `cuda` feature, and refuses every GPU.

use std::sync::Arc;

use lowtide_compile::{Backend, Precision, Target};
use lowtide_error::Result;
use lowtide_memory::Ledger;

use crate::device::{Device, built_without_cuda};
use crate::options::RuntimeOptions;

pub(crate) fn open(
    _: &RuntimeOptions,
    _: &Ledger,
    _: Option<bool>,
    _: impl FnMut(&dyn Target) -> Result<()>,
) -> Result<(Arc<dyn Backend>, Device, bool)> {
    Err(built_without_cuda())
}

pub(crate) fn planning_targets(_: &RuntimeOptions, _: Option<Precision>) -> Result<(String, Vec<Arc<dyn Target>>)> {
    Err(built_without_cuda())
}
