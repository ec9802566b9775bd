//! What can be told without tracing: the operators that a model reaches, and the inputs whose values decide a shape.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::model::{Graph, Model, Node};
use crate::program::OperatorUse;

/// A value: the number of the function that it is in, or 0 for the main graph, and its name. Subgraphs share the
/// numbers of their parents, and a function is looked at once for all its callers. Both can only add dependencies.
type Key<'m> = (usize, &'m str);

/// Which values each value is computed from, as opposed to those that only lend it a shape.
pub struct Analysis<'m> {
    model: &'m Model,
    /// Each reachable node, with the number of its function.
    nodes: Vec<(usize, &'m Node)>,
    functions: HashMap<&'m str, usize>,
    producers: HashMap<Key<'m>, Vec<usize>>,
    /// Values handed into or out of a subgraph or function.
    copies: HashMap<Key<'m>, Vec<Key<'m>>>,
    /// Values that tracing has to know.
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

    /// The main graph's names whose elements reach a shape, a branch or a loop's end.
    pub fn deciding_names(&self) -> HashSet<&'m str> {
        self.sources(self.deciding.clone())
    }

    /// `is_data` tells the inputs that are not known when tracing.
    pub fn operators(&self, is_data: impl Fn(&str) -> bool) -> Vec<OperatorUse> {
        let mut by_kind: BTreeMap<&str, Vec<(usize, &Node)>> = BTreeMap::new();
        for &(scope, node) in self.nodes.iter().filter(|(_, node)| self.model.function(node).is_none()) {
            by_kind.entry(&node.kind).or_default().push((scope, node));
        }
        let describe = |(name, uses): (&str, Vec<(usize, &'m Node)>)| {
            let is_refused = |node: &Node| node.operator.is_none_or(|operator| operator.check(node).is_err());
            let refused = uses.iter().find(|(_, node)| is_refused(node));
            let needed = uses
                .iter()
                .filter_map(|&(scope, node)| Some((scope, node.inputs.get(node.operator?.constant_only?)?.as_str())));
            let supported = refused.is_none() && !self.sources(needed.collect()).into_iter().any(&is_data);
            OperatorUse { name: name.to_owned(), supported, location: refused.unwrap_or(&uses[0]).1.name.to_string() }
        };
        by_kind.into_iter().map(describe).collect()
    }

    fn sources(&self, mut pending: Vec<Key<'m>>) -> HashSet<&'m str> {
        let (mut seen, mut expanded) = (HashSet::new(), HashSet::new());
        while let Some(key) = pending.pop() {
            if key.1.is_empty() || !seen.insert(key) {
                continue;
            }
            pending.extend(self.copies.get(&key).into_iter().flatten());
            for &index in self.producers.get(&key).into_iter().flatten().filter(|&&index| expanded.insert(index)) {
                let (scope, node) = self.nodes[index];
                let shape_only = node.operator.and_then(|operator| operator.shape_only);
                let read = node.inputs.iter().enumerate().filter(|(position, _)| Some(*position) != shape_only);
                pending.extend(read.map(|(_, name)| (scope, name.as_str())));
            }
        }
        seen.into_iter().filter(|(scope, _)| *scope == 0).map(|(_, name)| name).collect()
    }

    fn visit(&mut self, index: usize) {
        let (scope, node) = self.nodes[index];
        let fixed = node.operator.map_or(&[][..], |operator| operator.fixed);
        self.deciding.extend(fixed.iter().filter_map(|&at| node.inputs.get(at)).map(|name| (scope, name.as_str())));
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
            // A loop's body gives its condition first, and its results come round again as its inputs.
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
