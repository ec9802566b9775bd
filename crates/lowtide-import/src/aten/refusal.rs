//! The errors that both PyTorch importers give for models that lowtide cannot run, each with its remedy.

use lowtide_error::{Error, Result, bail, error};

pub(crate) const EXPORT_IN_EVAL_MODE: &str =
    "Call `model.eval()` before tracing or exporting, and save the model again";
pub(crate) const EXPORT_UNQUANTISED: &str =
    "Export the floating-point model, before quantisation or mobile optimisation";

/// The error for an operator that has no entry. The name often reveals a more useful cause than "unsupported".
pub(crate) fn missing_operator(name: &str) -> Error {
    let (namespace, short) = name.split_once("::").unwrap_or(("", name));
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| short.starts_with(prefix));
    if namespace.contains("quantized") || namespace == "prepacked" || short.contains("quantize") {
        error!(Unsupported, "the model is quantised or prepacked, which lowtide cannot run. {EXPORT_UNQUANTISED}")
    } else if short.to_lowercase().contains("mkldnn") {
        error!(Unsupported, "the model went through `optimize_for_inference`, which saves it without its weights")
            .with_remedy("Save it before that step")
    } else if starts(&["rand", "bernoulli", "normal", "uniform", "multinomial", "poisson", "exponential"]) {
        error!(Unsupported, "the operator draws random numbers, which lowtide cannot reproduce")
            .with_remedy("Call `model.eval()` before exporting, or pass the noise in as an input")
    } else if short.starts_with("_nested_tensor") {
        error!(Unsupported, "the model uses nested tensors, whose shapes depend on the values of a mask")
            .with_remedy("Build `nn.TransformerEncoder` with `enable_nested_tensor=False`, and export it again")
    } else if starts(&["unique", "_unique", "nms", "batched_nms", "bincount", "_pack_padded"]) {
        value_dependent("the shape of the result")
    } else {
        error!(Unsupported, "lowtide does not have this operator").with_remedy(
            "Export the model without it, and apply it to the results. `lowtide inspect` lists all that are missing",
        )
    }
}

/// The error for a shape or branch, described by `what`, that depends on an input's values.
pub(crate) fn value_dependent(what: &str) -> Error {
    error!(Unsupported, "{what} depends on the values in a tensor, so the memory cannot be planned from shapes")
        .with_remedy("Export the part of the model before this step, and do the rest on its results")
}

/// PyTorch programs declare their inputs and outputs, so others cannot be chosen.
pub(crate) fn reject_renaming(options: &crate::program::ImportOptions) -> Result<()> {
    if options.inputs.is_some() || options.outputs.is_some() {
        bail!(Input, "inputs and outputs cannot be chosen by name in a PyTorch file. Leave those options out");
    }
    Ok(())
}

/// The error for a model that changes itself. `what` continues the sentence "the model ...".
pub(crate) fn keeps_state(what: std::fmt::Arguments<'_>) -> Error {
    error!(Unsupported, "the model {what}, so it keeps state between calls").with_remedy(
        "If it was saved in training mode, call `model.eval()` and export it again. Otherwise \
         pass the state in as arguments and return it among the results",
    )
}

/// The error for `autocast` on the CPU. Autocast blocks for other devices are ignored, as PyTorch ignores them on a
/// CPU.
pub(crate) fn uses_autocast() -> Error {
    error!(Unsupported, "the model enables `torch.autocast`. Export it without, and choose lowtide's own precision")
}
