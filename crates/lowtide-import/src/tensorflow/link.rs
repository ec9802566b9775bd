//! Links a graph: resolves the names on its edges to indices, and keeps only the nodes and functions that the outputs
//! need.

use std::collections::HashMap;
use std::mem;

use lowtide_error::{Result, ensure, error};
use lowtide_ir::Budget;

use super::body::{Body, Edge, Node};
use super::ops::{self, Control};
use super::proto::{FunctionDef, Library, NodeDef, Reference};
use super::schedule;

/// How many `Identity` and `Switch` nodes are followed in search of an assertion's message.
const MAX_TEXT_HOPS: usize = 8;

/// Links `graph`, and every function that it may call. The graph's body comes first.
///
/// The graph's arguments name the tensors that are fed, so that what computes them is left out.
pub(super) fn link(graph: FunctionDef, library: &Library, budget: &Budget) -> Result<Vec<Body>> {
    let mut linker =
        Linker { library, budget, numbers: HashMap::new(), functions: Vec::new(), outputs: HashMap::new() };
    let mut bodies = vec![linker.body(graph)?];
    while let Some(name) = linker.functions.get(bodies.len() - 1).cloned() {
        let mut function = library.function(&name)?;
        // TensorFlow runs these even when no result needs them.
        let effects = function.nodes.iter().filter(|node| ops::changes_state(&node.op) || ops::is_check(&node.op));
        function.targets.extend(effects.map(|node| node.name.to_string()));
        bodies.push(linker.body(function).map_err(|error| error.at(format_args!("function {name}")))?);
    }
    Ok(bodies)
}

struct Linker<'a> {
    library: &'a Library,
    budget: &'a Budget,
    /// The index of the body of each function met so far.
    numbers: HashMap<String, usize>,
    functions: Vec<String>,
    /// For functions that are used as operators, the position of each output.
    outputs: HashMap<String, HashMap<String, usize>>,
}

/// The index of each node and argument, by name. Arguments are numbered after the nodes.
struct Names<'a> {
    nodes: HashMap<&'a str, usize>,
    arguments: HashMap<(&'a str, usize), usize>,
    defs: &'a [NodeDef],
}

impl Names<'_> {
    /// Whether an input is a constant or an argument, possibly passed into a branch. An assertion keeps such inputs,
    /// because they cost nothing and may hold its message.
    fn may_be_text<'n>(&'n self, mut input: &'n str) -> bool {
        for _ in 0..MAX_TEXT_HOPS {
            let Reference { node, index, .. } = Reference::parse(input);
            if self.arguments.contains_key(&(node, index)) {
                return true;
            }
            let Some(def) = self.nodes.get(node).map(|&position| &self.defs[position]) else { break };
            match (&def.op[..], def.inputs.first()) {
                ("Identity" | "Switch", Some(source)) => input = source,
                (op, _) => return op == "Const",
            }
        }
        false
    }
}

/// A node's inputs and its control dependencies.
type Links = (Vec<Edge>, Vec<usize>);

