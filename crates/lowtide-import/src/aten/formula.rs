//! Formulas over the arguments of a call.

use lowtide_error::Result;
use lowtide_ir::{DType, NodeId};

use super::Call;
use super::dtype::floating;
use crate::formula::{self, Term, widened};

impl Call<'_, '_> {
    /// As [`formula::evaluate`].
    pub fn formula<const N: usize>(
        &mut self,
        dtype: DType,
        operands: [NodeId; N],
        formula: impl FnOnce([Term<'_>; N]) -> Term<'_>,
    ) -> Result<NodeId> {
        formula::evaluate(self.builder(), dtype, operands, formula)
    }

    /// A function of `self` whose result is a float even for integers.
    pub fn float_formula(&mut self, formula: impl FnOnce(Term<'_>) -> Term<'_>) -> Result<NodeId> {
        let x = self.node("self")?;
        self.formula(floating(self.dtype(x)), [x], |[x]| formula(x))
    }

    /// A formula of named tensors and numbers in `dtype`.
    pub fn formula_of<const N: usize>(
        &mut self,
        dtype: DType,
        names: [&str; N],
        formula: impl FnOnce([Term<'_>; N]) -> Term<'_>,
    ) -> Result<NodeId> {
        let nodes = names.iter().map(|name| self.operand(name, widened(dtype))).collect::<Result<Vec<_>>>()?;
        self.formula(dtype, std::array::from_fn(|index| nodes[index]), formula)
    }
}
