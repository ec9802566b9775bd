//! Convolution on channels-last tensors.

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

pub fn job_of(method: &dyn Method) -> Option<&dyn Job> {
    downcast::<DenseJob>(method)
        .or_else(|| downcast::<LanewiseJob>(method))
        .or_else(|| downcast::<WinogradJob>(method))
        .or_else(|| downcast::<ExpandedJob>(method))
}
