//! Prints what a model becomes at each stage of compiling.

use std::path::Path;

use lowtide_compile::{Pass, graph_after};
use lowtide_error::{Result, error};
use lowtide_memory::Workspace;

use super::Planner;
use crate::argument::{Argument, result_device};
use crate::guard::guarded;
use crate::options::{ModelOptions, RuntimeOptions};

/// A stage of compiling that [`listing`] can print.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// The graph as it was traced from the model file.
    Graph,
    /// The graph after patterns such as layer norm and attention have been replaced by single operators.
    Rewritten,
    /// The graph after the rows of products that nothing reads have been removed too.
    Narrowed,
    /// The buffers and the fused steps that run on the device.
    Plan,
}

/// Compiles a model for `arguments` up to `stage`, and returns the result as text, with one line for each node or step.
///
/// Like [`plan`](crate::plan), it reads no weights, accepts placeholders and needs no GPU. If it plans for a GPU and no
/// card is present or named, it shows the plan for one of the known cards. The text is for people, and its form may
/// change between releases. Names from the model file are quoted and escaped.
pub fn listing(
    path: impl AsRef<Path>,
    runtime: &RuntimeOptions,
    model: &ModelOptions,
    arguments: &[Argument],
    stage: Stage,
) -> Result<String> {
    guarded(|| {
        let Planner { source, targets, device, .. } = &Planner::open(path.as_ref(), runtime, model)?;
        let target = targets.first().ok_or_else(|| error!(Internal, "there is no device to plan for"))?.as_ref();
        let workspace = &Workspace::default();
        let graph = || source.graph(arguments, workspace);
        Ok(match stage {
            Stage::Graph => graph()?.to_string(),
            Stage::Rewritten => graph_after(Pass::Rewrite, &graph()?, target)?.to_string(),
            Stage::Narrowed => graph_after(Pass::Narrow, &graph()?, target)?.to_string(),
            Stage::Plan => {
                source.compile(arguments, *device, result_device(arguments), target, workspace)?.plan.to_string()
            }
        })
    })
}
