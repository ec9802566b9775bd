//! Takes a case as far as it goes: open, describe, trace, compile, and for a small graph evaluate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lowtide_compile::{FilterShape, Kernel, Method, Options, Plan, Precision, ReadRows, Target, WriteBytes};
use lowtide_error::{ErrorKind, Result, error};
use lowtide_import::{Files, ImportOptions};
use lowtide_ir::evaluate;
use lowtide_ir::{Array, Builder, DType, Graph, NodeId, Op, Scalar, Storage, TensorType, Tree};
use serde_json::Value;

use crate::case::{CALL, Case};

const FOLDER: &str = "/fuzzed";
/// A graph whose tensors together have more elements than this is compiled but not evaluated.
const MAX_EVALUATED_ELEMENTS: usize = 1 << 12;

/// Runs a case. Any error is an acceptable outcome, except an internal one.
pub fn exercise(case: &Case) {
    if let Err(error) = run(case) {
        assert!(error.kind() != ErrorKind::Internal, "{error}");
    }
}

pub fn run(case: &Case) -> Result<()> {
    let call: Value = serde_json::from_slice(case.get(CALL).unwrap_or_default()).unwrap_or_default();
    let options = ImportOptions {
        entry: call["entry"].as_str().map(str::to_owned),
        inputs: serde_json::from_value(call["inputs"].clone()).unwrap_or_default(),
        outputs: serde_json::from_value(call["outputs"].clone()).unwrap_or_default(),
    };
    let program = lowtide_import::open(&Path::new(FOLDER).join("model"), case, &options)?;
    program.operators();
    let (mut builder, mut inputs, mut arguments) = (Builder::new(), Vec::new(), Vec::new());
    for (position, parameter) in program.description().inputs.iter().enumerate() {
        let given = call["arguments"].get(position).or(call["arguments"].get(&parameter.name));
        let mut receive = |array: &Array| -> NodeId {
            if parameter.decides_shape {
                return builder.literal(array.clone());
            }
            inputs.push(array.clone());
            builder.input(array.ty().clone())
        };
        arguments.push(given.and_then(tree).map(|tree| tree.map(&mut receive)));
    }
    let result = program.trace(&mut builder, &arguments)?;
    let graph = builder.finish(result.tensors().into_iter().copied().collect());
    lowtide_compile::compile(&graph, &AnyTarget, &Options::default())?;
    if is_small(&graph) {
        evaluate::run(&graph, &inputs)?;
    }
    Ok(())
}

fn is_small(graph: &Graph) -> bool {
    let size = |id: NodeId| match &graph[id].op {
        Op::Pool { window, .. } => graph[id].ty.elements().saturating_mul(window[0].size.max(window[1].size) / 4 + 1),
        _ => graph[id].ty.elements(),
    };
    graph.ids().map(size).fold(0, usize::saturating_add) <= MAX_EVALUATED_ELEMENTS
}

/// A tensor is its `dtype`, its `shape` and some `values`, which repeat.
fn tree(json: &Value) -> Option<Tree<Array>> {
    let all = |items: &Value| items.as_array()?.iter().map(tree).collect::<Option<Vec<_>>>();
    Some(match json {
        Value::Null => Tree::None,
        Value::Bool(value) => Tree::Bool(*value),
        Value::Number(number) => number.as_i64().map(Tree::Int).or(number.as_f64().map(Tree::Float))?,
        Value::String(text) => Tree::Str(text.clone()),
        Value::Array(_) => Tree::List(all(json)?),
        _ if json["tuple"].is_array() => Tree::Tuple(all(&json["tuple"])?),
        _ if json["keys"].is_array() => {
            let keys = all(&json["keys"]).filter(|keys| keys.iter().all(|key| key.tensors().is_empty()))?;
            Tree::Dict(keys.into_iter().zip(all(&json["values"])?).collect())
        }
        _ => {
            let dtype = DType::ALL.into_iter().find(|dtype| json["dtype"] == dtype.name())?;
            let shape: Vec<usize> = serde_json::from_value(json["shape"].clone()).ok()?;
            let ty = TensorType::new(dtype, shape).ok().filter(|ty| ty.elements() <= 1 << 14)?;
            let values = json["values"].as_array().filter(|values| !values.is_empty());
            Tree::Tensor(Array::from_fn(ty, |index| match values.map(|values| &values[index % values.len()]) {
                Some(value) => value.as_i64().map_or(Scalar::Float(value.as_f64().unwrap_or(f64::NAN)), Scalar::Int),
                None => Scalar::Float((index * 7 % 11) as f64 / 4.0 - 1.0),
            }))
        }
    })
}

impl Files for Case {
    fn open(&self, path: &Path) -> Result<Storage> {
        assert!(path.starts_with(FOLDER) && !path.iter().any(|part| part == ".."), "{path:?} is outside the folder");
        let found = path.strip_prefix(FOLDER).ok().and_then(|name| self.get(name.to_str()?));
        found.map(|content| content.to_vec().into()).ok_or_else(|| error!(Model, "there is no {path:?}"))
    }

    fn real_path(&self, path: &Path) -> std::io::Result<PathBuf> {
        Ok(path.to_owned())
    }
}

/// The method of every step. The plans are never run, so it needs to describe nothing.
struct NoScratch;

impl Method for NoScratch {
    fn name(&self) -> String {
        "none".to_owned()
    }

    fn scratch_bytes(&self) -> usize {
        0
    }
}

/// A plan needs some device's sizes, and for fuzzing any will do.
struct AnyTarget;

impl Target for AnyTarget {
    fn precision(&self) -> Precision {
        Precision::F32
    }

    fn page_bytes(&self) -> usize {
        4096
    }

    fn packed_filter_bytes(&self, shape: &FilterShape) -> usize {
        shape.rows() * shape.row_len() * size_of::<f32>()
    }

    fn pack_filter(&self, shape: &FilterShape, read: &mut ReadRows, write: &mut WriteBytes) -> Result<()> {
        write(read(0..shape.rows())?.bytes())
    }

    fn choose(&self, _: &Kernel) -> Arc<dyn Method> {
        Arc::new(NoScratch)
    }

    fn executable_bytes(&self, _: &Plan) -> usize {
        0
    }

    fn device_bytes(&self) -> usize {
        0
    }

    fn lane_bytes(&self) -> usize {
        0
    }
}
