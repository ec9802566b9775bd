//! Searches for the largest batch that fits a memory limit, by doubling the batch and then bisecting.

use std::fmt;
use std::path::Path;

use lowtide_error::{Error, ErrorKind, Result, error};
use lowtide_import::{Dimension, Parameter};
use lowtide_memory::Bytes;

use super::Planner;
use crate::argument::{Argument, bind};
use crate::guard::guarded;
use crate::options::{ModelOptions, RuntimeOptions};
use crate::tensor::Tensor;

/// Where the search stops, for models whose memory hardly depends on the batch.
const MAX_BATCH: usize = 1 << 24;

/// The answer of [`largest_batch`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LargestBatch {
    /// The largest batch that fits, or 0 if none does.
    pub batch: usize,
    /// The plan's total at that batch.
    pub total_bytes: Option<usize>,
    /// Whether the next batch is over the limit. If not, the model does not take it, or the search ended here.
    pub limited_by_memory: bool,
}

/// Finds the largest batch whose [plan](crate::plan()) is within the options' memory limit. `None` if there is no limit,
/// or no batch: if the model refuses another size there though its file fixes none, or unrolls it as a sequence.
///
/// The batch is the first axis of the first tensor, and of every other whose first axis has the same size, unless the
/// file names its axes. A single picture gains such an axis.
pub fn largest_batch(
    path: impl AsRef<Path>,
    runtime: &RuntimeOptions,
    model: &ModelOptions,
    arguments: &[Argument],
) -> Result<Option<LargestBatch>> {
    guarded(|| {
        let Some(limit) = runtime.memory_limit else { return Ok(None) };
        let planner = Planner::open(path.as_ref(), runtime, model)?;
        let Some(batched) = Batched::find(&planner, arguments)? else { return Ok(None) };
        let steps = planner.plan(arguments)?.steps;

        let attempt = |batch| match batched.arguments(batch).and_then(|arguments| planner.plan(&arguments)) {
            Ok(plan) if plan.total_bytes <= limit => Ok(plan),
            Ok(_) => Err(error!(MemoryLimit, "over the limit")),
            Err(error) => Err(error),
        };
        let mut best = LargestBatch { batch: 0, total_bytes: None, limited_by_memory: false };
        let (mut batch, mut too_large) = (batched.given.clamp(1, MAX_BATCH), None::<usize>);
        loop {
            match attempt(batch) {
                // A few copies come and go with the batch, but not half of all the steps.
                Ok(plan) if plan.steps.max(steps) > 2 * plan.steps.min(steps) + 16 => return Ok(None),
                Ok(plan) => (best.batch, best.total_bytes) = (batch, Some(plan.total_bytes)),
                Err(error) if error.kind() == ErrorKind::Internal => return Err(error),
                Err(error) => {
                    too_large = Some(batch);
                    // With nothing that fits yet, a smaller batch that the model refuses does not change the reason.
                    best.limited_by_memory = is_memory(&error) || (best.batch == 0 && best.limited_by_memory);
                }
            }
            batch = too_large.map_or((2 * best.batch).min(MAX_BATCH), |end| best.batch.midpoint(end));
            if batch == best.batch {
                let is_rigid = best.batch == batched.given && too_large.is_some() && !best.limited_by_memory;
                return Ok((batched.is_fixed || !is_rigid).then_some(best));
            }
        }
    })
}

fn is_memory(error: &Error) -> bool {
    error.kind() == ErrorKind::MemoryLimit
}

/// Arguments whose batch can be changed.
struct Batched<'a> {
    planner: &'a Planner,
    /// Each argument, with the index of its parameter.
    arguments: Vec<(usize, &'a Argument<'a>)>,
    /// The batch size of the arguments as they were given.
    given: usize,
    /// Whether the file declares a single size for the batch.
    is_fixed: bool,
    /// What the file calls the batch axis, if anything.
    name: Option<&'a str>,
}

impl<'a> Batched<'a> {
    /// Finds the batch axis. It gives `None` if no argument has an axis at all.
    fn find(planner: &'a Planner, arguments: &'a [Argument<'a>]) -> Result<Option<Self>> {
        let parameters = planner.source.parameters();
        let indices = bind(parameters, arguments).collect::<Result<Vec<_>>>()?;
        let mut arguments: Vec<_> = indices.into_iter().zip(arguments).collect();
        arguments.sort_by_key(|(index, _)| *index);
        let mut tensors = (arguments.iter().filter(|(index, _)| !parameters[*index].decides_shape))
            .flat_map(|&(index, argument)| argument.value.tensors().into_iter().map(move |tensor| (index, tensor)));
        let Some((index, first)) = tensors.find(|(_, tensor)| !tensor.shape().is_empty()) else { return Ok(None) };
        let (given, name) = if planner.source.is_one_picture(index, first) {
            (1, None)
        } else {
            (first.shape()[0], axis_names(&parameters[index]).next().flatten())
        };
        Ok(Some(Self { planner, arguments, given, is_fixed: has_fixed_batch(&parameters[index]), name }))
    }

    /// The same arguments as placeholders with another batch size.
    fn arguments(&self, batch: usize) -> Result<Vec<Argument<'a>>> {
        let parameters = self.planner.source.parameters();
        let resized = self.arguments.iter().map(|&(index, argument)| {
            let value = argument.value.try_map(&mut |tensor| self.resized(index, tensor, batch))?;
            Ok(Argument::named(&parameters[index].name, value))
        });
        resized.collect()
    }

    fn resized(&self, index: usize, tensor: &'a Tensor, batch: usize) -> Result<Tensor<'a>> {
        let (parameter, mut shape) = (&self.planner.source.parameters()[index], tensor.shape().to_vec());
        let named = self.name.and_then(|name| axis_names(parameter).position(|axis| axis == Some(name)));
        if parameter.decides_shape {
            return Ok(tensor.view());
        } else if self.planner.source.is_one_picture(index, tensor) {
            shape.insert(0, batch);
        } else if let Some(size) = named.and_then(|axis| shape.get_mut(axis)) {
            *size = batch;
        } else if shape.first() == Some(&self.given) && !(has_fixed_batch(parameter) && self.name.is_some()) {
            shape[0] = batch;
        }
        Tensor::placeholder(tensor.dtype(), &shape)
    }
}

fn has_fixed_batch(parameter: &Parameter) -> bool {
    matches!(parameter.shape.as_deref(), Some([Dimension::Fixed(_), ..]))
}

fn axis_names(parameter: &Parameter) -> impl Iterator<Item = Option<&str>> {
    parameter.shape.iter().flatten().map(|dimension| match dimension {
        Dimension::Free(name) if !name.is_empty() => Some(name.as_str()),
        _ => None,
    })
}

impl fmt::Display for LargestBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(total) = self.total_bytes else { return f.write_str("no batch fits the limit") };
        write!(f, "the largest batch that fits the limit is {}, in {}", self.batch, Bytes(total))?;
        match self.batch {
            _ if self.limited_by_memory => Ok(()),
            MAX_BATCH => f.write_str(" (no larger one was tried)"),
            _ => f.write_str(" (the model takes no larger one)"),
        }
    }
}
