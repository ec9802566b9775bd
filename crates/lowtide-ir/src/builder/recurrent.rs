//! Recurrent layers, unrolled. One matrix product projects the inputs of all steps.

use lowtide_error::{Result, bail, ensure};

use crate::{BinaryOp, Builder, DType, NodeId, Span, UnaryOp};

/// A kind of cell, and where each gate lies among the stacked rows of its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Plain,
    /// With `reset_after`, the reset gate scales the projected state, and otherwise the state itself.
    Gru {
        reset: usize,
        update: usize,
        reset_after: bool,
    },
    /// With `coupled`, the forget gate is one minus the input gate.
    Lstm {
        input: usize,
        forget: usize,
        candidate: usize,
        output: usize,
        coupled: bool,
    },
}

impl Cell {
    pub const TORCH_GRU: Self = Self::Gru { reset: 0, update: 1, reset_after: true };
    pub const TORCH_LSTM: Self = Self::Lstm { input: 0, forget: 1, candidate: 2, output: 3, coupled: false };

    pub fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }
}

/// The places where a cell applies a function. A plain cell has only `Candidate`, and only an LSTM has `Memory`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activated {
    Gate,
    Candidate,
    Memory,
}

pub type Activate<'a> = &'a dyn Fn(&mut Builder, Activated, NodeId) -> Result<NodeId>;

/// One direction of one layer.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    pub cell: Cell,
    /// `[gates * size, input features]`.
    pub input_weights: NodeId,
    /// `[gates * size, state features]`.
    pub state_weights: NodeId,
    /// `[gates * size]` each, for the input and for the state.
    pub biases: Option<[NodeId; 2]>,
    /// An LSTM's `[size]` each, for the input, forget and output gates.
    pub peepholes: Option<[NodeId; 3]>,
    /// An LSTM's `[state features, size]`.
    pub projection: Option<NodeId>,
    /// `[batch]` integers. Past its length, a sequence keeps its state and gives zeros.
    pub lengths: Option<NodeId>,
    pub reverse: bool,
    pub activate: Activate<'a>,
}

impl Recurrence<'_> {
    /// Forwards, with sigmoid gates, tanh elsewhere, and nothing optional.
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

/// `[batch, features]` each. Only an LSTM has a memory, which starts as zeros if it is not given.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentState {
    pub hidden: NodeId,
    pub memory: Option<NodeId>,
}

impl Builder {
    /// Runs `layer` over `x [steps, batch, features]`. Gives every step's hidden state, stacked, and the last state.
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
            let next = self.recur(layer, input, state, size)?;
            let output;
            (output, state) = match layer.lengths {
                Some(lengths) => self.unless_ended(lengths, step, state, next)?,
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

    /// The state's bias is added here too, once for all steps, unless a reset gate scales it.
    fn project_inputs(&mut self, layer: &Recurrence, x: NodeId) -> Result<NodeId> {
        let projected = self.times_transposed(x, layer.input_weights)?;
        let bias = match (layer.biases, layer.cell) {
            (None, _) => return Ok(projected),
            (Some([bias, _]), Cell::Gru { reset_after: true, .. }) => bias,
            (Some([first, second]), _) => self.add(first, second)?,
        };
        self.add(projected, bias)
    }

    fn recur(
        &mut self,
        layer: &Recurrence,
        input: NodeId,
        state: RecurrentState,
        size: usize,
    ) -> Result<RecurrentState> {
        let gate = |builder: &mut Self, all: NodeId, index: usize| builder.slice(all, 1, Span::new(index * size, size));
        let activate = layer.activate;
        let Cell::Gru { reset, update, reset_after } = layer.cell else {
            let recurred = self.times_transposed(state.hidden, layer.state_weights)?;
            let sums = self.add(recurred, input)?;
            let (Cell::Lstm { input, forget, candidate, output, coupled }, Some(memory)) = (layer.cell, state.memory)
            else {
                return Ok(RecurrentState { hidden: activate(self, Activated::Candidate, sums)?, memory: None });
            };
            let open = |builder: &mut Self, index: usize, peephole: usize, memory: NodeId| {
                let mut sum = gate(builder, sums, index)?;
                if let Some(peepholes) = layer.peepholes {
                    let seen = builder.mul(memory, peepholes[peephole])?;
                    sum = builder.add(sum, seen)?;
                }
                activate(builder, Activated::Gate, sum)
            };
            let admit = open(self, input, 0, memory)?;
            let keep = if coupled { self.complement(admit)? } else { open(self, forget, 1, memory)? };
            let candidate = gate(self, sums, candidate)?;
            let candidate = activate(self, Activated::Candidate, candidate)?;
            let memory = self.blend([keep, memory], [admit, candidate])?;
            let (show, shown) = (open(self, output, 2, memory)?, activate(self, Activated::Memory, memory)?);
            let hidden = self.mul(show, shown)?;
            let hidden = layer.projection.map_or(Ok(hidden), |weights| self.times_transposed(hidden, weights))?;
            return Ok(RecurrentState { hidden, memory: Some(memory) });
        };
        let early = self.slice(layer.state_weights, 0, Span::new(0, if reset_after { 3 * size } else { 2 * size }))?;
        let mut recurred = self.times_transposed(state.hidden, early)?;
        if let (Some([_, bias]), true) = (layer.biases, reset_after) {
            recurred = self.add(recurred, bias)?;
        }
        let mut open = |index: usize| {
            let (from_input, from_state) = (gate(self, input, index)?, gate(self, recurred, index)?);
            let sum = self.add(from_input, from_state)?;
            activate(self, Activated::Gate, sum)
        };
        let (reset, keep) = (open(reset)?, open(update)?);
        let from_state = if reset_after {
            let projected = gate(self, recurred, 2)?;
            self.mul(reset, projected)?
        } else {
            let late = self.slice(layer.state_weights, 0, Span::new(2 * size, size))?;
            let scaled = self.mul(reset, state.hidden)?;
            self.times_transposed(scaled, late)?
        };
        let from_input = gate(self, input, 2)?;
        let candidate = self.add(from_input, from_state)?;
        let (candidate, admit) = (activate(self, Activated::Candidate, candidate)?, self.complement(keep)?);
        Ok(RecurrentState { hidden: self.blend([keep, state.hidden], [admit, candidate])?, memory: None })
    }

    /// A step's output and state, given that some sequences may have ended before it.
    fn unless_ended(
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

    /// `a * b + c * d`.
    fn blend(&mut self, [a, b]: [NodeId; 2], [c, d]: [NodeId; 2]) -> Result<NodeId> {
        let (first, second) = (self.mul(a, b)?, self.mul(c, d)?);
        self.add(first, second)
    }
}
