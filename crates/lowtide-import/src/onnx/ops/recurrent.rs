//! Lowers ONNX's `RNN`, `GRU` and `LSTM`.
//!
//! This file unpacks the weights, directions and activations. The builder's `recurrent` does the steps.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::BinaryOp::{LessEqual, PRelu};
use lowtide_ir::{Activated, Builder, Cell, NodeId, Recurrence, RecurrentState, Span, UnaryOp};

use super::activation::{elu, hard_sigmoid, thresholded_relu};
use super::common::{affine, check_lengths, replace_where};
use super::shape::split_into;
use crate::onnx::call::{Call, dims};
use crate::onnx::operator::{Operator, many};
use crate::{formula, functions};

pub const OPERATORS: &[Operator] = &[
    many("RNN", |b, c| layer(b, c, Cell::Plain, &["Tanh"]))
        .attributes("activation_alpha activation_beta activations clip direction hidden_size layout")
        .widened(),
    many("GRU", gru)
        .attributes(
            "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
        )
        .widened(),
    many("LSTM", lstm)
        .attributes("activation_alpha activation_beta activations clip direction hidden_size layout input_forget")
        .widened(),
];

fn gru(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    layer(b, c, Cell::Gru { update: 0, reset: 1, reset_after: c.flag("linear_before_reset")? }, &["Sigmoid", "Tanh"])
}

fn lstm(b: &mut Builder, c: &Call) -> Result<Vec<NodeId>> {
    let cell = Cell::Lstm { input: 0, output: 1, forget: 2, candidate: 3, coupled: c.flag("input_forget")? };
    layer(b, c, cell, &["Sigmoid", "Tanh", "Tanh"])
}

/// An activation's name in lower case, and its alpha and beta.
struct Activation(String, f64, f64);

impl Activation {
    /// Reads the activations of all directions. Only an activation that has an alpha or a beta consumes one from the
    /// lists.
    fn read(c: &Call, defaults: &[&str], directions: usize) -> Result<Vec<Self>> {
        let given = c.texts("activations")?.filter(|names| !names.is_empty());
        let names = given.map_or(defaults.repeat(directions), |names| names.iter().map(String::as_str).collect());
        ensure!(names.len() >= defaults.len() * directions, Model, "`activations` has too few entries");
        let mut alphas = c.floats("activation_alpha")?.unwrap_or_default().iter();
        let mut betas = c.floats("activation_beta")?.unwrap_or_default().iter();
        let read = |name: &str| {
            let name = name.to_ascii_lowercase();
            let (alpha, beta) = match name.as_str() {
                "affine" => (Some(1.0), Some(0.0)),
                "scaledtanh" => (Some(1.0), Some(1.0)),
                "hardsigmoid" => (Some(0.2), Some(0.5)),
                "leakyrelu" => (Some(0.01), None),
                "elu" | "thresholdedrelu" => (Some(1.0), None),
                _ => (None, None),
            };
            let alpha = alpha.map_or(0.0, |default| alphas.next().map_or(default, |&alpha| alpha.into()));
            Self(name, alpha, beta.map_or(0.0, |default| betas.next().map_or(default, |&beta| beta.into())))
        };
        Ok(names.into_iter().map(read).collect())
    }

    fn apply(&self, b: &mut Builder, x: NodeId) -> Result<NodeId> {
        let &Self(ref name, alpha, beta) = self;
        match name.as_str() {
            "sigmoid" => b.unary(UnaryOp::Sigmoid, x),
            "tanh" => b.unary(UnaryOp::Tanh, x),
            "relu" => b.unary(UnaryOp::Relu, x),
            "affine" => affine(b, x, alpha, beta),
            "scaledtanh" => b.mul(x, beta).and_then(|x| b.unary(UnaryOp::Tanh, x)).and_then(|x| b.mul(x, alpha)),
            "hardsigmoid" => hard_sigmoid(b, x, alpha, beta),
            "leakyrelu" => b.binary(PRelu, x, alpha),
            "elu" => elu(b, x, alpha, 1.0),
            "thresholdedrelu" => thresholded_relu(b, x, alpha),
            "softsign" => formula::map(b, x, functions::softsign),
            "softplus" => formula::map(b, x, functions::softplus),
            _ => bail!(Unsupported, "lowtide lacks the activation {name:?}"),
        }
    }
}

