//! Checks a caller's arguments against the types, size ranges and guards that the export assumed.
//!
//! An exported graph is valid only for such inputs. Symbolic sizes get their values from the arguments' shapes, and the
//! guards are then evaluated with those values.

use std::collections::HashMap;

use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Budget, Builder, NodeId, Tree};

use super::schema::{self, Argument, CallSignature, Graph, NamedTuple, Range, Size};
use super::tree_spec::{TreeSpec, key_text};
use super::{run, symbolic};
use crate::aten::{Tensors, Value, describe};
use crate::heap_size::{HeapSize, heap_size};
use crate::program::{Dimension, Parameter};

const EXPORT_DYNAMIC: &str = "Pass a shape that it accepts, or export the model again with other `dynamic_shapes`";

/// What the export expects at one leaf of its arguments.
enum Leaf {
    Tensor(lowtide_ir::DType, Vec<Size>),
    Integer(Size),
    /// A value that is not a tensor. The example's value was built into the graph, so no other is accepted.
    Fixed(Value),
}

/// The declared inputs of an exported program.
pub(super) struct Inputs {
    arguments: Vec<(String, TreeSpec)>,
    /// Each leaf, with the expressions by which guards may refer to it, such as `L['x']`.
    leaves: Vec<(Vec<String>, Leaf)>,
    pub ranges: HashMap<String, Range>,
    pub guards: Vec<String>,
}

impl Inputs {
    pub fn new(
        signature: &CallSignature,
        named_tuples: &HashMap<String, NamedTuple>,
        graph: &Graph,
        flat: &[&Argument],
        budget: &Budget,
    ) -> Result<Self> {
        let damaged = || error!(Model, "the call signature does not match the graph. Export the model again");
        let TreeSpec::Tuple(parts, _) = TreeSpec::parse(&signature.in_spec, named_tuples, budget)? else {
            return Err(damaged());
        };
        let Ok([TreeSpec::Tuple(positional, _), TreeSpec::Dict(keywords)]) = <[_; 2]>::try_from(parts) else {
            return Err(damaged());
        };
        let (mut arguments, mut paths) = (Vec::new(), Vec::new());
        let names = signature.forward_arg_names.as_deref().unwrap_or_default();
        let positional = positional.into_iter().enumerate().map(|(n, tree_spec)| {
            (names.get(n).cloned().unwrap_or_else(|| format!("input{n}")), format!("L['args'][{n}]"), tree_spec)
        });
        let keywords = keywords
            .into_iter()
            .map(|(key, tree_spec)| (key_text(&key), format!("L['kwargs']['{}']", key_text(&key)), tree_spec));
        for (name, variadic, tree_spec) in positional.chain(keywords) {
            tree_spec.charge_for_paths(name.len(), budget)?;
            for (named, variadic) in
                tree_spec.paths(&format!("L['{name}']")).into_iter().zip(tree_spec.paths(&variadic))
            {
                paths.push(vec![named, variadic, format!("L['flat_args'][{}]", paths.len())]);
            }
            arguments.push((name, tree_spec));
        }
        if paths.len() != flat.len() {
            return Err(damaged());
        }
        let leaves = flat.iter().map(|argument| leaf(graph, argument, budget)).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            arguments,
            leaves: paths.into_iter().zip(leaves).collect(),
            ranges: HashMap::new(),
            guards: Vec::new(),
        })
    }

    pub fn parameters(&self) -> Vec<Parameter> {
        let mut first_leaf = 0;
        let describe = |(name, tree_spec): &(String, TreeSpec)| {
            let leaf = self.leaves.get(first_leaf).map(|(_, leaf)| leaf);
            first_leaf += tree_spec.paths("").len();
            let plain = |annotation: &str| Parameter {
                name: name.clone(),
                annotation: Some(annotation.into()),
                ..Parameter::default()
            };
            match (tree_spec.annotation(), leaf) {
                (None, Some(Leaf::Tensor(dtype, sizes))) => tensor_parameter(name, *dtype, sizes),
                (None, Some(Leaf::Integer(_))) => Parameter { decides_shape: true, ..plain("int") },
                (None, Some(Leaf::Fixed(value))) => {
                    Parameter { optional: true, decides_shape: true, ..plain(describe(value)) }
                }
                (annotation, _) => plain(annotation.unwrap_or_default()),
            }
        };
        self.arguments.iter().map(describe).collect()
    }

    /// Checks `arguments`, and returns them flattened in the order of the graph's user inputs.
    pub fn bind(&self, tensors: &mut Tensors, arguments: &[Option<Tree<NodeId>>]) -> Result<Vec<Value>> {
        ensure!(
            arguments.len() <= self.arguments.len(),
            Input,
            "the model takes {} arguments, not {}",
            self.arguments.len(),
            arguments.len()
        );
        let (mut sizes, mut values) = (Sizes { inputs: self, known: HashMap::new(), is_example: true }, Vec::new());
        for (index, (name, tree_spec)) in self.arguments.iter().enumerate() {
            let (mut given, place) = (Vec::new(), format!("the argument `{name}`"));
            tree_spec
                .flatten(arguments.get(index).and_then(Option::as_ref), &mut given)
                .map_err(|error| error.at(&place))?;
            for given in given {
                let (paths, leaf) = &self.leaves[values.len()];
                values.push(sizes.bind_leaf(tensors, paths, leaf, given).map_err(|error| error.at(&place))?);
            }
        }
        for guard in &self.guards {
            tensors.builder.budget().spend(32 * guard.len())?;
            match symbolic::evaluate(guard, &|name| sizes.known.get(name).copied()) {
                Some(holds) => {
                    ensure!(holds.to_bool(), Input, "the model was exported for inputs where {guard}. {EXPORT_DYNAMIC}")
                }
                None => ensure!(
                    sizes.is_example,
                    Unsupported,
                    "the guard {guard} cannot be checked. Use the shapes that the model was exported with"
                ),
            }
        }
        Ok(values)
    }
}

