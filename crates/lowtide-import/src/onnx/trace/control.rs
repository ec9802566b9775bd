//! Traces the operators that run a subgraph: `If`, `Loop`, `Scan` and `SequenceMap`.
//!
//! The IR has no control flow, so branches are decided and loops are unrolled while tracing.

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Builder, DType, NodeId, Span, resolve_axis};

use super::{Scope, Tracer};
use crate::onnx::call::{Call, Value, depends_on_values, known, single};
use crate::onnx::model::Declared;
use crate::onnx::operator::Control;
use crate::program::Dimension;

/// Traces one of the operators that run a subgraph.
pub(super) fn run<'m>(
    control: Control,
    tracer: &mut Tracer<'m, '_>,
    c: &Call<'m>,
    scope: &Scope<'m, '_>,
) -> Result<Vec<Value>> {
    match control {
        Control::If => branch(tracer, c, scope),
        Control::Loop => unroll_loop(tracer, c, scope),
        Control::Scan => scan(tracer, c, scope),
        Control::SequenceMap => sequence_map(tracer, c, scope),
    }
}

fn branch<'m>(tracer: &mut Tracer<'m, '_>, c: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Value>> {
    let (condition, branches) = (c.input(0)?, [c.graph("then_branch")?, c.graph("else_branch")?]);
    if let Some(value) = known(tracer.builder, condition)? {
        return tracer.run(branches[usize::from(!single(&value)?.to_bool())], Vec::new(), scope);
    }
    // The condition depends on an input, so both branches run and a `select` keeps one result. That is equivalent only
    // if neither branch can fail.
    let refusal = || depends_on_values(&c.node.inputs[0]);
    let mut results = Vec::new();
    for graph in branches {
        let nodes_before = tracer.builder.node_count();
        let values = tracer.run(graph, Vec::new(), scope)?;
        let tensors = values.iter().map(|value| value.tensor().map_err(|_| refusal())).collect::<Result<Vec<_>>>()?;
        if tracer.builder.may_fail_after(nodes_before)? {
            return Err(refusal());
        }
        results.push(tensors);
    }
    let b = &mut *tracer.builder;
    if !results[0].iter().map(|&x| b.ty(x)).eq(results[1].iter().map(|&x| b.ty(x))) {
        return Err(refusal());
    }
    b.set_origin(c.node.name.clone());
    let condition = b.reshape(condition, &[])?;
    results[0].iter().zip(&results[1]).map(|(&yes, &no)| Ok(b.select(condition, yes, no)?.into())).collect()
}

fn unroll_loop<'m>(tracer: &mut Tracer<'m, '_>, c: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Value>> {
    let body = c.graph("body")?;
    let limit = c.known_scalar(tracer.builder, 0)?.map_or(i64::MAX, |limit| limit.to_i64());
    let mut goes_on = c.known_scalar(tracer.builder, 1)?.is_none_or(|condition| condition.to_bool());
    let mut carried = c.inputs.get(2..).unwrap_or_default().to_vec();
    let Some(scanned) = body.outputs.get(1 + carried.len()..) else { bail!(Model, "its body has too few outputs") };
    let mut columns = vec![Vec::new(); scanned.len()];
    let mut step = 0;
    while goes_on && step < limit {
        let counters = [tracer.builder.scalar(DType::I64, step), tracer.builder.scalar(DType::Bool, true)];
        let mut results = tracer.run(body, counters.map(Value::Tensor).into_iter().chain(carried).collect(), scope)?;
        append(&mut columns, results.split_off(results.len() - scanned.len()))?;
        carried = results.split_off(1);
        step += 1;
        if step < limit {
            let condition = known(tracer.builder, results[0].tensor()?)?;
            goes_on = single(&condition.ok_or_else(|| depends_on_values(&body.outputs[0].name))?)?.to_bool();
        }
    }
    tracer.builder.set_origin(c.node.name.clone());
    for (column, declared) in columns.iter().zip(scanned) {
        carried.push(stack(tracer.builder, column, 0, declared)?.into());
    }
    Ok(carried)
}

fn scan<'m>(tracer: &mut Tracer<'m, '_>, c: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Value>> {
    if c.opset > 8 {
        let results = scan_once(tracer, c, scope, &c.all_inputs()?, "scan_input_directions")?;
        return Ok(results.into_iter().map(Value::Tensor).collect());
    }
    // In opset 8, everything has a batch axis first.
    ensure!(c.optional(0)?.is_none(), Unsupported, "lowtide lacks `sequence_lens`. Export with opset 9 or later");
    let inputs = c.inputs.iter().skip(1).map(Value::tensor).collect::<Result<Vec<_>>>()?;
    let declared = &c.graph("body")?.outputs;
    let mut columns = vec![Vec::new(); declared.len()];
    for item in 0..tracer.builder.shape(c.input(1)?).first().copied().unwrap_or(0) {
        let inputs = inputs.iter().map(|&x| pick(tracer.builder, x, 0, item)).collect::<Result<Vec<_>>>()?;
        append(&mut columns, scan_once(tracer, c, scope, &inputs, "directions")?.into_iter().map(Value::Tensor))?;
    }
    columns.iter().map(|column| Ok(tracer.builder.stack(column, 0)?.into())).collect()
}

