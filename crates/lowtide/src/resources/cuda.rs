//! Opens a GPU, or describes one for planning. Without the `cuda` feature, `no_cuda.rs` takes this file's place.

use std::sync::Arc;

use lowtide_compile::{Backend, Precision, Target};
use lowtide_cuda::{CudaBackend, CudaOptions, PlanningTargets};
use lowtide_error::Result;
use lowtide_memory::Ledger;

use crate::device::Device;
use crate::options::RuntimeOptions;

/// Opens the GPU once `charge` has accepted what that will take. Beside the back end, it gives the device that was
/// really opened, and whether its context counts against the limit.
pub(crate) fn open(
    options: &RuntimeOptions,
    ledger: &Ledger,
    pays_for_context: Option<bool>,
    charge: impl FnMut(&dyn Target) -> Result<()>,
) -> Result<(Arc<dyn Backend>, Device, bool)> {
    let backend = CudaBackend::open_in(ledger, CudaOptions { pays_for_context, ..cuda_options(options) }, charge)?;
    let (device, pays_for_context) = (Device::Cuda(backend.ordinal()), backend.pays_for_context());
    Ok((Arc::new(backend), device, pays_for_context))
}

/// The name of the card to plan for, and its target. Where the card is not known, there is a target for each known card.
pub(crate) fn planning_targets(
    options: &RuntimeOptions,
    precision: Option<Precision>,
) -> Result<(String, Vec<Arc<dyn Target>>)> {
    let PlanningTargets { card, targets } =
        cuda_options(options).planning_targets(options.card.as_deref(), precision)?;
    Ok((card, targets))
}

fn cuda_options(options: &RuntimeOptions) -> CudaOptions {
    CudaOptions {
        ordinal: options.device.ordinal(),
        context: options.cuda_context,
        lowers_stack_limit: !options.keep_cuda_stack_limit,
        pays_for_context: None,
        nvrtc_folders: options.nvrtc_folders.clone(),
    }
}
