//! Lowers PyTorch's ATen operators to the IR, for both TorchScript and torch.export.
//!
//! To add an operator, add an entry to its family's table in [`ops`]. CONTRIBUTING.md has a worked example.
//!
//! Read the files in this order:
//!
//! 1. [`refusal`], [`dtype`] and [`number`] hold the shared errors, the element types, and Python's arithmetic.
//! 2. [`tensors`] models PyTorch's mutable, aliasing tensors on top of the immutable graph.
//! 3. [`signature`] binds a call's arguments to names, and [`call`] and [`formula`] let a lowering read them.
//! 4. [`entry`] defines a row of the operator tables, and [`ops`] holds the tables.
//! 5. [`catalogue`] finds an operator by name and runs it.

mod activation;
mod arithmetic;
mod attention;
mod call;
mod convert;
mod convolution;
mod dtype;
mod einsum;
mod factory;
mod formula;
mod indexing;
mod linear;
mod math;
mod metadata;
mod movement;
mod normalization;
pub(crate) mod number;
mod pooling;
mod recurrent;
mod reduction;
mod refusal;
mod resize;
mod scatter;
mod search;
mod signature;
mod slicing;
mod tensors;
mod view;

use std::collections::HashMap;

use call::Call;
pub(crate) use call::{describe, known_number};
pub(crate) use dtype::dtype_from_code;
use lowtide_error::{Result, bail};
use lowtide_ir::{NodeId, Tree};
use refusal::{EXPORT_IN_EVAL_MODE, value_dependent};

use crate::heap_size::heap_size;
pub(crate) use refusal::{EXPORT_UNQUANTISED, keeps_state, missing_operator, reject_renaming, uses_autocast};
pub(crate) use tensors::{StoredTensor, Tensor, Tensors};

/// An argument or result of an operator. Devices are strings, and element types are TorchScript's integer codes.
pub(crate) type Value = Tree<Tensor>;

const FAMILIES: &[&[Entry]] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    convert::OPERATORS,
    convolution::OPERATORS,
    einsum::OPERATORS,
    factory::OPERATORS,
    indexing::OPERATORS,
    linear::OPERATORS,
    math::OPERATORS,
    metadata::OPERATORS,
    movement::OPERATORS,
    normalization::OPERATORS,
    pooling::OPERATORS,
    recurrent::OPERATORS,
    reduction::OPERATORS,
    resize::OPERATORS,
    scatter::OPERATORS,
    search::OPERATORS,
    slicing::OPERATORS,
    view::OPERATORS,
];

/// One overload of an operator. Entries that share a name are tried in order, and the first whose signature fits is
/// used.
struct Entry {
    /// The operator's name and its aliases, separated by spaces. A name without a namespace is in `aten::`.
    names: &'static str,
    /// The parameters, in the notation of [`signature`](super::signature).
    signature: &'static str,
    lower: Lower,
}

type LowerToNode = fn(&mut Call) -> Result<NodeId>;

/// The function that lowers an entry, tagged with the strides that PyTorch gives its result.
#[derive(Clone, Copy)]
enum Lower {
    /// The result is a new tensor whose axes are ordered in memory like its operands'.
    Pointwise(LowerToNode),
    /// The result is a new tensor, which is contiguous if all operands are.
    Fresh(LowerToNode),
    /// The result is a new tensor, which is always contiguous.
    Dense(LowerToNode),
    /// The function wraps its own result, which may be a view, several tensors or a plain value.
    General(fn(&mut Call) -> Result<Value>),
}

/// An elementwise operator, such as `add` or `relu`.
const fn pointwise(names: &'static str, signature: &'static str, lower: LowerToNode) -> Entry {
    Entry { names, signature, lower: Lower::Pointwise(lower) }
}

/// An operator that returns one new tensor, such as `cat` or `conv2d`. This is the safe choice when in doubt.
const fn fresh(names: &'static str, signature: &'static str, lower: LowerToNode) -> Entry {
    Entry { names, signature, lower: Lower::Fresh(lower) }
}

/// An operator whose result is contiguous whatever the strides of its operands, such as `sum` or `zeros`.
const fn dense(names: &'static str, signature: &'static str, lower: LowerToNode) -> Entry {
    Entry { names, signature, lower: Lower::Dense(lower) }
}

/// An operator that returns a view, several tensors or a plain value, such as `transpose`, `topk` or `size`.
const fn general(names: &'static str, signature: &'static str, lower: fn(&mut Call) -> Result<Value>) -> Entry {
    Entry { names, signature, lower: Lower::General(lower) }
}

