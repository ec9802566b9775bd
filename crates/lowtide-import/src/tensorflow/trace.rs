//! Traces a linked TensorFlow graph: runs its nodes on shapes and constants, and lowers each to the IR.
//!
//! Calls are inlined, branches are decided and loops are unrolled. TensorFlow has two forms of control flow, and both
//! are handled here. `If`, `Case` and `While` call functions. `Switch` and `Merge` work inside one graph, where the
//! untaken output of a `Switch` is *dead*, and so is every node that depends on it, up to the next `Merge`.

use std::rc::Rc;
use std::sync::Arc;

use lowtide_error::{Error, Result, bail, ensure, error};
use lowtide_ir::{Builder, DType, Lease};

use super::body::{Body, Edge, Frame, MAX_NESTING, Node, Step};
use super::branches::{Branches, Side};
use super::ops::{self, Control, Lowering, Tiled};
use super::value::{Value, depends_on_values};

/// The most iterations of one loop.
const MAX_ITERATIONS: usize = 1 << 15;
/// The work that is charged to the budget for each node. Each edge adds [`EDGE_WORK`].
const NODE_WORK: usize = 32;
const EDGE_WORK: usize = 2;

/// The result of running a node.
#[derive(Clone)]
enum Outcome {
    /// The node lies in a branch that is not taken.
    Dead,
    /// The node cannot be computed. See [`Value::Unavailable`].
    Unavailable(Rc<Error>),
    Done(Vec<Value>),
    /// The node is a `Switch` that cannot be decided, so it passes its value to each of these sides.
    Split(Value, Box<[Side]>),
}

/// Which way a branch goes.
enum Choice {
    Taken(usize),
    /// The choice depends on the values in an input, so all of these sides are traced.
    Open(Vec<Side>),
}

pub(super) struct Tracer<'a> {
    builder: &'a mut Builder,
    bodies: &'a [Body],
    tiled: Tiled,
    branches: Branches,
    depth: usize,
}

/// The state of one call of a body, like a stack frame.
struct Activation<'a> {
    body: &'a Body,
    /// The name of the calling node, or `None` for the main graph.
    caller: Option<Arc<str>>,
    arguments: Vec<Option<Value>>,
    outcomes: Vec<Outcome>,
    /// The side that the call itself lies in. `sides` has the same for each of its nodes.
    side: Side,
    sides: Vec<Side>,
    _lease: Lease,
}

impl Activation<'_> {
    fn value(&self, edge: Edge) -> Result<Value> {
        let missing = || error!(Model, "{} has no output {}", self.body.nodes[edge.node].def, edge.output);
        match &self.outcomes[edge.node] {
            Outcome::Dead => Ok(Value::Dead),
            Outcome::Unavailable(error) => Ok(Value::Unavailable(error.clone())),
            Outcome::Split(value, sides) if edge.output < sides.len() => Ok(value.clone()),
            Outcome::Split(..) => Err(missing()),
            Outcome::Done(values) => values.get(edge.output).cloned().ok_or_else(missing),
        }
    }

    fn side_of(&self, edge: Edge) -> Side {
        match &self.outcomes[edge.node] {
            Outcome::Split(_, sides) => sides.get(edge.output).copied().unwrap_or_default(),
            _ => self.sides[edge.node],
        }
    }

    /// The value that the body returns for `edge`. One that was computed inside an undecided branch is unavailable.
    fn result(&self, edge: Edge) -> Result<Value> {
        match self.value(edge)? {
            Value::Tensor(_) | Value::List(_) if self.side_of(edge) != self.side => {
                Ok(Value::Unavailable(Rc::new(depends_on_values().at(&self.body.nodes[edge.node].def))))
            }
            value => Ok(value),
        }
    }

    fn is_live(&self, node: usize) -> bool {
        !matches!(self.outcomes[node], Outcome::Dead)
    }
}

impl<'a> Tracer<'a> {
    pub fn new(builder: &'a mut Builder, bodies: &'a [Body]) -> Self {
        Self { builder, bodies, tiled: Tiled::default(), branches: Branches::default(), depth: 0 }
    }

    pub fn run(&mut self, arguments: Vec<Option<Value>>) -> Result<Vec<Value>> {
        self.run_body(0, None, arguments, Side::default())
    }