pub(super) fn tensor_parameter(name: &str, dtype: lowtide_ir::DType, sizes: &[Size]) -> Parameter {
    let dimension = |size: &Size| match size {
        Size::Fixed(size) => Dimension::Fixed(*size as usize),
        Size::Symbolic { expr_str, .. } => Dimension::Free(
            symbolic::symbol(expr_str).filter(|_| expr_str.starts_with("Symbol")).unwrap_or_default().to_owned(),
        ),
    };
    Parameter {
        name: name.to_owned(),
        dtype: Some(dtype),
        shape: Some(sizes.iter().map(dimension).collect()),
        ..Parameter::default()
    }
}

fn leaf(graph: &Graph, argument: &Argument, budget: &Budget) -> Result<Leaf> {
    let untyped = |name: &str| error!(Model, "the input `{name}` has no type. Export the model again");
    Ok(match argument {
        Argument::Tensor(tensor) => {
            let meta = graph.tensor_values.get(&tensor.name).ok_or_else(|| untyped(&tensor.name))?;
            meta.charge_for_copy(budget)?;
            Leaf::Tensor(schema::dtype(meta.dtype)?, meta.sizes.clone())
        }
        Argument::Either(inner) => leaf(graph, inner, budget)?,
        Argument::Variable(name) => {
            let size = graph.sym_int_values.get(name).ok_or_else(|| untyped(name))?;
            size.charge_for_copy(budget).map(|()| Leaf::Integer(size.clone()))?
        }
        constant => Leaf::Fixed(run::value(constant, &HashMap::new())?),
    })
}

/// The sizes of one call.
struct Sizes<'a> {
    inputs: &'a Inputs,
    /// The value of each symbol, and of each expression by which guards refer to a size.
    known: HashMap<String, i64>,
    /// Whether all sizes equal those of the export's example. If so, a guard that cannot be evaluated must hold.
    is_example: bool,
}

