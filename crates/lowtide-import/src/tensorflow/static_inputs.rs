//! Finds the inputs whose values decide a shape, a branch or the length of a loop.
//!
//! Those are traced as constants. The search starts at every operand that a lowering must know, and follows the edges
//! backwards, through calls and loops, to the graph's arguments.

use std::collections::HashSet;

use super::body::{Body, Edge, Node, callers};
use super::ops::Control;

/// Bounds the search. Stopping early is safe, because an input that is missed leads to a refusal when it is traced.
const MAX_STEPS: usize = 1 << 22;

/// The indices of the graph's arguments that reach an operand which must be known while tracing.
pub(super) fn static_arguments(bodies: &[Body]) -> HashSet<usize> {
    let mut pending: Vec<(usize, Edge)> = Vec::new();
    for (number, body) in bodies.iter().enumerate() {
        // The branch around an assertion can stay undecided. That is better than a new trace for each value.
        for node in body.nodes.iter().filter(|node| !node.def.name.contains("AssertGuard")) {
            let is_known =
                |index| node.operator.is_some_and(|operator| operator.is_static_input(index, node.inputs.len()));
            pending.extend(
                (0..node.inputs.len()).filter(|&index| is_known(index)).map(|index| (number, node.inputs[index])),
            );
            if node.control() == Some(Control::While) {
                pending.extend(result(bodies, node.callees[0], 0));
            }
        }
    }
    let callers = callers(bodies);
    let (mut seen, mut found) = (HashSet::new(), HashSet::new());
    let mut steps = 0;
    while let Some((body, mut edge)) = pending.pop().filter(|_| steps < MAX_STEPS) {
        let node = &bodies[body].nodes[edge.node];
        if node.callees.is_empty() && node.control() != Some(Control::IdentityN) {
            edge.output = 0;
        }
        if !seen.insert((body, edge)) {
            continue;
        }
        steps += 1 + node.callees.len() + node.argument.map_or(0, |_| callers[body].len());
        match node.argument {
            Some(argument) if body == 0 => drop(found.insert(argument)),
            Some(argument) => {
                for &(caller, call) in &callers[body] {
                    pending.extend(passed(bodies, caller, &bodies[caller].nodes[call], argument));
                }
            }
            None => {}
        }
        match node.control() {
            Some(Control::While) => pending.extend(passed(bodies, body, node, edge.output)),
            Some(Control::Call | Control::If | Control::Case) => {
                pending.extend(node.callees.iter().filter_map(|&callee| result(bodies, callee, edge.output)));
            }
            Some(Control::IdentityN) => pending.extend(node.inputs.get(edge.output).map(|&input| (body, input))),
            _ if node.operator.is_some_and(|operator| operator.reads_shapes_only) => {}
            _ => pending.extend(node.inputs.iter().map(|&input| (body, input))),
        }
    }
    found
}

fn result(bodies: &[Body], body: usize, index: usize) -> Option<(usize, Edge)> {
    bodies[body].results.get(index).map(|&edge| (body, edge))
}

/// The values that `call`, a node in the body `caller`, may pass as `argument`. For a loop, they include the result of
/// the previous iteration.
fn passed(bodies: &[Body], caller: usize, call: &Node, argument: usize) -> impl Iterator<Item = (usize, Edge)> {
    let selectors = usize::from(matches!(call.control(), Some(Control::If | Control::Case)));
    let carried = (call.control() == Some(Control::While)).then(|| result(bodies, call.callees[1], argument));
    call.inputs.get(selectors + argument).map(|&input| (caller, input)).into_iter().chain(carried.flatten())
}
