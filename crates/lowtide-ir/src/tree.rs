//! The nested structure of a model's arguments and results, like a pytree in PyTorch or JAX.

/// Tensors of type `T` and plain values, nested in tuples, lists and dicts as the source program nests them.
#[derive(Clone, Debug, PartialEq)]
pub enum Tree<T> {
    Tensor(T),
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(String),
    Tuple(Vec<Tree<T>>),
    List(Vec<Tree<T>>),
    /// Key and value pairs in insertion order. Keys are plain values, never tensors.
    Dict(Vec<(Tree<T>, Tree<T>)>),
}

impl<T> Tree<T> {
    /// Converts each tensor and preserves the nesting, stopping at the first error. Tensors are visited in the order of
    /// [`Tree::tensors`].
    pub fn try_map<'a, U, E>(&'a self, convert: &mut impl FnMut(&'a T) -> Result<U, E>) -> Result<Tree<U>, E> {
        Ok(match self {
            Self::Tensor(tensor) => Tree::Tensor(convert(tensor)?),
            Self::None => Tree::None,
            Self::Bool(value) => Tree::Bool(*value),
            Self::Int(value) => Tree::Int(*value),
            Self::Float(value) => Tree::Float(*value),
            Self::Str(value) => Tree::Str(value.clone()),
            Self::Tuple(items) => {
                Tree::Tuple(items.iter().map(|item| item.try_map(convert)).collect::<Result<_, E>>()?)
            }
            Self::List(items) => Tree::List(items.iter().map(|item| item.try_map(convert)).collect::<Result<_, E>>()?),
            Self::Dict(entries) => Tree::Dict(
                entries
                    .iter()
                    .map(|(key, value)| Ok((key.try_map(convert)?, value.try_map(convert)?)))
                    .collect::<Result<_, E>>()?,
            ),
        })
    }

    /// Converts each tensor and preserves the nesting.
    pub fn map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> U) -> Tree<U> {
        let Ok(tree) = self.try_map(&mut |tensor| Ok::<_, std::convert::Infallible>(convert(tensor)));
        tree
    }

    /// Calls `visit` on every tensor, depth first, without allocating.
    pub fn for_each<'a>(&'a self, visit: &mut impl FnMut(&'a T)) {
        match self {
            Self::Tensor(tensor) => visit(tensor),
            Self::Tuple(items) | Self::List(items) => items.iter().for_each(|item| item.for_each(visit)),
            Self::Dict(entries) => entries.iter().for_each(|(key, value)| {
                key.for_each(visit);
                value.for_each(visit);
            }),
            _ => {}
        }
    }

    /// Returns every tensor, depth first.
    pub fn tensors(&self) -> Vec<&T> {
        let mut found = Vec::new();
        self.for_each(&mut |tensor| found.push(tensor));
        found
    }

    /// Returns the tensor if the tree is a single tensor.
    pub fn tensor(&self) -> Option<&T> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Looks up a string key, if the tree is a dict.
    pub fn get(&self, name: &str) -> Option<&Self> {
        let Self::Dict(entries) = self else { return None };
        entries.iter().find(|(key, _)| matches!(key, Self::Str(key) if key == name)).map(|(_, value)| value)
    }
}
