//! Chooses a model's inputs and outputs: from a signature, from the user's names, or from the tensors that nothing
//! uses.

use std::collections::{BTreeMap, HashMap, HashSet};

use lowtide_error::{Result, bail, ensure, error};

use super::inputs::Input;
use super::proto::{GraphDef, MetaGraph, NodeDef, Reference, Signature, TensorInfo};
use super::{ops, variables};
use crate::program::ImportOptions;

/// The most names that an error lists.
const MAX_LISTED: usize = 12;
/// Limits the total size of the output names, when they are found from unused tensors.
const MAX_OUTPUT_NAME_BYTES: usize = 4 << 20;

/// The chosen inputs and outputs.
pub(super) struct Interface {
    /// The inputs that the signature or the user named.
    pub inputs: Vec<Input>,
    /// Whether other placeholders that the outputs need may be added to `inputs`.
    pub is_open: bool,
    pub outputs: Vec<(String, TensorInfo)>,
    pub signature: Option<String>,
}

impl Interface {
    pub fn choose(meta: &MetaGraph, options: &ImportOptions) -> Result<Self> {
        let (chosen, none) = (choose_signature(meta, options)?, Signature::default());
        let signature = chosen.map_or(&none, |(_, signature)| signature);
        let nodes: HashMap<&str, &NodeDef> = meta.graph.nodes.iter().map(|node| (&*node.name, node)).collect();
        let mut outputs = select(&nodes, &signature.outputs, options.outputs.as_deref(), "output")?;
        if chosen.is_none() && options.outputs.is_none() {
            let named = |tensor: String| (tensor.clone(), TensorInfo { tensor, ..TensorInfo::default() });
            outputs = unused_tensors(&meta.graph, &nodes)?.into_iter().map(named).collect();
        }
        ensure!(!outputs.is_empty(), Input, "the model has no outputs. Name them with `outputs`");
        let mut inputs = Vec::new();
        for (name, info) in select(&nodes, &signature.inputs, options.inputs.as_deref(), "input")? {
            let node = nodes[Reference::parse(&info.tensor).node];
            let default = node.inputs.first().and_then(|input| nodes.get(Reference::parse(input).node));
            let has_default = node.op == "PlaceholderWithDefault" && default.is_some_and(|node| node.op == "Const");
            inputs.push(Input::new(name, info, node, has_default, meta.graph.producer)?);
        }
        let fed: HashSet<_> =
            inputs.iter().map(|input| Reference::parse(&input.tensor)).map(|at| (at.node, at.index)).collect();
        ensure!(fed.len() == inputs.len(), Input, "two inputs name the same tensor");
        let is_open = options.inputs.is_none() && (chosen.is_none() || options.outputs.is_some());
        Ok(Self { inputs, is_open, outputs, signature: chosen.map(|(name, _)| name.clone()) })
    }
}

fn choose_signature<'a>(meta: &'a MetaGraph, options: &ImportOptions) -> Result<Option<(&'a String, &'a Signature)>> {
    let (signatures, listed) = (&meta.signatures, list(meta.signatures.keys()));
    if let Some(entry) = &options.entry {
        ensure!(
            !signatures.is_empty(),
            Input,
            "the file has no signatures. Choose `inputs` and `outputs`, not `entry`"
        );
        let found = signatures.get_key_value(entry);
        return found.map(Some).ok_or_else(|| error!(Input, "there is no signature {entry}. The model has {listed}"));
    }
    let only = signatures.first_key_value().filter(|_| signatures.len() == 1);
    let default = signatures.get_key_value("serving_default").or(only);
    ensure!(
        default.is_some() || signatures.is_empty() || options.outputs.is_some(),
        Input,
        "the model has no default signature. Choose one with `entry`: {listed}"
    );
    Ok(default)
}

