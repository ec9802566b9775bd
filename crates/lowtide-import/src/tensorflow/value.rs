//! The values that flow along a TensorFlow graph's edges while it is traced.

use std::rc::Rc;
use std::sync::Arc;

use lowtide_error::{Error, Result, bail, ensure, error};
use lowtide_ir::{Array, Builder, DType, Lease, NodeId};

use super::proto::PartialShape;

/// The most elements in a shape, axis list or the like.
const MAX_KNOWN_ELEMENTS: usize = 1 << 16;

#[derive(Clone)]
pub(super) enum Value {
    /// A tensor, or a handle to a variable. The two can be the same because variables never change.
    Tensor(NodeId),
    /// A tensor list. Every write makes a new list, so each holds a lease for its own memory.
    List(Rc<(List, Lease)>),
    /// A value that cannot be computed. The error is raised only if an output or a check needs it.
    Unavailable(Rc<Error>),
    /// A constant string, which can be an assertion's message. Anywhere else it is unavailable, with this error.
    Text(Rc<(Arc<str>, Error)>),
    /// The output of a `Switch` that was not taken.
    Dead,
}

/// A `TensorList` or `TensorArray`.
#[derive(Clone)]
pub(super) struct List {
    /// An item is `None` if it was never written, and then reads as zeros.
    pub items: Vec<Option<NodeId>>,
    pub dtype: DType,
    pub item_shape: PartialShape,
    /// Whether writing past the end makes the list longer.
    pub grows: bool,
}

impl Value {
    pub fn tensor(&self) -> Result<NodeId> {
        match self {
            Self::Tensor(id) => Ok(*id),
            Self::List(_) => bail!(Unsupported, "a tensor list stands where a tensor is needed"),
            Self::Unavailable(error) => Err(Error::clone(error)),
            Self::Text(text) => Err(text.1.clone()),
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
}

pub(super) fn depends_on_values() -> Error {
    error!(Unsupported, "a shape, branch or loop depends on the values in an input, so memory cannot be planned")
        .with_remedy("Choose `outputs` that come before this node, and do the rest outside the model")
}
