//! Runs linked bodies on shapes and constants. Calls are inlined, branches chosen and loops unrolled.

use std::rc::Rc;

use lowtide_ir::{Builder, DType, Error, Lease, Result, bail, ensure, error};

use super::MAX_NESTING;
use super::link::{Body, Edge, Node};
use super::ops::{self, Control, Lowering, Tiled};
use super::schedule::{Frame, Step};
use super::value::{Value, depends_on_values};

/// The most rounds of one loop.
const MAX_ROUNDS: usize = 1 << 15;
/// In the budget's units. An edge counts [`EDGE_WORK`].
const NODE_WORK: usize = 32;
const EDGE_WORK: usize = 2;

/// What became of a node.
#[derive(Clone)]
enum Outcome {
    /// It lies in a branch that is not taken.
    Dead,
    /// See [`Value::Unavailable`].
    Unavailable(Rc<Error>),
    Done(Vec<Value>),
}

pub(super) struct Tracer<'a> {
    builder: &'a mut Builder,
    bodies: &'a [Body],
    tiled: Tiled,
    depth: usize,
}

/// One call of a body.
struct Activation<'a> {
    body: &'a Body,
    arguments: Vec<Option<Value>>,
    outcomes: Vec<Outcome>,
    _lease: Lease,
}

impl Activation<'_> {
    fn value(&self, edge: Edge) -> Result<Value> {
        match &self.outcomes[edge.node] {
            Outcome::Dead => Ok(Value::Dead),
            Outcome::Unavailable(error) => Ok(Value::Unavailable(error.clone())),
            Outcome::Done(values) => values
                .get(edge.output)
                .cloned()
                .ok_or_else(|| error!(Model, "{} has no output {}", self.body.nodes[edge.node].def, edge.output)),
        }
    }

    fn is_live(&self, node: usize) -> bool {
        !matches!(self.outcomes[node], Outcome::Dead)
    }
}

impl<'a> Tracer<'a> {
    pub fn new(builder: &'a mut Builder, bodies: &'a [Body]) -> Self {
        Self { builder, bodies, tiled: Tiled::default(), depth: 0 }
    }

    pub fn run(&mut self, body: usize, arguments: Vec<Option<Value>>) -> Result<Vec<Value>> {
        let body = &self.bodies[body];
        self.spend(NODE_WORK + EDGE_WORK * (body.nodes.len() + body.results.len() + arguments.len()))?;
        let _lease = self.builder.budget().lease(64 * body.nodes.len() + 32 * arguments.len())?;
        let mut activation = Activation { body, arguments, outcomes: vec![Outcome::Dead; body.nodes.len()], _lease };
        self.round(&mut activation, &body.frames[0])?;
        body.results.iter().map(|&edge| activation.value(edge)).collect()
    }

    fn call(&mut self, body: usize, arguments: &[Value]) -> Result<Vec<Value>> {
        let results = self.run(body, arguments.iter().cloned().map(Some).collect())?;
        // A loop gives back no more than it was given. Any other call may, and its caller keeps that.
        self.builder.budget().hold(size_of::<Value>() * results.len().saturating_sub(arguments.len().max(2)))?;
        Ok(results)
    }

    /// Runs a frame's steps once, and gives what its `NextIteration` nodes pass to the next round.
    fn round(&mut self, activation: &mut Activation<'a>, frame: &Frame) -> Result<Vec<(usize, Outcome)>> {
        ensure!(self.depth <= MAX_NESTING, Unsupported, "calls and loops nest deeper than the limit of {MAX_NESTING}");
        self.depth += 1;
        let (body, mut carried) = (activation.body, Vec::new());
        for &step in &frame.steps {
            match step {
                Step::Loop(inner) => self.unroll_frame(activation, &body.frames[inner])?,
                Step::Node(position) => match (body.nodes[position].control(), self.node(activation, position)?) {
                    (Some(Control::NextIteration), outcome) => carried.push((position, outcome)),
                    (_, outcome) => activation.outcomes[position] = outcome,
                },
            }
        }
        self.depth -= 1;
        Ok(carried)
    }

    fn unroll_frame(&mut self, activation: &mut Activation<'a>, frame: &Frame) -> Result<()> {
        frame.carried.iter().for_each(|&node| activation.outcomes[node] = Outcome::Dead);
        for _ in 0..=MAX_ROUNDS {
            let carried = self.round(activation, frame)?;
            let has_left = frame.exits.iter().any(|&exit| activation.is_live(exit));
            if has_left || carried.iter().all(|(_, outcome)| matches!(outcome, Outcome::Dead)) {
                return Ok(());
            }
            frame.initial.iter().for_each(|&node| activation.outcomes[node] = Outcome::Dead);
            carried.into_iter().for_each(|(node, outcome)| activation.outcomes[node] = outcome);
        }
        Err(too_many_rounds().at(&activation.body.nodes[frame.carried[0]].def))
    }