/// Looks up `names`, each of which is a key of the signature or a tensor of the graph. Without names, it returns all of
/// the signature's tensors.
fn select(
    nodes: &HashMap<&str, &NodeDef>,
    declared: &BTreeMap<String, TensorInfo>,
    names: Option<&[String]>,
    side: &str,
) -> Result<Vec<(String, TensorInfo)>> {
    let (mut selected, mut seen) = (Vec::new(), HashSet::new());
    for name in names.map_or_else(|| declared.keys().collect(), |names| names.iter().collect::<Vec<_>>()) {
        ensure!(seen.insert(name), Input, "{side} {name} is named twice");
        let info =
            declared.get(name).cloned().unwrap_or_else(|| TensorInfo { tensor: name.clone(), ..TensorInfo::default() });
        let reference = Reference::parse(&info.tensor);
        if !nodes.contains_key(reference.node) || reference.is_control || reference.output.is_some() {
            ensure!(
                !declared.contains_key(name) || !info.tensor.is_empty(),
                Unsupported,
                "{side} {name} is sparse or ragged"
            );
            ensure!(!declared.contains_key(name), Model, "{side} {name} is {}, which the graph lacks", info.tensor);
            let wanted = reference.node.to_lowercase();
            let mut similar: Vec<&str> =
                nodes.keys().copied().filter(|node| node.to_lowercase().contains(&wanted)).collect();
            similar.sort_unstable_by_key(|node| (node.len(), *node));
            let known: Vec<&str> = declared.keys().map(String::as_str).chain(similar).collect();
            let hint = if known.is_empty() {
                "Name a node, as `name` or `name:0`".into()
            } else {
                format!("It has {}", list(known))
            };
            bail!(Input, "the model has no tensor {name} to use as an {side}. {hint}");
        }
        selected.push((name.clone(), info));
    }
    Ok(selected)
}

pub(super) fn list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let first: Vec<String> = names.by_ref().take(MAX_LISTED).map(|name| name.as_ref().to_owned()).collect();
    first.join(", ") + if names.next().is_some() { " and more" } else { "" }
}

/// The default outputs of a bare graph: the tensors that nothing uses, except for leftovers of freezing and control
/// flow.
fn unused_tensors(graph: &GraphDef, nodes: &HashMap<&str, &NodeDef>) -> Result<Vec<String>> {
    ensure!(!graph.nodes.is_empty(), Model, "the file holds no graph. It is damaged or not a model: export it again");
    if let Some(variable) = graph.nodes.iter().find(|node| variables::is_variable(node)) {
        // In a training graph the unused tensors are gradients and savers, which would be useless as outputs.
        return Err(variables::not_frozen(variable).with_remedy("If it is a SavedModel, name its `outputs`"));
    }
    let used: HashSet<&str> =
        graph.nodes.iter().flat_map(|node| &node.inputs).map(|input| Reference::parse(input).node).collect();
    let source_op = |node: &NodeDef| {
        let source = node.inputs.first().filter(|_| node.op == "Identity");
        source.and_then(|input| nodes.get(Reference::parse(input).node)).map_or("", |source| &source.op[..])
    };
    // Only the unused nodes of the highest rank become outputs, and rank 0 never does.
    let rank = |node: &NodeDef| match (&node.op[..], source_op(node)) {
        ("NoOp" | "Assert" | "PrintV2" | "Placeholder" | "PlaceholderWithDefault" | "Switch" | "Enter", _) => 0,
        (_, "Switch") => 0,
        (op, _) if op.contains("Summary") => 0,
        ("Const", _) => 1,
        (_, "Const") if node.name.ends_with("/read") || node.name.ends_with("/ReadVariableOp") => 1,
        ("Exit", _) => 2,
        _ => 3,
    };
    let unused = graph.nodes.iter().filter(|node| !used.contains(&*node.name));
    let best = unused.clone().map(rank).max().unwrap_or(0).max(1);
    let tensors = |node: &NodeDef| match ops::output_count(node) {
        1 => vec![node.name.to_string()],
        count => (0..count).map(|index| format!("{}:{index}", node.name)).collect(),
    };
    let (mut ends, mut bytes) = (Vec::new(), 0);
    for node in unused.filter(|node| rank(node) == best) {
        bytes += ops::output_count(node) * (64 + node.name.len());
        ensure!(bytes <= MAX_OUTPUT_NAME_BYTES, Input, "the graph has too many loose ends. Name its `outputs`");
        ends.extend(tensors(node));
    }
    Ok(ends)
}
