//! The table entries of the operators that run a subgraph. The tracer implements them.

use crate::onnx::operator::{Control, Operator, control};

pub const OPERATORS: &[Operator] = &[
    control("If", Control::If).attributes("then_branch else_branch").static_inputs(&[0]),
    control("Loop", Control::Loop).attributes("body").static_inputs(&[0, 1]),
    control("Scan", Control::Scan).attributes(
        "body num_scan_inputs directions scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
    ),
    control("SequenceMap", Control::SequenceMap).attributes("body"),
];