    fn node(&mut self, activation: &Activation<'a>, position: usize) -> Result<Outcome> {
        let node = &activation.body.nodes[position];
        if let Some(given) = node.argument.and_then(|index| activation.arguments.get(index)?.clone()) {
            return Ok(Outcome::Done(vec![given]));
        }
        let edges = node.inputs.len() + node.after.len() + node.def.attributes.len();
        self.spend(NODE_WORK + EDGE_WORK * edges + node.def.name.len() / 32).map_err(|error| error.at(&node.def))?;
        let inputs = node.inputs.iter().map(|&edge| activation.value(edge)).collect::<Result<Vec<_>>>()?;
        let is_dead = inputs.iter().any(|input| matches!(input, Value::Dead))
            || node.after.iter().any(|&other| !activation.is_live(other));
        if is_dead && node.control() != Some(Control::Merge) {
            return Ok(Outcome::Dead);
        }
        let Some(operator) = node.operator else { return Err(ops::refusal(&node.def)) };
        self.builder.set_origin(node.def.name.clone());
        if let Lowering::Control(control) = operator.lowering {
            return self.control(control, node, inputs);
        }
        if let Some(error) = unavailable(&inputs) {
            return Ok(Outcome::Unavailable(error));
        }
        let (values, work) = ops::lower(operator, &node.def, &inputs, self.builder, &mut self.tiled)
            .map_err(|error| error.at(&node.def))?;
        let further = values.len().saturating_sub(2);
        self.builder
            .budget()
            .charge(4 * work + 8 * further, size_of::<Value>() * further)
            .map_err(|error| error.at(&node.def))?;
        Ok(Outcome::Done(values))
    }

    fn control(&mut self, control: Control, node: &Node, mut inputs: Vec<Value>) -> Result<Outcome> {
        self.spend(node.callees.len())?;
        let undecided = |error: Error| Outcome::Unavailable(Rc::new(error));
        Ok(Outcome::Done(match (control, &inputs[..]) {
            (Control::Identity | Control::Enter | Control::Exit | Control::NextIteration, [_]) => inputs,
            (Control::IdentityN, _) => inputs,
            (Control::Call, _) => self.call(node.callees[0], &inputs)?,
            (Control::If | Control::Case, [selector, arguments @ ..]) if !node.callees.is_empty() => {
                let last = node.callees.len() - 1;
                let branch = match self.selector(node, selector, control != Control::Case) {
                    Ok(branch) => usize::try_from(branch).map_or(last, |branch| branch.min(last)),
                    // Supported branches have no effects, so they can be passed over if nothing needs their results.
                    Err(error) if node.callees.iter().all(|&callee| self.bodies[callee].is_supported) => {
                        return Ok(undecided(error));
                    }
                    Err(error) => return Err(error),
                };
                self.call(node.callees[branch], arguments)?
            }
            (Control::While, _) => self.unroll_functions(node, inputs)?,
            (Control::LoopCond, [condition]) => self.selector(node, condition, true).map(|_| inputs)?,
            (Control::Switch, [_, condition]) => match self.selector(node, condition, true) {
                Ok(0) => vec![inputs.swap_remove(0), Value::Dead],
                Ok(_) => vec![Value::Dead, inputs.swap_remove(0)],
                Err(error) => return Ok(undecided(error)),
            },
            (Control::SwitchN, [data, selector]) => {
                let count = node.def.int("num_outs")?.clamp(1, MAX_ROUNDS as i64);
                self.builder.budget().charge(count as usize, size_of::<Value>() * count as usize)?;
                match self.selector(node, selector, false) {
                    Ok(branch) => {
                        let taken = if (0..count).contains(&branch) { branch } else { count - 1 };
                        (0..count).map(|output| if output == taken { data.clone() } else { Value::Dead }).collect()
                    }
                    Err(error) => return Ok(undecided(error)),
                }
            }
            (Control::Merge, _) => return Ok(self.merge(node, &inputs)),
            _ => bail!(Model, "{} has the wrong number of inputs. The file is damaged", node.def),
        }))
    }

    fn merge(&mut self, node: &Node, inputs: &[Value]) -> Outcome {
        let mut live = inputs.iter().zip(0i64..).filter(|(input, _)| !matches!(input, Value::Dead));
        match (live.next(), live.next()) {
            (None, _) => Outcome::Dead,
            (Some((input, index)), None) => {
                Outcome::Done(vec![input.clone(), Value::Tensor(self.builder.scalar(DType::I32, index))])
            }
            // Both sides of a `Switch` that could not be decided.
            _ => {
                Outcome::Unavailable(unavailable(inputs).unwrap_or_else(|| Rc::new(depends_on_values().at(&node.def))))
            }
        }
    }

    fn unroll_functions(&mut self, node: &Node, mut state: Vec<Value>) -> Result<Vec<Value>> {
        for _ in 0..=MAX_ROUNDS {
            let [condition] = &self.call(node.callees[0], &state)?[..] else {
                bail!(Model, "the condition of {} does not give one result", node.def);
            };
            if self.selector(node, condition, true)? == 0 {
                return Ok(state);
            }
            state = self.call(node.callees[1], &state)?;
        }
        Err(too_many_rounds().at(&node.def))
    }

    /// The number of a branch. As a condition, a scalar is true unless zero and any other tensor unless empty.
    fn selector(&mut self, node: &Node, value: &Value, is_condition: bool) -> Result<i64> {
        let id = value.tensor()?;
        if self.builder.rank(id) > 0 && node.control() != Some(Control::Switch) {
            ensure!(is_condition, Model, "{} selects a branch with something other than a scalar", node.def);
            return Ok((self.builder.ty(id).elements() > 0).into());
        }
        let known = value.known(self.builder).map_err(|error| error.at(&node.def))?;
        ensure!(known.ty().elements() == 1, Input, "{} needs one condition, but was given {}", node.def, known.ty());
        Ok(if is_condition { known.get(0).to_bool().into() } else { known.get(0).to_i64() })
    }

    fn spend(&self, work: usize) -> Result<()> {
        self.builder.budget().spend(work)
    }
}

fn unavailable(values: &[Value]) -> Option<Rc<Error>> {
    values.iter().find_map(|value| if let Value::Unavailable(error) = value { Some(error.clone()) } else { None })
}

fn too_many_rounds() -> Error {
    error!(Unsupported, "the loop runs for more than the limit of {MAX_ROUNDS} rounds")
}