    fn run_body(
        &mut self,
        body: usize,
        caller: Option<Arc<str>>,
        arguments: Vec<Option<Value>>,
        side: Side,
    ) -> Result<Vec<Value>> {
        let body = &self.bodies[body];
        self.spend(NODE_WORK + EDGE_WORK * (body.nodes.len() + body.results.len() + arguments.len()))?;
        let _lease = self.builder.budget().lease(72 * body.nodes.len() + 32 * arguments.len())?;
        let (outcomes, sides) = (vec![Outcome::Dead; body.nodes.len()], vec![side; body.nodes.len()]);
        let mut activation = Activation { body, caller, arguments, outcomes, side, sides, _lease };
        self.run_frame(&mut activation, &body.frames[0])?;
        body.results.iter().map(|&edge| activation.result(edge)).collect()
    }

    fn call(&mut self, node: &Node, body: usize, arguments: &[Value], side: Side) -> Result<Vec<Value>> {
        let given = arguments.iter().cloned().map(Some).collect();
        let results = self.run_body(body, Some(node.def.name.clone()), given, side)?;
        // The caller keeps the results, so any beyond the number of arguments are charged. A loop returns as many as it
        // takes, and so costs nothing here.
        self.builder.budget().hold(size_of::<Value>() * results.len().saturating_sub(arguments.len().max(2)))?;
        Ok(results)
    }

    /// Runs a frame's steps once, and returns what its `NextIteration` nodes pass to the next iteration.
    fn run_frame(&mut self, activation: &mut Activation<'a>, frame: &Frame) -> Result<Vec<(usize, Outcome)>> {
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
        for _ in 0..=MAX_ITERATIONS {
            let carried = self.run_frame(activation, frame)?;
            let has_left = frame.exits.iter().any(|&exit| activation.is_live(exit));
            if has_left || carried.iter().all(|(_, outcome)| matches!(outcome, Outcome::Dead)) {
                return Ok(());
            }
            frame.initial.iter().for_each(|&node| activation.outcomes[node] = Outcome::Dead);
            carried.into_iter().for_each(|(node, outcome)| activation.outcomes[node] = outcome);
        }
        Err(too_many_iterations().at(&activation.body.nodes[frame.carried[0]].def))
    }

    fn node(&mut self, activation: &mut Activation<'a>, position: usize) -> Result<Outcome> {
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
        match activation.caller.as_ref().filter(|_| operator.is_check && !node.def.name.contains('/')) {
            // Inside its function an assertion is often named just `Assert`, which does not say which one it is.
            Some(caller) => {
                self.builder.budget().hold(caller.len() + node.def.name.len())?;
                self.builder.set_origin(format!("{caller}/{}", node.def.name));
            }
            None => self.builder.set_origin(node.def.name.clone()),
        }
        let side = self.side_of_node(activation, node, &inputs).map_err(|error| error.at(&node.def))?;
        activation.sides[position] = side;
        if let Lowering::Control(control) = operator.lowering {
            return self.control(control, node, inputs, side);
        }
        if let Some(error) = unavailable(&inputs).filter(|_| !operator.is_check) {
            return Ok(Outcome::Unavailable(error));
        }
        let (condition, nodes_before) = (self.branches.condition(side), self.builder.node_count());
        let lowered = ops::lower(operator, &node.def, &inputs, condition, self.builder, &mut self.tiled);
        // In an undecided branch, the condition may be what keeps this node from failing. So a node that can fail is
        // not computed there.
        if condition.is_some()
            && !operator.is_check
            && (lowered.is_err() || self.builder.may_fail_after(nodes_before)?)
        {
            return Ok(Outcome::Unavailable(Rc::new(depends_on_values().at(&node.def))));
        }
        let (values, work) = lowered.map_err(|error| error.at(&node.def))?;
        let further = values.len().saturating_sub(2);
        self.builder
            .budget()
            .charge(4 * work + 8 * further, size_of::<Value>() * further)
            .map_err(|error| error.at(&node.def))?;
        Ok(Outcome::Done(values))
    }

    fn side_of_node(&self, activation: &Activation, node: &Node, inputs: &[Value]) -> Result<Side> {
        let live = node.inputs.iter().zip(inputs).filter(|(_, input)| !matches!(input, Value::Dead));
        let sides = live.map(|(&edge, _)| activation.side_of(edge));
        if node.control() == Some(Control::Merge) {
            return Ok(sides.reduce(|a, b| self.branches.common(a, b)).unwrap_or(activation.side));
        }
        let mut sides = sides.chain(node.after.iter().map(|&other| activation.sides[other]));
        sides.try_fold(activation.side, |a, b| self.branches.inner(a, b))
    }

