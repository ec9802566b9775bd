//! Recurrent layers (RNN, GRU and LSTM), unrolled into one set of nodes for each time step.
//!
//! The input projection does not depend on the state, so one matrix product computes it for all steps.

use lowtide_error::{Result, bail, ensure};

use super::Builder;
use crate::graph::NodeId;
use crate::op::{BinaryOp, Span, UnaryOp};
use crate::types::DType;

/// A kind of recurrent cell. The numbers give each gate's position among the stacked blocks of weight rows, on which
/// frameworks differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    /// An Elman cell, which has no gates.
    Plain,
    /// A gated recurrent unit. With `reset_after`, the reset gate scales the state after its projection, and otherwise
    /// before.
    Gru { reset: usize, update: usize, reset_after: bool },
    /// A long short-term memory cell. With `coupled`, the forget gate is one minus the input gate.
    Lstm { input: usize, forget: usize, candidate: usize, output: usize, coupled: bool },
}

impl Cell {
    /// A GRU with PyTorch's order of gates.
    pub const TORCH_GRU: Self = Self::Gru { reset: 0, update: 1, reset_after: true };
    /// An LSTM with PyTorch's order of gates.
    pub const TORCH_LSTM: Self = Self::Lstm { input: 0, forget: 1, candidate: 2, output: 3, coupled: false };

    /// Returns the number of blocks of rows in the cell's weights.
    pub fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }
}

/// The places where a cell applies an activation function. A plain cell has only `Candidate`, and only an LSTM has
/// `Memory`, which is its cell state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activated {
    Gate,
    Candidate,
    Memory,
}

/// Adds the activation function for one place in a cell.
pub type Activate<'a> = &'a dyn Fn(&mut Builder, Activated, NodeId) -> Result<NodeId>;

/// The weights and options of one direction of one recurrent layer. In the shapes below, `size` is the number of hidden
/// units.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    pub cell: Cell,
    /// The input projection, of shape `[gates * size, input features]`.
    pub input_weights: NodeId,
    /// The recurrent projection, of shape `[gates * size, state features]`.
    pub state_weights: NodeId,
    /// The biases of the input projection and the recurrent projection, each of shape `[gates * size]`.
    pub biases: Option<[NodeId; 2]>,
    /// An LSTM's peephole weights for the input, forget and output gates, each of shape `[size]`.
    pub peepholes: Option<[NodeId; 3]>,
    /// An LSTM's projection of its hidden state, of shape `[state features, size]`.
    pub projection: Option<NodeId>,
    /// The length of each sequence, as integers of shape `[batch]`. Past its length, a sequence's state stays unchanged
    /// and its outputs are zero.
    pub lengths: Option<NodeId>,
    /// Whether the layer runs from the last step to the first.
    pub reverse: bool,
    pub activate: Activate<'a>,
}

impl Recurrence<'_> {
    /// Describes a forward layer with sigmoid gates, tanh elsewhere, and none of the optional parts.
    pub fn new(cell: Cell, input_weights: NodeId, state_weights: NodeId) -> Self {
        Self {
            cell,
            input_weights,
            state_weights,
            biases: None,
            peepholes: None,
            projection: None,
            lengths: None,
            reverse: false,
            activate: &|builder, place, x| {
                builder.unary(if place == Activated::Gate { UnaryOp::Sigmoid } else { UnaryOp::Tanh }, x)
            },
        }
    }
}

/// The state between two steps. Each tensor has shape `[batch, features]`. Only an LSTM has `memory` (its cell state),
/// which starts as zeros if it is not given.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentState {
    pub hidden: NodeId,
    pub memory: Option<NodeId>,
}

impl Builder {
    /// Runs `layer` over `x [steps, batch, features]`. It returns the hidden states of all steps, stacked, and the
    /// final state.
    pub fn recurrent(
        &mut self,
        layer: &Recurrence,
        x: NodeId,
        mut state: RecurrentState,
    ) -> Result<(NodeId, RecurrentState)> {
        const MAX_STEPS: usize = 1 << 15;
        let (&[steps, batch, _], &[rows, features]) = (self.shape(x), self.shape(layer.state_weights)) else {
            bail!(Input, "a recurrent layer expects steps, a batch and features, but was given {}", self.ty(x));
        };
        ensure!(steps <= MAX_STEPS, Unsupported, "a recurrent layer runs {steps} steps; the limit is {MAX_STEPS}");
        let size = rows / layer.cell.gates();
        ensure!(
            rows == size * layer.cell.gates() && self.shape(layer.input_weights).first() == Some(&rows),
            Model,
            "weights of type {} and {} do not suit a recurrent layer",
            self.ty(layer.input_weights),
            self.ty(layer.state_weights)
        );
        if matches!(layer.cell, Cell::Lstm { .. }) && state.memory.is_none() {
            state.memory = Some(self.full(self.dtype(x), &[batch, size], 0.0)?);
        }
        ensure!(
            self.shape(state.hidden) == [batch, features]
                && state.memory.is_none_or(|m| self.shape(m) == [batch, size]),
            Input,
            "the initial state does not have shape {batch}x{features}"
        );
        let projected = self.project_inputs(layer, x)?;
        let mut outputs = Vec::new();
        for count in 0..steps {
            let step = if layer.reverse { steps - 1 - count } else { count };
            let input = self.slice(projected, 0, Span::new(step, 1))?;
            let input = self.reshape(input, &[batch, rows])?;
            let next = self.time_step(layer, input, state, size)?;
            let output;
            (output, state) = match layer.lengths {
                Some(lengths) => self.mask_ended_sequences(lengths, step, state, next)?,
                None => (next.hidden, next),
            };
            outputs.push(output);
        }
        if layer.reverse {
            outputs.reverse();
        }
        let all =
            if steps == 0 { self.full(self.dtype(x), &[0, batch, features], 0.0) } else { self.stack(&outputs, 0) };
        Ok((all?, state))
    }

