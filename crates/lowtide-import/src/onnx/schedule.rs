//! Prunes the nodes that no output needs, and sorts the rest topologically.
//!
//! The standard requires sorted graphs, but some converters write unsorted ones.

use std::collections::{BTreeSet, HashMap, HashSet};

use lowtide_error::{Result, ensure};
use lowtide_ir::{Budget, Lease};

use super::model::Graph;

/// Leases the memory for the temporary tables that scheduling and analysing `graph` need.
pub fn lease_tables(graph: &Graph, budget: &Budget) -> Result<Lease> {
    budget.lease(graph.nodes.iter().map(|node| 160 + 48 * (node.inputs.len() + node.outputs.len())).sum())
}

/// Prunes and sorts `graph`, and records the names that it captures. The file's order is kept where it is valid. A
/// value that is among the inputs is not computed, even if a node produces it.
pub fn schedule(graph: &mut Graph) -> Result<()> {
    let inputs: HashSet<&str> = graph.inputs.iter().map(|input| input.name.as_str()).collect();
    let mut producers = HashMap::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty() && !inputs.contains(name.as_str())) {
            let is_first = producers.insert(name.as_str(), index).is_none();
            ensure!(is_first, Model, "{node} gives `{}`, which is already defined", name.escape_debug());
        }
    }

    let (mut needed, mut used) = (vec![false; graph.nodes.len()], HashSet::new());
    let mut captures = BTreeSet::new();
    let mut pending: Vec<&str> = graph.outputs.iter().map(|output| output.name.as_str()).collect();
    while let Some(name) = pending.pop() {
        match producers.get(name) {
            Some(&index) => {
                used.insert(name);
                if !std::mem::replace(&mut needed[index], true) {
                    pending.extend(graph.nodes[index].uses());
                }
            }
            None if inputs.contains(name) || graph.initializers.contains_key(name) => {}
            None => captures.extend([name]),
        }
    }

    let order = order(graph, &producers, &needed)?;
    let unused = |index: usize| graph.nodes[index].outputs.iter().map(|name| !used.contains(name.as_str())).collect();
    let order: Vec<(usize, Vec<bool>)> = order.into_iter().map(|index| (index, unused(index))).collect();
    graph.captures = captures.into_iter().map(str::to_owned).collect();
    let mut nodes: Vec<_> = graph.nodes.drain(..).map(Some).collect();
    for (index, unused) in order {
        let Some(mut node) = nodes[index].take() else { continue };
        node.outputs.iter_mut().zip(unused).filter(|(_, unused)| *unused).for_each(|(name, _)| name.clear());
        graph.nodes.push(node);
    }
    graph.nodes.shrink_to_fit();
    Ok(())
}

/// Sorts the needed nodes by a depth-first search. It uses an explicit stack, because a chain of nodes can be any
/// length.
fn order(graph: &Graph, producers: &HashMap<&str, usize>, needed: &[bool]) -> Result<Vec<usize>> {
    let (mut entered, mut placed) = (vec![false; needed.len()], vec![false; needed.len()]);
    let mut order = Vec::new();
    let mut stack: Vec<(usize, bool)> = (0..needed.len()).rev().filter(|&i| needed[i]).map(|i| (i, false)).collect();
    while let Some((index, is_ready)) = stack.pop() {
        let node = &graph.nodes[index];
        if is_ready {
            placed[index] = true;
            order.push(index);
        } else if !placed[index] {
            ensure!(!entered[index], Model, "{node} depends on its own result. Export the model again");
            entered[index] = true;
            stack.push((index, true));
            stack.extend(node.uses().filter_map(|name| producers.get(name)).map(|&producer| (producer, false)));
        }
    }
    Ok(order)
}
