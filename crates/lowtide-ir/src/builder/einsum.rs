//! Einstein summation (`einsum`), expressed as permutes, reductions and batched matrix products.

use lowtide_error::{Result, bail, ensure};

use super::Builder;
use crate::graph::NodeId;
use crate::op::{ReduceOp, Span};
use crate::types::MAX_RANK;

/// The name of an axis. It is a letter's ASCII code, or, for an axis that the ellipsis covers, its position counted
/// from the ellipsis's end. Positions are below [`MAX_RANK`], so they cannot collide with letters.
type Label = u8;

/// A tensor and the labels of its axes, which are all different.
struct Term {
    tensor: NodeId,
    labels: Vec<Label>,
}

impl Builder {
    /// Adds NumPy's `einsum`. Operands are contracted from left to right, and axes of size 1 broadcast.
    pub fn einsum(&mut self, equation: &str, operands: &[NodeId]) -> Result<NodeId> {
        const MAX_OPERANDS: usize = 64;
        ensure!((1..=MAX_OPERANDS).contains(&operands.len()), Input, "einsum takes 1 to {MAX_OPERANDS} operands");
        self.budget().spend(equation.len() + 256 * operands.len())?;
        self.common_dtype("einsum", operands)?;
        let ranks: Vec<usize> = operands.iter().map(|&operand| self.rank(operand)).collect();
        let (inputs, output) = parse(equation, &ranks).map_err(|error| error.at(format_args!("`{equation}`")))?;
        let mut result = self.diagonals(operands[0], &inputs[0])?;
        for next in 1..operands.len() {
            let term = self.diagonals(operands[next], &inputs[next])?;
            result = self.contract(result, term, &[&output[..], &inputs[next + 1..].concat()].concat())?;
        }
        let result = self.sum_except(result, &output)?;
        self.arrange(&result, &output)
    }

    /// Takes the diagonal wherever two axes share a label, so that every label appears once.
    fn diagonals(&mut self, tensor: NodeId, labels: &[Label]) -> Result<Term> {
        let mut pairs = (0..labels.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
        let Some((first, second)) = pairs.find(|&(first, second)| labels[first] == labels[second]) else {
            return Ok(Term { tensor, labels: labels.to_vec() });
        };
        let size = self.shape(tensor)[first];
        ensure!(size == self.shape(tensor)[second], Input, "einsum takes a diagonal of {}", self.ty(tensor));
        let others: Vec<usize> = (0..labels.len()).filter(|&axis| axis != first && axis != second).collect();
        let shape: Vec<usize> = others.iter().map(|&axis| self.shape(tensor)[axis]).chain([size * size]).collect();
        let square = self.permute(tensor, &[&others[..], &[first, second]].concat())?;
        let flat = self.reshape(square, &shape)?;
        let diagonal = self.slice(flat, others.len(), Span { start: 0, len: size, step: size as isize + 1 })?;
        let labels: Vec<Label> = others.iter().chain([&first]).map(|&axis| labels[axis]).collect();
        self.diagonals(diagonal, &labels)
    }

    /// Multiplies two terms, and sums over every label that is not in `kept`.
    fn contract(&mut self, left: Term, right: Term, kept: &[Label]) -> Result<Term> {
        let (left, right) = (self.without_broadcast_axes(&left, &right)?, self.without_broadcast_axes(&right, &left)?);
        let left = self.sum_except(left, &[kept, &right.labels].concat())?;
        let right = self.sum_except(right, &[kept, &left.labels].concat())?;
        let (shared, rows): (Vec<Label>, Vec<Label>) = left.labels.iter().partition(|l| right.labels.contains(l));
        let columns: Vec<Label> = right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let (batch, depth): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| kept.contains(label));
        ensure!(
            self.sizes(&left, &shared) == self.sizes(&right, &shared),
            Input,
            "einsum cannot combine {} and {}: axes with one letter differ in size",
            self.ty(left.tensor),
            self.ty(right.tensor)
        );
        let shape = [self.sizes(&left, &batch), self.sizes(&left, &rows), self.sizes(&right, &columns)].concat();
        let (a, b) = (self.matrices(&left, &batch, &rows, &depth)?, self.matrices(&right, &batch, &depth, &columns)?);
        let product = if depth.is_empty() { self.mul(a, b)? } else { self.matmul(a, b)? };
        Ok(Term { tensor: self.reshape(product, &shape)?, labels: [batch, rows, columns].concat() })
    }

