//! Lowers LSTM, GRU and plain recurrent layers, and their single-step cells.
//!
//! This file only unpacks PyTorch's arguments. The builder's `recurrent` does the steps.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Cell, NodeId, Recurrence, RecurrentState, Span, UnaryOp};

use crate::aten::call::Call;
use crate::aten::entry::{Entry, general};
use crate::aten::refusal::EXPORT_IN_EVAL_MODE;
use crate::aten::tensors::Value;

pub(super) const OPERATORS: &[Entry] = &[
    general(
        "lstm gru rnn_tanh rnn_relu",
        "input hx params:L has_biases num_layers dropout train bidirectional batch_first",
        layers,
    ),
    general("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", "input hx w_ih w_hh b_ih=None b_hh=None", one_step),
];

/// Describes one direction of one layer. The operator's name gives the kind of cell.
fn recurrence(c: &mut Call, input_weights: NodeId, state_weights: NodeId) -> Result<Recurrence<'static>> {
    let x = c.node("input")?;
    let (given, expected) = (c.dtype(x), c.dtype(input_weights));
    ensure!(given == expected, Input, "the layer expects {expected} like its weights, but was given {given}");
    let new = |cell| Recurrence::new(cell, input_weights, state_weights);
    Ok(match c.name.trim_end_matches("_cell") {
        "lstm" => new(Cell::TORCH_LSTM),
        "gru" => new(Cell::TORCH_GRU),
        "rnn_relu" => Recurrence { activate: &|builder, _, x| builder.unary(UnaryOp::Relu, x), ..new(Cell::Plain) },
        _ => new(Cell::Plain),
    })
}

fn initial_state(c: &mut Call) -> Result<RecurrentState> {
    if !c.name.starts_with("lstm") {
        return Ok(RecurrentState { hidden: c.node("hx")?, memory: None });
    }
    let [hidden, memory] = c.nodes("hx")?[..] else { bail!(Model, "an LSTM needs two states") };
    Ok(RecurrentState { hidden, memory: Some(memory) })
}

fn one_step(c: &mut Call) -> Result<Value> {
    let (x, state, input_weights, state_weights) =
        (c.node("input")?, initial_state(c)?, c.node("w_ih")?, c.node("w_hh")?);
    let mut layer = recurrence(c, input_weights, state_weights)?;
    if c.has("b_ih") || c.has("b_hh") {
        layer.biases = Some([c.node("b_ih")?, c.node("b_hh")?]);
    }
    let steps = c.builder().unsqueeze(x, 0)?;
    let (_, RecurrentState { hidden, memory }) = c.builder().recurrent(&layer, steps, state)?;
    Ok(if let Some(memory) = memory { c.tuple_result(&[hidden, memory]) } else { c.contiguous_result(hidden) })
}

fn layers(c: &mut Call) -> Result<Value> {
    let (count, directions) = (c.size("num_layers")?, 1 + usize::from(c.flag("bidirectional")?));
    let drops = c.flag("train")? && c.float("dropout")? > 0.0 && count > 1;
    ensure!(!drops, Unsupported, "the model was saved in training mode. {EXPORT_IN_EVAL_MODE}");
    let (recurrences, initial, time) =
        (split_layers(c, count * directions)?, initial_state(c)?, usize::from(c.flag("batch_first")?));
    let x = c.node("input")?;
    let b = c.builder();
    let (mut x, mut last) = (b.transpose(x, 0, time)?, Vec::new());
    for pair in recurrences.chunks(directions) {
        let mut outputs = Vec::new();
        for (direction, &layer) in pair.iter().enumerate() {
            let mut own = |all| b.slice(all, 0, Span::new(last.len(), 1)).and_then(|row| b.squeeze(row, &[0]));
            let state = RecurrentState { hidden: own(initial.hidden)?, memory: initial.memory.map(own).transpose()? };
            let (output, state) = b.recurrent(&Recurrence { reverse: direction == 1, ..layer }, x, state)?;
            outputs.push(output);
            last.push(state);
        }
        x = b.concat(&outputs, 2)?;
    }
    let output = b.transpose(x, 0, time)?;
    let mut results = vec![c.opaque_result(output)];
    let hidden: Vec<NodeId> = last.iter().map(|state| state.hidden).collect();
    for states in
        [hidden, last.iter().filter_map(|state| state.memory).collect()].iter().filter(|states| !states.is_empty())
    {
        let stacked = c.builder().stack(states, 0)?;
        results.push(c.contiguous_result(stacked));
    }
    Ok(Value::Tuple(results))
}

/// Splits the flat `params` list into `count` layers. Each direction of each layer has two weights, then two biases if
/// `has_biases` is set, and then an optional projection.
fn split_layers(c: &mut Call, count: usize) -> Result<Vec<Recurrence<'static>>> {
    let (all, biased) = (c.nodes("params")?, c.flag("has_biases")?);
    let plain = if biased { 4 } else { 2 };
    let Some(each) = [plain, plain + 1].into_iter().find(|each| count > 0 && each * count == all.len()) else {
        bail!(Model, "{} parameters do not make {count} recurrent layers", all.len());
    };
    let layers = all.chunks(each).map(|own| {
        let layer = recurrence(c, own[0], own[1])?;
        Ok(Recurrence { biases: biased.then(|| [own[2], own[3]]), projection: own.get(plain).copied(), ..layer })
    });
    layers.collect()
}
