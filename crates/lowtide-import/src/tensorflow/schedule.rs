//! Sorts a body's nodes topologically, and recovers the loops that TensorFlow 1 and frozen graphs express as cycles.
//!
//! TensorFlow calls such a loop a frame. Values come in through `Enter`, pass from one iteration to the next through
//! `NextIteration` and `Merge`, and leave through `Exit`. The first pass here assigns each node to a frame. The second
//! sorts again, with each loop as a single step of the frame around it.

use std::collections::HashMap;

use lowtide_error::{Result, ensure, error};

use super::body::{Edge, Frame, MAX_NESTING, Node, Step};
use super::ops::Control;

/// Returns the frames of a body, the outermost first.
pub(super) fn schedule(nodes: &[Node], results: &[Edge]) -> Result<Vec<Frame>> {
    let earlier = |node: &Node| {
        let all = node.inputs.iter().map(|edge| edge.node).chain(node.after.iter().copied());
        all.filter(|&other| nodes[other].control() != Some(Control::NextIteration)).collect()
    };
    let needs: Vec<Vec<usize>> = nodes.iter().map(earlier).collect();
    let roots = || results.iter().map(|edge| edge.node);
    let (mut frames, mut named) = (vec![Frame::default()], HashMap::new());
    // For each node, the frame that it runs in and the frame where its value is visible. They differ for `Enter` and
    // `Exit`.
    let (mut runs_in, mut seen_in) = (vec![0; nodes.len()], vec![0; nodes.len()]);
    for position in topological_order(&needs, roots())? {
        let seen = needs[position].iter().map(|&other| seen_in[other]);
        let frame = seen.max_by_key(|&frame: &usize| frames[frame].depth).unwrap_or(0);
        let def = &nodes[position].def;
        (runs_in[position], seen_in[position]) = (frame, frame);
        match nodes[position].control() {
            Some(Control::Enter) => {
                let depth = frames[frame].depth + 1;
                ensure!(depth <= MAX_NESTING, Unsupported, "{def}: loops nest deeper than the limit of {MAX_NESTING}");
                let name = def.text("frame_name").map_err(|error| error.at(def))?;
                let inner = *named.entry((frame, name)).or_insert_with(|| {
                    frames.push(Frame { parent: frame, depth, ..Frame::default() });
                    frames.len() - 1
                });
                seen_in[position] = inner;
                if !def.flag("is_constant")? {
                    frames[inner].initial.push(position);
                }
            }
            Some(Control::Exit) => {
                ensure!(frame != 0, Model, "{def} leaves a loop, but is in none");
                seen_in[position] = frames[frame].parent;
                frames[frame].exits.push(position);
            }
            Some(Control::NextIteration) => frames[frame].carried.push(position),
            _ => {}
        }
    }
    if let Some(inside) = roots().find(|&node| seen_in[node] != 0) {
        return Err(error!(Input, "{} lies inside a loop, so it cannot be an output", nodes[inside].def));
    }

    // A loop is one step of the frame around it, and is numbered after the nodes. It depends on everything that its
    // nodes depend on.
    let loop_step = |frame: usize| nodes.len() + frame - 1;
    let mut step_needs = vec![Vec::new(); loop_step(frames.len())];
    for (position, needs) in needs.iter().enumerate() {
        for &other in needs {
            let is_exit = nodes[other].control() == Some(Control::Exit);
            let (needed, home) =
                if is_exit { (loop_step(runs_in[other]), seen_in[other]) } else { (other, runs_in[other]) };
            let (mut step, mut frame) = (position, runs_in[position]);
            while frame != home {
                ensure!(frame != 0, Model, "{} takes a value from inside another loop", nodes[position].def);
                (step, frame) = (loop_step(frame), frames[frame].parent);
            }
            step_needs[step].push(needed);
        }
    }
    for step in topological_order(&step_needs, roots())? {
        let (frame, step) = match step.checked_sub(nodes.len()) {
            Some(inner) => (frames[inner + 1].parent, Step::Loop(inner + 1)),
            None => (runs_in[step], Step::Node(step)),
        };
        frames[frame].steps.push(step);
    }
    Ok(frames)
}

/// Orders all items so that each comes after those that it `needs`. Searching depth first from `roots` makes the order
/// independent of the file's.
fn topological_order(needs: &[Vec<usize>], roots: impl Iterator<Item = usize>) -> Result<Vec<usize>> {
    let (mut order, mut path) = (Vec::with_capacity(needs.len()), Vec::new());
    let (mut entered, mut done) = (vec![false; needs.len()], vec![false; needs.len()]);
    for root in roots.chain(0..needs.len()) {
        if !std::mem::replace(&mut entered[root], true) {
            path.push((root, needs[root].iter()));
        }
        while let Some((item, rest)) = path.last_mut() {
            if let Some(&next) = rest.find(|&&next| !done[next]) {
                ensure!(!entered[next], Model, "the graph has a cycle that is not a loop. The file is damaged");
                entered[next] = true;
                path.push((next, needs[next].iter()));
            } else {
                done[*item] = true;
                order.push(*item);
                path.pop();
            }
        }
    }
    Ok(order)
}
