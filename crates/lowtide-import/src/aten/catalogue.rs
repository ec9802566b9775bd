//! Finds a PyTorch operator by name, picks the overload that fits a call, and runs its lowering.
//!
//! The in-place and `out=` variants of an operator need no entries of their own. [`Binding::call`] computes the
//! ordinary result, and writes it to the target tensor.

use std::collections::HashMap;

use lowtide_error::{Result, bail};

use super::call::{Call, describe};
use super::entry::{Entry, Lower};
use super::ops::FAMILIES;
use super::tensors::{Tensors, Value};
use super::{dtype, signature};
use crate::heap_size::heap_size;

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
            Lower::OutOfPlace(lower) => lower(&mut call).map(|node| call.out_of_place_result(node)),
            Lower::Contiguous(lower) => lower(&mut call).map(|node| call.contiguous_result(node)),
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