    fn control(&mut self, control: Control, node: &Node, inputs: Vec<Value>, side: Side) -> Result<Outcome> {
        self.spend(node.callees.len())?;
        Ok(Outcome::Done(match (control, &inputs[..]) {
            (Control::Identity | Control::Enter | Control::Exit | Control::NextIteration, [_]) => inputs,
            (Control::IdentityN, _) => inputs,
            (Control::Call, _) => self.call(node, node.callees[0], &inputs, side)?,
            (Control::If | Control::Case, [selector, arguments @ ..]) if !node.callees.is_empty() => {
                match self.choose(node, selector, node.callees.len(), side)? {
                    Choice::Taken(branch) => self.call(node, node.callees[branch], arguments, side)?,
                    Choice::Open(sides) => {
                        for (&callee, side) in node.callees.iter().zip(sides) {
                            self.call(node, callee, arguments, side)?;
                        }
                        return Ok(Outcome::Unavailable(Rc::new(depends_on_values().at(&node.def))));
                    }
                }
            }
            (Control::While, _) => self.unroll_functions(node, inputs, side)?,
            (Control::LoopCond, [condition]) => self.selector(node, condition, true).map(|_| inputs)?,
            (Control::Switch | Control::SwitchN, [data, selector]) => {
                let count = if control == Control::Switch { 2 } else { node.def.int("num_outs")? };
                let count = count.clamp(1, MAX_ITERATIONS as i64) as usize;
                self.builder.budget().charge(count, size_of::<Value>() * count.saturating_sub(2))?;
                match self.choose(node, selector, count, side)? {
                    Choice::Taken(taken) => {
                        (0..count).map(|output| if output == taken { data.clone() } else { Value::Dead }).collect()
                    }
                    Choice::Open(sides) => return Ok(Outcome::Split(data.clone(), sides.into())),
                }
            }
            (Control::Merge, _) => return Ok(self.merge(node, &inputs)),
            _ => bail!(Model, "{} has the wrong number of inputs. The file is damaged", node.def),
        }))
    }

    /// Decides which of `count` branches a node takes. A selector that is out of range takes the last.
    fn choose(&mut self, node: &Node, selector: &Value, count: usize, side: Side) -> Result<Choice> {
        let (id, is_condition) = (selector.tensor()?, matches!(node.control(), Some(Control::If | Control::Switch)));
        match self.selector(node, selector, is_condition) {
            Ok(branch) => Ok(Choice::Taken(usize::try_from(branch).unwrap_or(usize::MAX).min(count - 1))),
            Err(_) if self.builder.node(id).constant.is_none() && self.builder.ty(id).elements() == 1 => {
                let sides = self.branches.split(self.builder, side, id, count, is_condition);
                sides.map(Choice::Open).map_err(|error| error.at(&node.def))
            }
            Err(error) => Err(error),
        }
    }

    fn merge(&mut self, node: &Node, inputs: &[Value]) -> Outcome {
        let mut live = inputs.iter().zip(0i64..).filter(|(input, _)| !matches!(input, Value::Dead));
        match (live.next(), live.next()) {
            (None, _) => Outcome::Dead,
            (Some((input, index)), None) => {
                Outcome::Done(vec![input.clone(), Value::Tensor(self.builder.scalar(DType::I32, index))])
            }
            // Several inputs are live, so they come from a `Switch` that could not be decided.
            _ => {
                Outcome::Unavailable(unavailable(inputs).unwrap_or_else(|| Rc::new(depends_on_values().at(&node.def))))
            }
        }
    }

    fn unroll_functions(&mut self, node: &Node, mut state: Vec<Value>, side: Side) -> Result<Vec<Value>> {
        for _ in 0..=MAX_ITERATIONS {
            let [condition] = &self.call(node, node.callees[0], &state, side)?[..] else {
                bail!(Model, "the condition of {} does not give one result", node.def);
            };
            if self.selector(node, condition, true)? == 0 {
                return Ok(state);
            }
            state = self.call(node, node.callees[1], &state, side)?;
        }
        Err(too_many_iterations().at(&node.def))
    }

    /// Evaluates the number of a branch. As a condition, a scalar is true unless it is zero, and any other tensor is
    /// true unless it is empty.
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
    values.iter().find_map(|value| match value {
        Value::Unavailable(error) => Some(error.clone()),
        Value::Text(text) => Some(Rc::new(text.1.clone())),
        _ => None,
    })
}

fn too_many_iterations() -> Error {
    error!(Unsupported, "the loop runs for more than the limit of {MAX_ITERATIONS} rounds")
}