fn scan_once<'m>(
    tracer: &mut Tracer<'m, '_>,
    c: &Call<'m>,
    scope: &Scope<'m, '_>,
    inputs: &[NodeId],
    directions: &str,
) -> Result<Vec<NodeId>> {
    let body = c.graph("body")?;
    let states = inputs.len().checked_sub(c.count("num_scan_inputs", None)?).filter(|&n| n <= body.outputs.len());
    let states = states.ok_or_else(|| error!(Model, "its inputs do not suit its body"))?;
    let entry = |name: &str, index: usize| c.ints(name).map(|all| all.and_then(|all| all.get(index)).map_or(0, |n| *n));
    let (mut sources, mut steps) = (Vec::new(), None);
    for (index, &x) in inputs[states..].iter().enumerate() {
        let axis = resolve_axis(entry("scan_input_axes", index)?, tracer.builder.rank(x))?;
        let length = tracer.builder.shape(x)[axis];
        ensure!(*steps.get_or_insert(length) == length, Input, "the inputs that it scans differ in length");
        sources.push((if entry(directions, index)? == 1 { tracer.builder.flip(x, axis)? } else { x }, axis));
    }
    let mut carried: Vec<Value> = inputs[..states].iter().map(|&x| x.into()).collect();
    let mut columns = vec![Vec::new(); body.outputs.len() - states];
    for step in 0..steps.unwrap_or(0) {
        for &(x, axis) in &sources {
            carried.push(pick(tracer.builder, x, axis, step)?.into());
        }
        carried = tracer.run(body, carried, scope)?;
        append(&mut columns, carried.split_off(states))?;
    }
    tracer.builder.set_origin(c.node.name.clone());
    let mut results = carried.iter().map(Value::tensor).collect::<Result<Vec<_>>>()?;
    for (index, (mut column, declared)) in columns.into_iter().zip(&body.outputs[states..]).enumerate() {
        if entry("scan_output_directions", index)? == 1 {
            column.reverse();
        }
        results.push(stack(tracer.builder, &column, entry("scan_output_axes", index)?, declared)?);
    }
    Ok(results)
}

fn sequence_map<'m>(tracer: &mut Tracer<'m, '_>, c: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Value>> {
    let (body, length) = (c.graph("body")?, c.sequence(0)?.len());
    let mut columns = vec![Vec::new(); body.outputs.len()];
    for index in 0..length {
        let inputs = c.inputs.iter().map(|input| match input {
            Value::Sequence(tensors) if tensors.len() == length => Ok(tensors[index].into()),
            Value::Sequence(_) => bail!(Input, "its sequences differ in length"),
            other => Ok(other.clone()),
        });
        append(&mut columns, tracer.run(body, inputs.collect::<Result<_>>()?, scope)?)?;
    }
    columns.into_iter().map(Value::sequence).collect()
}

fn pick(b: &mut Builder, x: NodeId, axis: usize, index: usize) -> Result<NodeId> {
    let row = b.slice(x, axis, Span::new(index, 1))?;
    b.squeeze(row, &[axis])
}

fn append(columns: &mut [Vec<NodeId>], row: impl IntoIterator<Item = Value>) -> Result<()> {
    columns.iter_mut().zip(row).try_for_each(|(column, value)| value.tensor().map(|tensor| column.push(tensor)))
}

/// Stacks a loop's results from all iterations. If there were none, the type comes from the body's declaration.
fn stack(b: &mut Builder, column: &[NodeId], axis: i64, declared: &Declared) -> Result<NodeId> {
    if let Some(&first) = column.first() {
        return b.stack(column, resolve_axis(axis, b.rank(first) + 1)?);
    }
    let (Some(Ok(dtype)), Some(shape)) = (&declared.dtype, &declared.shape) else {
        bail!(Unsupported, "it runs no steps, and its body does not declare the type of its results");
    };
    let mut shape: Vec<usize> = shape.iter().map(|size| if let Dimension::Fixed(n) = size { *n } else { 0 }).collect();
    shape.insert(resolve_axis(axis, shape.len() + 1)?, 0);
    b.full(*dtype, &shape, 0.0)
}
