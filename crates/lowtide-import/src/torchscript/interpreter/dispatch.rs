//! Dispatches an operator call: to a built-in if one accepts the arguments, and otherwise to its ATen lowering.

use lowtide_error::Result;
use lowtide_ir::Tree;

use super::{Interpreter, Keywords};
use crate::aten;
use crate::torchscript::builtins::text;
use crate::torchscript::heap::Value;
use crate::torchscript::syntax::Operator;
use crate::torchscript::upgrade;

impl Interpreter<'_, '_> {
    /// Runs an operator. It is never inlined, so that its large stack frame is not part of the interpreter's recursion.
    #[inline(never)]
    pub fn apply(&mut self, operator: &Operator, positional: &[Value], keywords: &Keywords<'_>) -> Result<Value> {
        let text_len = |value: &Value| if let Value::Str(text) = value { text.len() } else { 0 };
        self.heap.budget.spend(16 + positional.iter().map(text_len).sum::<usize>() / 8)?;
        // Indexing an object means a `ModuleList` or `ModuleDict`, whose items are stored as attributes.
        if let ("aten::__getitem__", [modules @ Value::Object(_), key]) = (operator.name.as_str(), positional) {
            let name = text::to_str(&mut self.heap, key)?;
            return self.attribute(modules, &name);
        }
        if let Some(builtin) = &operator.builtin
            && (keywords.is_empty() || operator.lowering.is_none())
            && let Some(result) = builtin.call(&mut self.heap, positional)?
        {
            return Ok(result);
        }
        let Some(lowering) = &operator.lowering else { return Err(aten::missing_operator(&operator.name)) };
        let mut lease = self.heap.budget.lease(0)?;
        let mut export = |value| self.heap.export_leased(value, &mut lease);
        let mut positional = positional.iter().map(&mut export).collect::<Result<Vec<_>>>()?;
        let keywords = keywords.iter().map(|(name, value)| Ok((*name, export(value)?)));
        let mut keywords = keywords.collect::<Result<Vec<_>>>()?;
        // A trace stores the 0.5 of `x * 0.5` as an f64 tensor. PyTorch turns it back into a number, which has a lower
        // priority in type promotion.
        if let [Tree::Tensor(_), other @ Tree::Tensor(_), ..] = &mut positional[..]
            && other.tensor().is_some_and(|tensor| self.scalar_constants.contains(tensor))
            && matches!(operator.name.as_str(), "aten::add" | "aten::sub" | "aten::mul" | "aten::div")
        {
            *other = aten::number::to_value(aten::known_number(&mut self.tensors, other)?);
        }
        upgrade::upgrade(self.module.version, &operator.name, &self.tensors, &mut positional, &mut keywords);
        let result = lowering.call(&mut self.tensors, positional, keywords)?;
        self.heap.import(&result, &mut |&tensor| tensor)
    }
}