/// Returns the output of every step, the last hidden state, and for an LSTM the last cell state.
fn layer(b: &mut Builder, c: &Call, cell: Cell, default_activations: &[&str]) -> Result<Vec<NodeId>> {
    let options = [("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let (directions, batch_first) = (c.choice("direction", &options)?, c.flag("layout")?);
    let activations = Activation::read(c, default_activations, directions.len())?;
    let (clip, lengths) = (c.float("clip", f32::INFINITY)?, c.optional(4)?);
    let x = if batch_first { b.transpose(c.input(0)?, 0, 1)? } else { c.input(0)? };
    let ([_, batch, _], [_, _, size]) = (dims(b, x)?, dims(b, c.input(2)?)?);
    ensure!(c.count("hidden_size", Some(size))? == size, Model, "`hidden_size` disagrees with the weights");
    if let Some(lengths) = lengths {
        check_lengths(b, lengths, b.shape(x)[0])?;
    }
    let state_axis = usize::from(batch_first);
    let (mut outputs, mut states) = (Vec::new(), [Vec::new(), Vec::new()]);
    for (index, &reverse) in directions.iter().enumerate() {
        let part = |b: &mut Builder, x: NodeId, axis: usize| {
            b.slice(x, axis, Span::new(index, 1)).and_then(|part| b.squeeze(part, &[axis]))
        };
        let optional = |b: &mut Builder, input, axis| c.optional(input)?.map(|x| part(b, x, axis)).transpose();
        let biases = optional(b, 3, 0)?.map(|all| split_into(b, all, 0, &[cell.gates() * size; 2])).transpose()?;
        let peepholes = optional(b, 7, 0)?.map(|all| split_into(b, all, 0, &[size; 3])).transpose()?;
        let own = &activations[index * default_activations.len()..][..default_activations.len()];
        let activate = |b: &mut Builder, place: Activated, x: NodeId| {
            let x = if clip.is_finite() && place != Activated::Memory { b.clamp(x, -clip, clip)? } else { x };
            own[(place as usize).min(own.len() - 1)].apply(b, x)
        };
        let recurrence = Recurrence {
            biases: biases.map(|biases| [biases[0], biases[1]]),
            peepholes: peepholes.map(|peepholes| [peepholes[0], peepholes[2], peepholes[1]]),
            lengths,
            reverse,
            activate: &activate,
            ..Recurrence::new(cell, part(b, c.input(1)?, 0)?, part(b, c.input(2)?, 0)?)
        };
        let hidden = optional(b, 5, state_axis)?.map_or_else(|| b.full(b.dtype(x), &[batch, size], 0.0), Ok)?;
        let memory = optional(b, 6, state_axis)?;
        let (steps, last) = b.recurrent(&recurrence, x, RecurrentState { hidden, memory })?;
        outputs.push(if batch_first { b.transpose(steps, 0, 1)? } else { steps });
        for (state, list) in [Some(last.hidden), last.memory].into_iter().flatten().zip(&mut states) {
            list.push(lengths.map_or(Ok(state), |lengths| zero_if_empty(b, lengths, state))?);
        }
    }
    let mut results = vec![b.stack(&outputs, 1 + state_axis)?];
    for list in states.iter().filter(|list| !list.is_empty()) {
        results.push(b.stack(list, state_axis)?);
    }
    Ok(results)
}

/// As in ONNX Runtime, a sequence of no steps ends with zeros and not with its initial state.
fn zero_if_empty(b: &mut Builder, lengths: NodeId, state: NodeId) -> Result<NodeId> {
    let lengths = b.reshape_inferring(lengths, &[-1, 1])?;
    let is_empty = b.binary(LessEqual, lengths, 0i64)?;
    replace_where(b, is_empty, 0.0, state)
}
