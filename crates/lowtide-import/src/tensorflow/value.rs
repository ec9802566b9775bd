//! What flows along a graph's edges while it is traced.

use std::collections::HashSet;
use std::rc::Rc;

use lowtide_ir::{Array, Builder, DType, Error, NodeId, Op, Result, bail, ensure, error};

use super::proto::PartialShape;

/// The most elements in a shape, axis list or the like.
const MAX_KNOWN_ELEMENTS: usize = 1 << 16;

#[derive(Clone)]
pub(super) enum Value {
    /// Also a handle to a variable, since nothing may assign to one.
    Tensor(NodeId),
    List(Rc<List>),
    /// Something that cannot be computed, such as a string. It is an error only if an output needs it: assertions are
    /// full of these.
    Unavailable(Rc<Error>),
    /// The output of a `Switch` that was not taken.
    Dead,
}

/// A `TensorList` or `TensorArray`.
#[derive(Clone)]
pub(super) struct List {
    /// `None` where nothing was written, which reads as zeros.
    pub items: Vec<Option<NodeId>>,
    pub dtype: DType,
    pub item_shape: PartialShape,
    /// Writing past the end makes it longer.
    pub grows: bool,
}

impl Value {
    pub fn tensor(&self) -> Result<NodeId> {
        match self {
            Self::Tensor(id) => Ok(*id),
            Self::List(_) => bail!(Unsupported, "a tensor list stands where a tensor is needed"),
            Self::Unavailable(error) => Err(Error::clone(error)),
            Self::Dead => bail!(Input, "the tensor lies in a branch that is not taken"),
        }
    }

    /// The elements of an operand that decides a shape or a branch.
    pub fn known(&self, builder: &Builder) -> Result<Array> {
        let id = self.tensor()?;
        let ty = builder.ty(id);
        ensure!(ty.elements() <= MAX_KNOWN_ELEMENTS, Unsupported, "a tensor of type {ty} is too large for a setting");
        builder.value(id)?.ok_or_else(depends_on_values)
    }

    /// At least as many steps as [`Value::known`] takes. A constant is a recipe, and a bad file can ask for any.
    pub fn cost_to_know(&self, builder: &Builder) -> usize {
        let Self::Tensor(id) = *self else { return 0 };
        let (mut cost, mut pending, mut seen) = (0usize, vec![id], HashSet::new());
        while let Some(id) = pending.pop() {
            let node = builder.node(id);
            let Some(constant) = &node.constant else { return 0 };
            let elements = node.ty.elements();
            cost = cost.saturating_add(elements);
            if !constant.is_streamed() {
                pending.extend(node.operands.iter().filter(|&&operand| seen.insert(operand)));
                if let Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } = node.op {
                    let read = node.operands.iter().map(|&operand| builder.ty(operand).elements()).sum();
                    cost = cost.saturating_add(elements.saturating_mul(read));
                }
            }
        }
        cost
    }
}

pub(super) fn depends_on_values() -> Error {
    error!(Unsupported, "a shape, branch or loop depends on the values in an input, so memory cannot be planned")
        .with_remedy("Choose `outputs` that come before this node, and do the rest outside the model")
}
