//! PyTorch's operators in lowtide's, shared by TorchScript and torch.export.
//!
//! Each family of operators is a file with a table. An entry gives names, a signature (see [`signature`]) and a
//! function. In-place and `out=` variants need no entry: [`Binding::call`] derives them.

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

/// An argument or result. Devices are strings, and dtypes are TorchScript's codes.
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

/// One overload. Entries that share a name are tried in order.
struct Entry {
    /// Separated by spaces. Those without a namespace are in `aten::`.
    names: &'static str,
    signature: &'static str,
    lower: Lower,
}

type LowerToNode = fn(&mut Call) -> Result<NodeId>;

/// The variants differ in the strides that PyTorch gives the result, which decide what later aliases it.
#[derive(Clone, Copy)]
enum Lower {
    /// A new tensor with its axes ordered in memory as the operands' are.
    Pointwise(LowerToNode),
    /// A new tensor that is contiguous if all operands are.
    Fresh(LowerToNode),
    /// A new tensor that is always contiguous.
    Dense(LowerToNode),
    /// Anything else: views, several tensors, or plain values.
    General(fn(&mut Call) -> Result<Value>),
}

const fn pointwise(names: &'static str, signature: &'static str, lower: LowerToNode) -> Entry {
    Entry { names, signature, lower: Lower::Pointwise(lower) }
}

const fn fresh(names: &'static str, signature: &'static str, lower: LowerToNode) -> Entry {
    Entry { names, signature, lower: Lower::Fresh(lower) }
}

const fn dense(names: &'static str, signature: &'static str, lower: LowerToNode) -> Entry {
    Entry { names, signature, lower: Lower::Dense(lower) }
}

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

/// The tables by name. Built for each file and then dropped, so that nothing outlives a model.
pub(crate) struct Catalogue(HashMap<&'static str, Vec<&'static Entry>>);

/// What a [`Catalogue`] takes on the heap.
pub(crate) const CATALOGUE_BYTES: usize = 96 << 10;

impl Catalogue {
    pub fn new() -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for entry in FAMILIES.iter().copied().flatten() {
            entry.names.split_whitespace().for_each(|name| by_name.entry(name).or_default().push(entry));
        }
        Self(by_name)
    }

    /// Looks up a name such as `aten::add_`.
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

/// An operator's overloads.
pub(crate) struct Binding {
    name: &'static str,
    overloads: Vec<&'static Entry>,
    in_place: bool,
}

impl Binding {
    /// It runs on constants only, since its result's shape depends on values. Reports list it as missing.
    pub fn needs_constants(&self) -> bool {
        matches!(self.name, "nonzero" | "nonzero_numpy" | "argwhere" | "masked_select")
    }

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
