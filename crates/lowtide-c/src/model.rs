//! Models
//!
//! Loading, calling and closing. Each function checks its pointers, and then calls the method of `Model` that has the
//! same name.

use std::ffi::c_char;

use lowtide::{Model, Tensor, TensorType, Tree, Value};
use lowtide_error::Result;

use crate::arguments::{lowtide_argument, with_arguments, with_outputs};
use crate::device::{lowtide_precision, precision_code};
use crate::error::{Status, attempt, ignoring_panics, or_default, with_result};
use crate::handle::{Handle, Lent, terminated};
use crate::options::{lowtide_model_options, lowtide_runtime_options, read_model_options, read_runtime_options};
use crate::pointer::{Items, Out, Text, Versioned};
use crate::runtime::lowtide_runtime;
use crate::tensor::lowtide_tensor;
use crate::value::{lowtide_value, return_value};

/// A loaded model. Its first call at each set of input shapes makes a plan, and is refused if the plan does not fit.
pub struct lowtide_model {
    pub(crate) model: Model,
    name: Vec<u8>,
}

/// Opens a model file, whatever its format, in a runtime of its own that closes with it.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_load(
    path: Text,
    runtime_options: Versioned<lowtide_runtime_options>,
    model_options: Versioned<lowtide_model_options>,
    model: Out<Handle<lowtide_model>>,
) -> Status {
    with_result(model, || {
        let (runtime, options) = (read_runtime_options(&runtime_options)?, read_model_options(&model_options)?);
        lowtide::load(path.path("the path")?, &runtime, &options).map(lowtide_model::handle)
    })
}

/// Opens a model file in a runtime that other models may share.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_load(
    runtime: Handle<lowtide_runtime>,
    path: Text,
    options: Versioned<lowtide_model_options>,
    model: Out<Handle<lowtide_model>>,
) -> Status {
    with_result(model, || {
        let runtime = &runtime.get("the runtime")?.runtime;
        runtime.load(path.path("the path")?, &read_model_options(&options)?).map(lowtide_model::handle)
    })
}

/// Calls the model. The result is nested as in the original framework: a tensor, or a tuple, list or dict. Its tensors
/// are on the GPU if an argument is, and otherwise on the host. They are complete when this returns, and outlive the
/// model and its runtime.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_run(
    model: Handle<lowtide_model>,
    arguments: Items<lowtide_argument>,
    argument_count: usize,
    result: Out<Handle<lowtide_value>>,
) -> Status {
    return_value(result, || {
        with_arguments(&arguments, argument_count, |arguments| model.get("the model")?.model.run(arguments))
    })
}

/// Calls the model, and writes the result's tensors, depth first, into `outputs`. Those must be writable, contiguous,
/// on one device, of the types that `lowtide_model_output_types` gives, and used by nothing else during the call. At a
/// shape that is already planned, with up to 64 arguments and 64 outputs, this allocates nothing.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_run_into(
    model: Handle<lowtide_model>,
    arguments: Items<lowtide_argument>,
    argument_count: usize,
    outputs: Items<Handle<lowtide_tensor>>,
    output_count: usize,
) -> Status {
    attempt(|| {
        let model = &model.get("the model")?.model;
        with_arguments(&arguments, argument_count, |arguments| {
            with_outputs(&outputs, output_count, |outputs| model.run_into(arguments, outputs))
        })
    })
}

/// Gives what `lowtide_model_run` would give, with placeholders for its tensors. It makes a plan as a call does. The
/// arguments may be placeholders.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_output_types(
    model: Handle<lowtide_model>,
    arguments: Items<lowtide_argument>,
    argument_count: usize,
    types: Out<Handle<lowtide_value>>,
) -> Status {
    return_value(types, || {
        let model = &model.get("the model")?.model;
        with_arguments(&arguments, argument_count, |arguments| placeholders(&*model.output_types(arguments)?))
    })
}

/// Allocates everything that calls with such arguments will need, so that a service that does not fit fails when it
/// starts. The arguments may be placeholders. The memory stays until `lowtide_runtime_trim` or the idle timeout.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_reserve(
    model: Handle<lowtide_model>,
    arguments: Items<lowtide_argument>,
    argument_count: usize,
) -> Status {
    attempt(|| with_arguments(&arguments, argument_count, |arguments| model.get("the model")?.model.reserve(arguments)))
}

/// Returns the file's name, as reports show it. The text lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_name(model: Lent<lowtide_model>) -> *const c_char {
    or_default(|| Ok(model.get("the model")?.name.as_ptr().cast()))
}

/// Returns the precision in which the model runs.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_precision(model: Lent<lowtide_model>) -> lowtide_precision {
    or_default(|| Ok(precision_code(model.get("the model")?.model.precision())))
}

/// Gives a new handle to the runtime that the model is in.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_runtime(model: Lent<lowtide_model>, runtime: Out<Handle<lowtide_runtime>>) -> Status {
    with_result(runtime, || Ok(lowtide_runtime::handle(model.get("the model")?.model.runtime().clone())))
}

/// Waits for calls in progress, and gives back the model's memory. Results and the handle stay valid, and later calls
/// fail with `LOWTIDE_ERROR_CLOSED`. Closing twice does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_close(model: Handle<lowtide_model>) -> Status {
    attempt(|| model.get("the model").map(|handle| handle.model.close()))
}

/// Tells whether the model or its runtime has been closed.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_is_closed(model: Lent<lowtide_model>) -> bool {
    or_default(|| Ok(model.get("the model")?.model.is_closed()))
}

/// Closes the model, if it is open, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_free(model: Handle<lowtide_model>) {
    ignoring_panics(|| model.free());
}

impl lowtide_model {
    fn handle(model: Model) -> Handle<Self> {
        Handle::new(Self { name: terminated(model.name()), model })
    }
}

/// Makes a placeholder for each type, nested in the same way.
pub(crate) fn placeholders(types: &Tree<TensorType>) -> Result<Value<'static>> {
    types.try_map(&mut |ty| Tensor::placeholder(ty.dtype, &ty.shape))
}