    /// Drops each axis of size 1 whose label has a different size in `other`, since such an axis only broadcasts.
    fn without_broadcast_axes(&mut self, term: &Term, other: &Term) -> Result<Term> {
        let stretches = |&axis: &usize| {
            self.shape(term.tensor)[axis] == 1 && self.sizes(other, &[term.labels[axis]]).iter().any(|&size| size != 1)
        };
        let (dropped, kept): (Vec<usize>, Vec<usize>) = (0..term.labels.len()).partition(stretches);
        let labels = kept.iter().map(|&axis| term.labels[axis]).collect();
        Ok(Term { tensor: self.squeeze(term.tensor, &dropped)?, labels })
    }

    fn sum_except(&mut self, mut term: Term, kept: &[Label]) -> Result<Term> {
        let summed: Vec<usize> = (0..term.labels.len()).filter(|&axis| !kept.contains(&term.labels[axis])).collect();
        term.labels.retain(|label| kept.contains(label));
        Ok(Term { tensor: self.reduce(ReduceOp::Sum, term.tensor, &summed, false)?, ..term })
    }

    fn matrices(&mut self, term: &Term, batch: &[Label], rows: &[Label], columns: &[Label]) -> Result<NodeId> {
        let mut shape = self.sizes(term, batch);
        shape.extend([rows, columns].map(|labels| self.sizes(term, labels).iter().product::<usize>()));
        let arranged = self.arrange(term, &[batch, rows, columns].concat())?;
        self.reshape(arranged, &shape)
    }

    fn arrange(&mut self, term: &Term, labels: &[Label]) -> Result<NodeId> {
        self.permute(term.tensor, &term.axes(labels).collect::<Vec<_>>())
    }

    fn sizes(&self, term: &Term, labels: &[Label]) -> Vec<usize> {
        term.axes(labels).map(|axis| self.shape(term.tensor)[axis]).collect()
    }
}

impl Term {
    fn axes(&self, labels: &[Label]) -> impl Iterator<Item = usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label))
    }
}

/// Parses an equation into the labels of each operand and the labels of the result.
fn parse(equation: &str, ranks: &[usize]) -> Result<(Vec<Vec<Label>>, Vec<Label>)> {
    let equation: String = equation.split_whitespace().collect();
    let (terms, result) = equation.split_once("->").map_or((&equation[..], None), |(terms, rest)| (terms, Some(rest)));
    ensure!(terms.split(',').count() == ranks.len(), Input, "the equation does not have {} operands", ranks.len());
    let mut inputs = Vec::new();
    for (term, &rank) in terms.split(',').zip(ranks) {
        let labels = labels(term, (rank + "...".len()).saturating_sub(term.len()))?;
        ensure!(labels.len() == rank, Input, "`{term}` does not suit a tensor with {rank} axes");
        inputs.push(labels);
    }
    let uses = |label: Label| inputs.iter().flatten().filter(|&&other| other == label).count();
    let hidden = (0..MAX_RANK as Label).take_while(|&label| uses(label) > 0).count();
    let output = match result {
        Some(result) => labels(result, hidden)?,
        None => (0..hidden as Label).rev().chain((b'A'..=b'z').filter(|&letter| uses(letter) == 1)).collect(),
    };
    for (position, label) in output.iter().enumerate() {
        if uses(*label) == 0 || output[..position].contains(label) {
            bail!(Input, "the result's `{}` is repeated, or is in no operand", *label as char);
        }
    }
    Ok((inputs, output))
}

fn labels(term: &str, hidden: usize) -> Result<Vec<Label>> {
    let (before, hidden, after) = term.split_once("...").map_or((term, 0, ""), |(left, right)| (left, hidden, right));
    ensure!(before.bytes().chain(after.bytes()).all(|c| c.is_ascii_alphabetic()), Input, "`{term}` is not letters");
    Ok(before.bytes().chain((0..hidden as Label).rev()).chain(after.bytes()).collect())
}
