//! Shorthands that evaluate an elementwise [`formula`] on the arguments of a [`Call`].

use lowtide_error::Result;
use lowtide_ir::{DType, NodeId};

use super::call::Call;
use super::dtype::floating;
use crate::formula::{self, Term, widened};

impl Call<'_, '_> {
    /// Evaluates a formula on nodes, as [`formula::evaluate`] does.
    pub fn formula<const N: usize>(
        &mut self,
        dtype: DType,
        operands: [NodeId; N],
        formula: impl FnOnce([Term<'_>; N]) -> Term<'_>,
    ) -> Result<NodeId> {
        formula::evaluate(self.builder(), dtype, operands, formula)
    }

    /// Evaluates a formula on the argument `self`. An integer tensor is converted to f32 first.
    pub fn float_formula(&mut self, formula: impl FnOnce(Term<'_>) -> Term<'_>) -> Result<NodeId> {
        let x = self.node("self")?;
        self.formula(floating(self.dtype(x)), [x], |[x]| formula(x))
    }

    /// Evaluates a formula on the named arguments, which may be tensors or numbers, in `dtype`.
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