impl Sizes<'_> {
    fn bind_leaf(
        &mut self,
        tensors: &mut Tensors,
        paths: &[String],
        leaf: &Leaf,
        given: Option<&Tree<NodeId>>,
    ) -> Result<Value> {
        match (leaf, given) {
            (Leaf::Fixed(value), None) => Ok(value.clone()),
            (_, None) => bail!(Input, "it is missing"),
            (Leaf::Tensor(dtype, sizes), Some(&Tree::Tensor(node))) => {
                let ty = tensors.builder.ty(node).clone();
                let expected: Vec<String> =
                    sizes.iter().map(|size| size.fixed().map_or("?".into(), |size| size.to_string())).collect();
                let suits = ty.dtype == *dtype && ty.rank() == sizes.len();
                let suits = suits
                    && sizes
                        .iter()
                        .zip(&ty.shape)
                        .all(|(size, &given)| size.fixed().is_none_or(|size| size == given as i64));
                ensure!(
                    suits,
                    Input,
                    "the model was exported for {}:{dtype}, but was given {ty}. {EXPORT_DYNAMIC}",
                    expected.join("x")
                );
                for (axis, (size, &given)) in sizes.iter().zip(&ty.shape).enumerate() {
                    self.bind_size(size, given as i64).map_err(|error| error.at(format_args!("axis {axis}")))?;
                    self.known.extend(paths.iter().map(|path| (format!("{path}.size()[{axis}]"), given as i64)));
                }
                Ok(Value::Tensor(tensors.contiguous(node)))
            }
            (Leaf::Tensor(..), Some(other)) => bail!(Input, "expected Tensor, but was given {}", describe(other)),
            (Leaf::Integer(size), Some(given)) => {
                let Value::Int(given) = plain(tensors.builder, given)? else {
                    bail!(Input, "expected int, but was given {}", describe(given))
                };
                self.bind_size(size, given)?;
                self.known.extend(paths.iter().map(|path| (path.clone(), given)));
                Ok(Value::Int(given))
            }
            (Leaf::Fixed(value), Some(given)) => {
                let given = plain(tensors.builder, given)?;
                let is_same =
                    given == *value || matches!((&given, value), (&Value::Int(a), &Value::Float(b)) if a as f64 == b);
                ensure!(
                    is_same,
                    Input,
                    "the export fixed it to {value:?}, but it is {given:?}. Export the model with the value that you \
                     need"
                );
                Ok(value.clone())
            }
        }
    }

    /// Checks one size. It is a linear function of one symbol, and the first size that uses a symbol sets its value.
    fn bind_size(&mut self, size: &Size, given: i64) -> Result<()> {
        let Size::Symbolic { expr_str, hint } = size else {
            ensure!(
                size.fixed() == Some(given),
                Input,
                "the export fixed it, so it cannot be {given}. {EXPORT_DYNAMIC}"
            );
            return Ok(());
        };
        self.is_example &= hint.as_ref().and_then(|hint| hint.fixed()) == Some(given);
        let symbol = symbolic::symbol(expr_str).unwrap_or_default();
        let at = |value: i64| {
            let lookup = |name: &str| if name == symbol { Some(value) } else { self.known.get(name).copied() };
            let size = symbolic::evaluate(expr_str, &lookup).map(|size| size.to_i64());
            size.ok_or_else(|| {
                error!(Unsupported, "the dimension {expr_str} is not understood. Export it as a `Dim` of its own")
            })
        };
        let (offset, slope) = (at(0)?, at(1)?.saturating_sub(at(0)?));
        let value =
            self.known.get(symbol).copied().unwrap_or(given.saturating_sub(offset).checked_div(slope).unwrap_or(0));
        let expected = at(value)?;
        ensure!(
            expected == given,
            Input,
            "the export relates its sizes so that this one would be {expected}, not {given}. {EXPORT_DYNAMIC}"
        );
        if let Some(Range { min_val, max_val }) = self.inputs.ranges.get(symbol) {
            // Export assumes that every dynamic size is at least 2, but PyTorch runs sizes 0 and 1 too.
            if let Some(low) = min_val.filter(|&low| low > 2 && value < low) {
                bail!(Input, "the model was exported for sizes from {}, not {given}. {EXPORT_DYNAMIC}", at(low)?);
            }
            if let Some(high) = max_val.filter(|&high| value > high) {
                bail!(Input, "the model was exported for sizes up to {}, not {given}. {EXPORT_DYNAMIC}", at(high)?);
            }
        }
        self.known.insert(symbol.to_owned(), value);
        Ok(())
    }
}

/// Reads an argument that should be a plain value. A constant tensor of one element counts as a number.
fn plain(builder: &Builder, given: &Tree<NodeId>) -> Result<Value> {
    if let Tree::Tensor(node) = *given
        && builder.ty(node).elements() == 1
        && let Some(array) = builder.value(node)?
    {
        return Ok(crate::aten::number::to_value(array.get(0)));
    }
    given.try_map(&mut |_| Err(error!(Input, "expected a plain value, but was given a tensor")))
}

heap_size! {
    Inputs { arguments, leaves, ranges, guards }
}

impl HeapSize for Leaf {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Tensor(_, sizes) => sizes.heap_bytes(),
            Self::Integer(size) => size.heap_bytes(),
            Self::Fixed(Value::Str(text)) => text.heap_bytes(),
            Self::Fixed(_) => 0,
        }
    }
}
