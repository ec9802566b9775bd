//! Names a model's results, and saves them.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use lowtide::{Array, DType, Result, ShapeText, Tensor, TensorType, Tree};
use lowtide_ir::{bail, ensure, error};

use crate::files::{npy, npz};

/// The tensors and plain values of a result, in order, under names that are unique and the same in every run.
///
/// A bare result is `output`, the items of a tuple or list are `output_0` and so on, and those of a dict have their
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

pub enum Output {
    /// A tensor, or a plain number as a tensor with no axes.
    Array(Array),
    Text(String),
    None,
}

impl Output {
    pub fn from_leaf(leaf: &Tree<Tensor>) -> Result<Self> {
        Ok(match leaf {
            Tree::Tensor(tensor) => Self::Array(tensor.to_array()?),
            Tree::Bool(value) => Self::Array(Array::scalar(DType::Bool, *value)),
            Tree::Int(value) => Self::Array(Array::scalar(DType::I64, *value)),
            Tree::Float(value) => Self::Array(Array::scalar(DType::F64, *value)),
            Tree::Str(text) => Self::Text(text.clone()),
            _ => Self::None,
        })
    }
}

/// The file that `-o` names, and the results of the calls so far.
pub struct OutputFile {
    path: PathBuf,
    is_archive: bool,
    arrays: Vec<(String, Vec<Array>)>,
}

impl OutputFile {
    pub fn new(path: &Path) -> Result<Self> {
        let is_archive = match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "npy" || extension == "npz" => extension == "npz",
            _ => {
                bail!(Input, "{} has no known ending. Use .npy for one result, or .npz for any number", path.display())
            }
        };
        Ok(Self { path: path.to_owned(), is_archive, arrays: Vec::new() })
    }

    pub fn add(&mut self, outputs: Vec<(String, Output)>) {
        for (name, output) in outputs {
            let Output::Array(array) = output else { continue };
            match self.arrays.iter_mut().find(|(known, _)| *known == name) {
                Some((_, parts)) => parts.push(array),
                None => self.arrays.push((name, vec![array])),
            }
        }
    }

    pub fn save(self) -> Result<()> {
        let (path, count) = (self.path.display(), self.arrays.len());
        ensure!(
            self.is_archive || count == 1,
            Input,
            "the model gives {count} arrays, and {path} can hold one. Use .npz"
        );
        let joined = self.arrays.into_iter().map(|(name, parts)| Ok((name, join(parts)?)));
        let arrays = joined.collect::<Result<Vec<_>>>()?;
        let write = || {
            let mut file = BufWriter::new(File::create(&self.path)?);
            if self.is_archive { npz::write(&arrays, &mut file) } else { npy::write(&arrays[0].1, &mut file) }?;
            file.flush()
        };
        write().map_err(|cause| error!(Input, "cannot write {path}: {cause}"))
    }
}

/// The results of several calls along their first axis, as one batch would have given them.
fn join(mut parts: Vec<Array>) -> Result<Array> {
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    let TensorType { dtype, mut shape } = parts[0].ty().clone();
    if let Some(other) = parts.iter().find(|part| part.shape() != shape) {
        let (first, other) = (ShapeText(&shape), ShapeText(other.shape()));
        bail!(
            Input,
            "results of shapes {first} and {other} cannot be joined in one file. Give the pictures one --size"
        );
    }
    match shape.first_mut() {
        Some(rows) => *rows *= parts.len(),
        None => shape.push(parts.len()),
    }
    let bytes: Vec<&[u8]> = parts.iter().map(Array::bytes).collect();
    Array::from_bytes(TensorType::new(dtype, shape)?, &bytes.concat())
}
