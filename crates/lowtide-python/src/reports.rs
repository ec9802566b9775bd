//! Converts memory reports, plans, file descriptions and feed statistics to the package's dataclasses. It also holds
//! `plan` and `inspect`, which return nothing else.

use std::path::PathBuf;

use lowtide::{ArenaMap, Description, Dimension, Entry, FeedStats, MemoryReport, Parameter, TensorType};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::arguments::{self, Arguments};
use crate::interrupt::detached;
use crate::results::to_python;
use crate::{exit, options};

/// Constructs one of the package's classes from keyword arguments.
macro_rules! record {
    ($py:expr, $module:literal, $class:ident { $($field:ident: $value:expr),+ $(,)? }) => {{
        let fields = PyDict::new($py);
        $(fields.set_item(stringify!($field), $value)?;)+
        $py.import($module)?.getattr(stringify!($class))?.call((), Some(&fields))
    }};
}

fn tuple_of<'py, T>(
    py: Python<'py>,
    items: &[T],
    convert: impl Fn(&T) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, items.iter().map(convert).collect::<PyResult<Vec<_>>>()?)
}

pub fn memory<'py>(py: Python<'py>, report: &MemoryReport) -> PyResult<Bound<'py, PyAny>> {
    let entry = |entry: &Entry| {
        record!(
            py,
            "lowtide._reports",
            MemoryEntry { owner: &*entry.owner, purpose: entry.purpose.name(), bytes: entry.bytes }
        )
    };
    record!(
        py,
        "lowtide._reports",
        MemoryReport {
            device: report.device.to_string(),
            entries: tuple_of(py, &report.entries, entry)?,
            host_entries: tuple_of(py, &report.host_entries, entry)?,
            host_bytes: report.host_bytes,
            total_bytes: report.total_bytes,
            peak_bytes: report.peak_bytes,
            limit_bytes: report.limit_bytes,
            other_bytes: report.other_bytes(),
            driver_bytes: report.driver_bytes,
            resident_bytes: report.process.map(|process| process.resident_bytes),
            peak_resident_bytes: report.process.map(|process| process.peak_resident_bytes),
            file_bytes: report.file_bytes,
            card_bytes: report.card_bytes,
            _text: report.to_string(),
        }
    )
}

pub fn feed<'py>(py: Python<'py>, stats: &FeedStats) -> PyResult<Bound<'py, PyAny>> {
    record!(
        py,
        "lowtide._reports",
        FeedStats {
            state: stats.state.name(),
            decoded: stats.decoded,
            delivered: stats.delivered,
            dropped: stats.dropped,
            damaged: stats.damaged,
            skipped: stats.skipped,
            reconnects: stats.reconnects,
            codec: stats.codec.map(|codec| codec.to_string()),
            size: stats.size,
            frame_rate: stats.frame_rate,
            last_error: stats.last_error.as_ref().map(ToString::to_string),
        }
    )
}

#[pyfunction]
pub fn plan<'py>(
    path: PathBuf,
    options: &Bound<'py, PyDict>,
    positional: &Bound<'py, PyTuple>,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = options.py();
    let _call = exit::enter(py);
    let (runtime, model, named) =
        (options::runtime(options)?, options::model(options)?, arguments::named(Some(keywords))?);
    let inspection = detached(py, || lowtide::inspect(&path, &model))?;
    let mut arguments = Arguments::new(model.image.is_some());
    arguments.extend(&inspection.description.inputs, positional, &named)?;
    let arguments = arguments.as_slice();
    let plan = detached(py, || lowtide::plan(&path, &runtime, &model, arguments))?;
    let largest = detached(py, || lowtide::largest_batch(&path, &runtime, &model, arguments))?;
    let (arena, mut text) = (&plan.arena, plan.to_string());
    text.extend(largest.iter().map(|largest| format!("\n  {:<30}{:>12}", "largest batch that fits", largest.batch)));
    let peak = arena.peak_step.map(|step| peak(py, arena, step)).transpose()?;
    record!(
        py,
        "lowtide._reports",
        MemoryPlan {
            device: plan.device.to_string(),
            card: &plan.card,
            precision: plan.precision.to_string(),
            weights_bytes: plan.weights_bytes,
            arena_bytes: plan.arena_bytes,
            program_bytes: plan.program_bytes,
            plan_bytes: plan.plan_bytes,
            device_bytes: plan.device_bytes,
            total_bytes: plan.total_bytes,
            host_bytes: plan.host_bytes,
            output_bytes: plan.output_bytes,
            outputs: to_python(py, &plan.outputs, &mut |ty| tensor_type(py, ty))?,
            scratch_bytes: plan.scratch_bytes,
            packed_bytes: arena.packed_bytes,
            lower_bound_bytes: arena.lower_bound_bytes,
            peak: peak,
            largest_batch: largest.map(|largest| largest.batch),
            estimates: PyTuple::new(py, plan.estimates())?,
            _text: text,
        }
    )
}

fn peak<'py>(py: Python<'py>, arena: &ArenaMap, step: usize) -> PyResult<Bound<'py, PyAny>> {
    let tensors = tuple_of(py, &arena.alive_at_peak(), |block| {
        record!(
            py,
            "lowtide._reports",
            LiveTensor { layer: &*block.layer, role: block.role.name(), bytes: block.bytes }
        )
    })?;
    let at = &arena.steps[step];
    record!(py, "lowtide._reports", Peak { step: step, layer: &*at.layer, bytes: at.alive_bytes, tensors: tensors })
}

#[pyfunction]
pub fn inspect<'py>(path: PathBuf, options: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyAny>> {
    let py = options.py();
    let _call = exit::enter(py);
    let options = options::model(options)?;
    let lowtide::Inspection { description, operators, .. } = detached(py, || lowtide::inspect(&path, &options))?;
    let operators = tuple_of(py, &operators, |used| {
        record!(
            py,
            "lowtide._types",
            Operator { name: &used.name, supported: used.supported, location: &used.location }
        )
    })?;
    record!(
        py,
        "lowtide._types",
        Inspection {
            format: &description.format,
            inputs: parameters(py, &description.inputs)?,
            outputs: parameters(py, &description.outputs)?,
            stored_bytes: description.stored_bytes,
            notes: PyTuple::new(py, &description.notes)?,
            operators: operators,
        }
    )
}

/// Returns a loaded model's inputs, outputs and notes, as a tuple.
pub fn description<'py>(py: Python<'py>, description: &Description) -> PyResult<Bound<'py, PyAny>> {
    let notes = PyTuple::new(py, &description.notes)?;
    (parameters(py, &description.inputs)?, parameters(py, &description.outputs)?, notes).into_bound_py_any(py)
}

fn parameters<'py>(py: Python<'py>, parameters: &[Parameter]) -> PyResult<Bound<'py, PyTuple>> {
    let dimension = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => size.into_bound_py_any(py),
        Dimension::Free(name) => Some(name).filter(|name| !name.is_empty()).into_bound_py_any(py),
    };
    tuple_of(py, parameters, |parameter| {
        record!(
            py,
            "lowtide._types",
            Parameter {
                name: &parameter.name,
                dtype: parameter.dtype.map(|dtype| dtype.name()),
                shape: parameter.shape.as_ref().map(|shape| tuple_of(py, shape, dimension)).transpose()?,
                annotation: &parameter.annotation,
                optional: parameter.optional,
            }
        )
    })
}

fn tensor_type<'py>(py: Python<'py>, ty: &TensorType) -> PyResult<Bound<'py, PyAny>> {
    record!(py, "lowtide._types", TensorType { shape: &ty.shape, dtype: ty.dtype.name() })
}
