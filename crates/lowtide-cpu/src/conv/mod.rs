//! Convolution with constant weights, on channels-last `[N, H, W, C]` tensors. A linear layer is a 1x1 convolution.
//!
//! This file chooses among four methods, which all read the same packed filter:
//!
//! - [`dense`] is the general one, an implicit matrix product. [`block`] finds the input for its tiles.
//! - [`winograd`] needs fewer multiplications for 3x3 windows.
//! - [`lanewise`] is for depthwise layers and very small groups. Its inner loops are in [`strip`].
//! - [`expanded`] fuses a 1x1 convolution with the depthwise one that follows it.
//!
//! Read [`packing`] first, for the layout of the filter, and then [`layer`], for what the methods share. [`in_place`]
//! is a parallel way to produce the same packing.

mod block;
mod dense;
mod expanded;
mod in_place;
mod lanewise;
mod layer;
mod packing;
mod strip;
mod winograd;

use std::sync::Arc;

use lowtide_compile::{Conv, Method};
use lowtide_ir::Summation;

use self::dense::DenseJob;
use self::lanewise::LanewiseJob;
use self::layer::Layer;
use self::winograd::WinogradJob;
use crate::job::{Job, downcast, into_method};
use crate::machine::Machine;

pub use expanded::ExpandedJob;
pub use in_place::pack_in_place;
pub use packing::Packing;

/// Prepares the job that suits a convolution best.
pub fn choose(conv: &Conv, machine: Machine) -> Arc<dyn Method> {
    if let Some(expansion) = conv.expansion {
        return into_method(ExpandedJob::new(conv, expansion, machine));
    }
    let layer = Layer::new(conv, machine);
    if layer.packing.is_lanewise {
        into_method(LanewiseJob::new(layer, machine))
    } else if conv.summation == Summation::Rounded
        && let Some(job) = WinogradJob::new(layer, machine)
    {
        into_method(job)
    } else {
        into_method(DenseJob::new(layer, machine))
    }
}

/// The job that [`choose`] put in a method, or `None` if the method is of another kind.
pub fn job_of(method: &dyn Method) -> Option<&dyn Job> {
    downcast::<DenseJob>(method)
        .or_else(|| downcast::<LanewiseJob>(method))
        .or_else(|| downcast::<WinogradJob>(method))
        .or_else(|| downcast::<ExpandedJob>(method))
}