    /// Projects the inputs of all steps. The recurrent bias is added here too, once for all steps, unless a reset gate
    /// has to scale it.
    fn project_inputs(&mut self, layer: &Recurrence, x: NodeId) -> Result<NodeId> {
        let projected = self.times_transposed(x, layer.input_weights)?;
        let bias = match (layer.biases, layer.cell) {
            (None, _) => return Ok(projected),
            (Some([bias, _]), Cell::Gru { reset_after: true, .. }) => bias,
            (Some([first, second]), _) => self.add(first, second)?,
        };
        self.add(projected, bias)
    }

    /// Computes one time step from its projected input and the previous state.
    fn time_step(
        &mut self,
        layer: &Recurrence,
        input: NodeId,
        state: RecurrentState,
        size: usize,
    ) -> Result<RecurrentState> {
        let gate = |builder: &mut Self, all: NodeId, index: usize| builder.slice(all, 1, Span::new(index * size, size));
        let activate = layer.activate;
        let Cell::Gru { reset, update, reset_after } = layer.cell else {
            let from_hidden = self.times_transposed(state.hidden, layer.state_weights)?;
            let sums = self.add(from_hidden, input)?;
            let (Cell::Lstm { input, forget, candidate, output, coupled }, Some(memory)) = (layer.cell, state.memory)
            else {
                return Ok(RecurrentState { hidden: activate(self, Activated::Candidate, sums)?, memory: None });
            };
            let compute_gate = |builder: &mut Self, index: usize, peephole: usize, memory: NodeId| {
                let mut sum = gate(builder, sums, index)?;
                if let Some(peepholes) = layer.peepholes {
                    let peephole_term = builder.mul(memory, peepholes[peephole])?;
                    sum = builder.add(sum, peephole_term)?;
                }
                activate(builder, Activated::Gate, sum)
            };
            let input_gate = compute_gate(self, input, 0, memory)?;
            let forget_gate =
                if coupled { self.complement(input_gate)? } else { compute_gate(self, forget, 1, memory)? };
            let candidate = gate(self, sums, candidate)?;
            let candidate = activate(self, Activated::Candidate, candidate)?;
            let memory = self.blend([forget_gate, memory], [input_gate, candidate])?;
            let (output_gate, activated_memory) =
                (compute_gate(self, output, 2, memory)?, activate(self, Activated::Memory, memory)?);
            let hidden = self.mul(output_gate, activated_memory)?;
            let hidden = layer.projection.map_or(Ok(hidden), |weights| self.times_transposed(hidden, weights))?;
            return Ok(RecurrentState { hidden, memory: Some(memory) });
        };
        let early = self.slice(layer.state_weights, 0, Span::new(0, if reset_after { 3 * size } else { 2 * size }))?;
        let mut from_hidden = self.times_transposed(state.hidden, early)?;
        if let (Some([_, bias]), true) = (layer.biases, reset_after) {
            from_hidden = self.add(from_hidden, bias)?;
        }
        let mut compute_gate = |index: usize| {
            let (from_input, from_state) = (gate(self, input, index)?, gate(self, from_hidden, index)?);
            let sum = self.add(from_input, from_state)?;
            activate(self, Activated::Gate, sum)
        };
        let (reset, update_gate) = (compute_gate(reset)?, compute_gate(update)?);
        let from_state = if reset_after {
            let projected = gate(self, from_hidden, 2)?;
            self.mul(reset, projected)?
        } else {
            let late = self.slice(layer.state_weights, 0, Span::new(2 * size, size))?;
            let scaled = self.mul(reset, state.hidden)?;
            self.times_transposed(scaled, late)?
        };
        let from_input = gate(self, input, 2)?;
        let candidate = self.add(from_input, from_state)?;
        let (candidate, input_gate) = (activate(self, Activated::Candidate, candidate)?, self.complement(update_gate)?);
        Ok(RecurrentState { hidden: self.blend([update_gate, state.hidden], [input_gate, candidate])?, memory: None })
    }

    /// Returns a step's output and state, leaving alone the sequences that ended before this step.
    fn mask_ended_sequences(
        &mut self,
        lengths: NodeId,
        step: usize,
        old: RecurrentState,
        new: RecurrentState,
    ) -> Result<(NodeId, RecurrentState)> {
        let lengths = self.reshape(lengths, &[self.shape(old.hidden)[0], 1])?;
        let lengths = self.cast(lengths, DType::I64)?;
        let ended = self.binary(BinaryOp::LessEqual, lengths, step as i64)?;
        let zero = self.scalar(self.dtype(new.hidden), 0.0);
        let hidden = self.select(ended, old.hidden, new.hidden)?;
        let memory = old.memory.zip(new.memory).map(|(old, new)| self.select(ended, old, new)).transpose()?;
        Ok((self.select(ended, zero, new.hidden)?, RecurrentState { hidden, memory }))
    }

    fn times_transposed(&mut self, x: NodeId, weights: NodeId) -> Result<NodeId> {
        let weights = self.permute(weights, &[1, 0])?;
        self.matmul(x, weights)
    }

    fn complement(&mut self, gate: NodeId) -> Result<NodeId> {
        let one = self.scalar(self.dtype(gate), 1.0);
        self.sub(one, gate)
    }

    /// Computes `a * b + c * d`.
    fn blend(&mut self, [a, b]: [NodeId; 2], [c, d]: [NodeId; 2]) -> Result<NodeId> {
        let (first, second) = (self.mul(a, b)?, self.mul(c, d)?);
        self.add(first, second)
    }
}
