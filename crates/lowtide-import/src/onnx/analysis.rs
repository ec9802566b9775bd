//! Static analysis of an ONNX model: which operators it reaches, and which inputs decide a shape.
//!
//! Both are needed before any input is known. The analysis records which values each value is computed from, and then
//! walks that graph backwards from the operands that tracing has to know.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::model::{Graph, Model, Node};
use super::ops;
use crate::program::OperatorUse;

/// Identifies a value by the number of its function (0 for the main graph) and its name.
///
/// A subgraph shares its parent's number, and a function is analysed once for all its callers. Both shortcuts can add
/// false dependencies, but never lose a real one.
type Key<'m> = (usize, &'m str);

/// The data flow of a model. An operand that only lends its shape, as for `Shape`, does not count as a dependency.
pub struct Analysis<'m> {
    model: &'m Model,
    /// Each reachable node, with the number of its function.
    nodes: Vec<(usize, &'m Node)>,
    functions: HashMap<&'m str, usize>,
    producers: HashMap<Key<'m>, Vec<usize>>,
    /// For each value that is passed into or out of a subgraph or function, the values that it may be a copy of.
    copies: HashMap<Key<'m>, Vec<Key<'m>>>,
    /// The values that must be known while tracing.
    deciding: Vec<Key<'m>>,
}

impl<'m> Analysis<'m> {
    pub fn new(model: &'m Model) -> Self {
        let mut analysis = Self {
            model,
            nodes: model.graph.nodes.iter().map(|node| (0, node)).collect(),
            functions: HashMap::new(),
            producers: HashMap::new(),
            copies: HashMap::new(),
            deciding: Vec::new(),
        };
        let mut index = 0;
        while index < analysis.nodes.len() {
            analysis.visit(index);
            index += 1;
        }
        analysis
    }

    /// The names in the main graph whose elements affect a shape, a branch or the length of a loop.
    pub fn deciding_names(&self) -> HashSet<&'m str> {
        self.sources(self.deciding.clone())
    }

    /// Lists the operators that the model uses. `is_data` says whether an input's values are unknown while tracing.
    pub fn operators(&self, is_data: impl Fn(&str) -> bool) -> Vec<OperatorUse> {
        let mut by_kind: BTreeMap<&str, Vec<(usize, &Node)>> = BTreeMap::new();
        for &(scope, node) in self.nodes.iter().filter(|(_, node)| self.model.function(node).is_none()) {
            by_kind.entry(&node.kind).or_default().push((scope, node));
        }
        let describe = |(name, uses): (&str, Vec<(usize, &'m Node)>)| {
            let is_refused = |node: &Node| ops::entry(node).is_none_or(|operator| operator.check(node).is_err());
            let refused = uses.iter().find(|(_, node)| is_refused(node));
            let needed = uses.iter().filter_map(|&(scope, node)| {
                Some((scope, node.inputs.get(ops::entry(node)?.constant_only?)?.as_str()))
            });
            let supported = refused.is_none() && !self.sources(needed.collect()).into_iter().any(&is_data);
            OperatorUse { name: name.to_owned(), supported, location: refused.unwrap_or(&uses[0]).1.name.to_string() }
        };
        by_kind.into_iter().map(describe).collect()
    }

    /// The names in the main graph that the `pending` values are computed from.
    fn sources(&self, mut pending: Vec<Key<'m>>) -> HashSet<&'m str> {
        let (mut seen, mut expanded) = (HashSet::new(), HashSet::new());
        while let Some(key) = pending.pop() {
            if key.1.is_empty() || !seen.insert(key) {
                continue;
            }
            pending.extend(self.copies.get(&key).into_iter().flatten());
            for &index in self.producers.get(&key).into_iter().flatten().filter(|&&index| expanded.insert(index)) {
                let (scope, node) = self.nodes[index];
                let shape_only = ops::entry(node).and_then(|operator| operator.shape_only);
                let read = node.inputs.iter().enumerate().filter(|(position, _)| Some(*position) != shape_only);
                pending.extend(read.map(|(_, name)| (scope, name.as_str())));
            }
        }
        seen.into_iter().filter(|(scope, _)| *scope == 0).map(|(_, name)| name).collect()
    }

    fn visit(&mut self, index: usize) {
        let (scope, node) = self.nodes[index];
        let static_inputs = ops::entry(node).map_or(&[][..], |operator| operator.static_inputs);
        self.deciding
            .extend(static_inputs.iter().filter_map(|&at| node.inputs.get(at)).map(|name| (scope, name.as_str())));
        if let Some(function) = self.model.function(node) {
            let next = self.functions.len() + 1;
            let inner = *self.functions.entry(&node.kind).or_insert(next);
            if inner == next {
                self.nodes.extend(function.body.nodes.iter().map(|node| (inner, node)));
            }
            return self.connect(scope, node, inner, &function.body, 0);
        }
        if node.subgraphs().next().is_none() {
            let outputs = node.outputs.iter();
            return outputs.for_each(|name| self.producers.entry((scope, name)).or_default().push(index));
        }
        for body in node.subgraphs() {
            self.nodes.extend(body.nodes.iter().map(|node| (scope, node)));
            // A loop's body returns its condition first. Its other results are its inputs in the next iteration.
            let is_loop = node.kind == "Loop";
            self.connect(scope, node, scope, body, usize::from(is_loop));
            self.deciding.extend(body.outputs.first().filter(|_| is_loop).map(|output| (scope, output.name.as_str())));
            if node.kind != "SequenceMap" {
                for (input, output) in body.inputs.iter().skip(usize::from(is_loop)).zip(&body.outputs) {
                    self.copies.entry((scope, &input.name)).or_default().push((scope, &output.name));
                }
            }
        }
    }

    fn connect(&mut self, outer: usize, node: &'m Node, inner: usize, body: &'m Graph, skipped_outputs: usize) {
        for (parameter, argument) in body.inputs.iter().zip(&node.inputs) {
            self.copies.entry((inner, &parameter.name)).or_default().push((outer, argument));
        }
        for (name, result) in node.outputs.iter().zip(body.outputs.iter().skip(skipped_outputs)) {
            self.copies.entry((outer, name)).or_default().push((inner, &result.name));
        }
    }
}
