//! Checks that a call's outputs share no memory with its inputs or with each other, which the kernels rely on.

use lowtide_error::{Result, ensure};

/// The range of addresses that one of a call's tensors lies in. They sort by device, and then by their start.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub is_on_gpu: bool,
    pub start: usize,
    pub end: usize,
    pub is_output: bool,
}

/// Inputs may overlap each other. This sorts in place, so that a warm call allocates nothing.
pub(crate) fn check_apart(spans: &mut [Span]) -> Result<()> {
    spans.sort_unstable();
    for on_device in spans.chunk_by(|a, b| a.is_on_gpu == b.is_on_gpu) {
        let (mut any_end, mut output_end) = (0, 0);
        for span in on_device {
            let apart = span.start >= if span.is_output { any_end } else { output_end };
            ensure!(apart, Input, "an output shares memory with an input or another output. Give it memory of its own");
            any_end = any_end.max(span.end);
            output_end = if span.is_output { span.end } else { output_end };
        }
    }
    Ok(())
}