impl Linker<'_> {
    fn body(&mut self, function: FunctionDef) -> Result<Body> {
        let FunctionDef { arguments, nodes: mut defs, results, targets } = function;
        // This covers a second copy of the nodes while they are moved, and the tables that resolve and sort them.
        let _tables = self.budget.lease(defs.iter().map(|def| 208 + 16 * def.inputs.len()).sum())?;
        let first_argument = defs.len();
        let fed = arguments.iter().map(|name| Reference::parse(name)).map(|fed| (fed.node, fed.index));
        let names = Names {
            nodes: defs.iter().map(|def| &*def.name).zip(0..).collect(),
            arguments: fed.zip(first_argument..).collect(),
            defs: &defs,
        };
        ensure!(names.nodes.len() == defs.len(), Model, "two nodes have the same name. The file is damaged");
        let mut results = results.iter().map(|name| self.resolve(&names, name)).collect::<Result<Vec<_>>>()?;
        let mut pending: Vec<usize> = results.iter().map(|edge| edge.node).collect();
        for target in &targets {
            pending.push(self.resolve(&names, target)?.node);
        }
        let mut links: Vec<Option<Links>> = vec![None; first_argument + arguments.len()];
        while let Some(position) = pending.pop() {
            if links[position].is_none() {
                let found = defs.get(position).map(|def| self.links(&names, def).map_err(|error| error.at(def)));
                let (inputs, after) = links[position].insert(found.transpose()?.unwrap_or_default());
                pending.extend(inputs.iter().map(|edge| edge.node).chain(after.iter().copied()));
            }
        }

        let kept_before =
            |count: &mut usize, links: &Option<Links>| Some(mem::replace(count, *count + usize::from(links.is_some())));
        let renumbered: Vec<usize> = links.iter().scan(0, kept_before).collect();
        let placeholder =
            |name: &String| NodeDef { name: name[..].into(), op: "Placeholder".into(), ..NodeDef::default() };
        defs.extend(arguments.iter().map(placeholder));
        let mut nodes = Vec::with_capacity(links.iter().flatten().count());
        for (position, (def, links)) in defs.into_iter().zip(links).enumerate() {
            let Some((mut inputs, mut after)) = links else { continue };
            inputs.iter_mut().map(|edge| &mut edge.node).chain(&mut after).for_each(|node| *node = renumbered[*node]);
            nodes.push(self.node(def, (inputs, after), position.checked_sub(first_argument))?);
        }
        results.iter_mut().for_each(|edge| edge.node = renumbered[edge.node]);
        Ok(Body { frames: schedule::schedule(&nodes, &results)?, nodes, results })
    }

    fn links(&mut self, names: &Names, def: &NodeDef) -> Result<Links> {
        let (mut inputs, mut after) = (Vec::new(), Vec::new());
        for input in &def.inputs {
            if input.starts_with('^') {
                after.push(self.resolve(names, input)?.node);
            } else if inputs.len() < ops::inputs_needed(&def.op) || (def.op == "Assert" && names.may_be_text(input)) {
                inputs.push(self.resolve(names, input)?);
            }
        }
        Ok((inputs, after))
    }

    fn resolve(&mut self, names: &Names, text: &str) -> Result<Edge> {
        let Reference { node, output, index, .. } = Reference::parse(text);
        if let (Some(&node), None) = (names.arguments.get(&(node, index)), output) {
            return Ok(Edge { node, output: 0 });
        }
        let missing = || error!(Model, "there is no tensor {text}. The file is damaged: export it again");
        let node = *names.nodes.get(node).ok_or_else(missing)?;
        let op = &names.defs[node].op;
        let first = match output {
            Some(output) if self.library.contains(op) => {
                if !self.outputs.contains_key(op) {
                    self.outputs.insert(op.clone(), self.library.output_names(op)?.into_iter().zip(0..).collect());
                }
                self.outputs[op].get(output).copied()
            }
            Some(output) => ops::find(op).map_or(Some(0), |operator| operator.output_position(output)),
            None => Some(0),
        };
        Ok(Edge { node, output: first.ok_or_else(missing)? + index })
    }

    fn node(&mut self, def: NodeDef, (inputs, after): Links, argument: Option<usize>) -> Result<Node> {
        let is_function = self.library.contains(&def.op);
        let operator = ops::find(if is_function { "PartitionedCall" } else { &def.op });
        let def = NodeDef { inputs: Vec::new(), ..def };
        let mut node = Node { def, operator, inputs, after, callees: Vec::new(), argument };
        let names = if is_function { Ok(vec![&node.def.op[..]]) } else { callee_names(&node) };
        let callees = names.map_err(|error| error.at(&node.def))?.into_iter().map(|name| self.number(name)).collect();
        node.callees = callees;
        Ok(node)
    }

    fn number(&mut self, function: &str) -> usize {
        *self.numbers.entry(function.to_owned()).or_insert_with(|| {
            self.functions.push(function.to_owned());
            self.functions.len()
        })
    }
}

fn callee_names(node: &Node) -> Result<Vec<&str>> {
    let def = &node.def;
    Ok(match node.control() {
        Some(Control::Call) => vec![def.text("f")?],
        Some(Control::If) => vec![def.text("else_branch")?, def.text("then_branch")?],
        Some(Control::While) => vec![def.text("cond")?, def.text("body")?],
        Some(Control::Case) => def.texts("branches")?.iter().map(String::as_str).collect(),
        _ => Vec::new(),
    })
}