/// The PyTorch operators that lowtide computes, sorted. Their in-place and `out=` variants work too.
pub fn supported_operators() -> Vec<String> {
    let qualify = |name: &str| if name.contains("::") { name.to_owned() } else { format!("aten::{name}") };
    let mut names: Vec<String> = Catalogue::new().0.into_keys().map(qualify).collect();
    names.sort();
    names
}

/// All entries, indexed by name. It is built while a file is opened and then dropped, so that no memory outlives a
/// model.
pub(crate) struct Catalogue(HashMap<&'static str, Vec<&'static Entry>>);

/// The heap memory of a [`Catalogue`], rounded up.
pub(crate) const CATALOGUE_BYTES: usize = 96 << 10;

impl Catalogue {
    pub fn new() -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for entry in FAMILIES.iter().copied().flatten() {
            entry.names.split_whitespace().for_each(|name| by_name.entry(name).or_default().push(entry));
        }
        Self(by_name)
    }

    /// Looks up a name such as `aten::add`. An in-place name, such as `aten::add_` or `aten::__iand__`, finds the
    /// entries of its out-of-place form.
    pub fn find(&self, name: &str) -> Option<Binding> {
        let name = name.strip_prefix("aten::").unwrap_or(name);
        let bind = |name: &str, in_place| {
            self.0.get_key_value(name).map(|(name, overloads)| Binding { name, overloads: overloads.clone(), in_place })
        };
        bind(name, false).or_else(|| match name.strip_prefix("__i") {
            Some(rest) => bind(&format!("__{rest}"), true),
            None => bind(name.strip_suffix('_')?, true),
        })
    }
}

/// The overloads of the operator that a name in the model refers to.
pub(crate) struct Binding {
    name: &'static str,
    overloads: Vec<&'static Entry>,
    in_place: bool,
}

impl Binding {
    /// Whether the operator runs only on constants, because its result's shape depends on values. `lowtide inspect`
    /// lists such an operator as missing.
    pub fn needs_constants(&self) -> bool {
        matches!(self.name, "nonzero" | "nonzero_numpy" | "argwhere" | "masked_select")
    }

    /// Picks the overload that fits the arguments, and lowers it. For an in-place or `out=` call, the result is then
    /// written to the target tensor.
    pub fn call(
        &self,
        tensors: &mut Tensors,
        positional: Vec<Value>,
        mut keywords: Vec<(&str, Value)>,
    ) -> Result<Value> {
        tensors.builder.budget().spend(96 * self.overloads.len() + 32 * (positional.len() + keywords.len()))?;
        let out = keywords.iter().position(|(name, _)| *name == "out").map(|index| keywords.remove(index).1);
        let first = positional.first().and_then(Value::tensor).copied();
        let Some(entry) = self.overloads.iter().find(|entry| signature::fits(entry.signature, &positional, &keywords))
        else {
            let keywords = keywords.iter().map(|(name, value)| format!("{name}={}", describe(value)));
            let given: Vec<String> = positional.iter().map(|value| describe(value).into()).chain(keywords).collect();
            bail!(Unsupported, "lowtide lacks the form of this operator that takes ({})", given.join(", "));
        };
        if let Some(Value::Tensor(out)) = out
            && signature::is_factory(entry.signature)
        {
            keywords.retain(|(name, _)| *name != "dtype");
            keywords.push(("dtype", Value::Int(dtype::dtype_code(tensors.dtype(out)))));
        }
        let mut call = Call::new(self.name, tensors, signature::bind(entry.signature, positional, keywords))?;
        let result = match entry.lower {
            Lower::Pointwise(lower) => lower(&mut call).map(|node| call.pointwise_result(node)),
            Lower::Fresh(lower) => lower(&mut call).map(|node| call.fresh_result(node)),
            Lower::Dense(lower) => lower(&mut call).map(|node| call.dense_result(node)),
            Lower::General(lower) => lower(&mut call),
        }?;
        let target = match (&out, first) {
            (Some(Value::Tensor(out)), _) => *out,
            (None, Some(first)) if self.in_place => first,
            (None | Some(Value::None), _) if !self.in_place => return Ok(result),
            _ => bail!(Model, "the target of an in-place operator is not a tensor"),
        };
        let Value::Tensor(result) = result else { bail!(Unsupported, "lowtide lacks this in-place form") };
        if self.in_place && tensors.share_memory(target, result) {
            tensors.rebind(target, result);
        } else {
            tensors.store(target, result, out.is_some())?;
        }
        Ok(Value::Tensor(target))
    }
}

heap_size! {
    Binding { overloads }
}
