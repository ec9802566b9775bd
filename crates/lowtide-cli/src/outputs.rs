//! Flattens a model's result into a list of named outputs, and reads their elements without copying them.

use std::borrow::Cow;
use std::collections::HashSet;

use lowtide::{Array, DType, Device, Result, Scalar, Tensor, TensorType, Tree, Value};

/// The number of elements that are converted at a time, so that no result is held twice.
const PIECE_ELEMENTS: usize = 1 << 14;

/// Lists the tensors and plain values of a result in order, under names that are unique and the same in every run.
///
/// A bare result is `output`. The items of a tuple or list are `output_0` and so on, and those of a dict have their
/// keys. Deeper items add `_` and their own index or key.
pub fn named<T>(result: &Tree<T>) -> Vec<(String, &Tree<T>)> {
    let (mut leaves, mut taken) = (Vec::new(), HashSet::new());
    collect(result, None, &mut leaves);
    for (name, _) in &mut leaves {
        while !taken.insert(name.clone()) {
            name.push('_');
        }
    }
    leaves
}

fn collect<'a, T>(tree: &'a Tree<T>, name: Option<&str>, leaves: &mut Vec<(String, &'a Tree<T>)>) {
    let own = name.unwrap_or("output");
    match tree {
        Tree::Tuple(items) | Tree::List(items) => {
            items.iter().enumerate().for_each(|(index, item)| collect(item, Some(&format!("{own}_{index}")), leaves));
        }
        Tree::Dict(entries) => {
            for (index, (key, item)) in entries.iter().enumerate() {
                let name = match key {
                    Tree::Str(key) if name.is_none() => key.clone(),
                    Tree::Str(key) => format!("{own}_{key}"),
                    Tree::Int(key) => format!("{own}_{key}"),
                    _ => format!("{own}_{index}"),
                };
                collect(item, Some(&name), leaves);
            }
        }
        leaf => leaves.push((own.to_owned(), leaf)),
    }
}

/// The outputs of one call, each with its name.
pub type Outputs<'a> = Vec<(String, Output<'a>)>;

pub enum Output<'a> {
    /// A tensor, or a plain number as a tensor with no axes.
    Array(Elements<'a>),
    Text(&'a str),
    None,
}

pub fn outputs_of<'a>(result: &'a Value) -> Result<Outputs<'a>> {
    let number =
        |array: Array| Output::Array(Elements { ty: array.ty().clone(), bytes: array.bytes().to_vec().into() });
    let output = |leaf: &'a Value| -> Result<_> {
        Ok(match leaf {
            Tree::Tensor(tensor) => Output::Array(Elements::of(tensor)?),
            Tree::Bool(value) => number(Array::scalar(DType::Bool, *value)),
            Tree::Int(value) => number(Array::scalar(DType::I64, *value)),
            Tree::Float(value) => number(Array::scalar(DType::F64, *value)),
            Tree::Str(text) => Output::Text(text),
            _ => Output::None,
        })
    };
    named(result).into_iter().map(|(name, leaf)| Ok((name, output(leaf)?))).collect()
}

pub fn arrays<'a>(outputs: &'a Outputs) -> impl Iterator<Item = (&'a str, &'a Elements<'a>)> {
    outputs.iter().filter_map(|(name, output)| match output {
        Output::Array(elements) => Some((name.as_str(), elements)),
        _ => None,
    })
}

/// Returns the outputs that one input of a batch would have had alone. Every array must have that row on its first
/// axis.
pub fn row_of<'a>(outputs: &'a Outputs, row: usize) -> Outputs<'a> {
    let part = |output: &'a Output| match output {
        Output::Array(Elements { ty, bytes }) => {
            let ty = TensorType { dtype: ty.dtype, shape: [&[1], &ty.shape[1..]].concat() };
            Output::Array(Elements { bytes: bytes[row * ty.bytes()..][..ty.bytes()].into(), ty })
        }
        Output::Text(text) => Output::Text(text),
        Output::None => Output::None,
    };
    outputs.iter().map(|(name, output)| (name.clone(), part(output))).collect()
}

/// Row-major elements on the host.
pub struct Elements<'a> {
    ty: TensorType,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Elements<'a> {
    /// Borrows a tensor's elements, or copies them if they are on a GPU.
    fn of(tensor: &'a Tensor) -> Result<Self> {
        if tensor.device() == Device::Cpu {
            return Ok(Self { ty: tensor.ty(), bytes: tensor.as_bytes()?.into() });
        }
        let mut bytes = vec![0; tensor.bytes()];
        tensor.copy_to(&mut bytes)?;
        Ok(Self { ty: tensor.ty(), bytes: bytes.into() })
    }

    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns all the elements in order, as a series of short one-dimensional arrays.
    pub fn pieces(&self) -> impl Iterator<Item = Array> {
        let dtype = self.ty.dtype;
        self.bytes.chunks(PIECE_ELEMENTS * dtype.size()).map(move |bytes| {
            let mut piece = Array::zeros(TensorType { dtype, shape: vec![bytes.len() / dtype.size()] });
            piece.bytes_mut().copy_from_slice(bytes);
            piece
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = Scalar> {
        self.pieces().flat_map(|piece| (0..piece.ty().elements()).map(move |index| piece.get(index)))
    }
}
