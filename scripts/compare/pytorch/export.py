"""Exports a PyTorch model with its samples, its outputs and its own rounding errors."""

import copy
import warnings
from collections.abc import Sequence

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..exported import Arrays, Exported, Request, check_sensitivity, first_line, relative_error
from .formats import FORMATS
from .models import Inputs, build
from .untrained import randomise


def run(module: nn.Module, inputs: Inputs) -> Arrays:
    return [output.cpu().numpy() for output in tree_leaves(module(*inputs))]


def own_error(module: nn.Module, samples: Sequence[Inputs], expected: Sequence[Arrays], precision: str) -> float:
    """Returns the largest relative error of PyTorch's outputs at another precision against its outputs in f32."""
    device = "cpu" if precision == "f64" else "cuda"
    dtype = {"f64": torch.float64, "tf32": torch.float32, "f16": torch.float16}[precision]
    if device == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    converted = copy.deepcopy(module).to(device, dtype)
    errors = []
    for inputs, outputs in zip(samples, expected, strict=True):
        moved = tuple(tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype) for tensor in inputs)
        errors.append(relative_error(run(converted, moved), outputs))
    return max(errors)


@torch.no_grad()
def export(request: Request) -> Exported:
    warnings.simplefilter("ignore")
    torch.set_num_threads(request.threads)
    torch.manual_seed(0)
    model = build(request.name)
    module, batch = model.module.eval(), max(request.batch, model.least_batch)
    torch.manual_seed(1)
    if not model.pretrained:
        randomise(model)
    samples = [model.draw(batch, size) for size in model.sizes]
    expected = [run(module, inputs) for inputs in samples]

    exported = Exported.read(request.folder)
    # Files from an earlier export are kept only if they give the same outputs as this model.
    if not exported.samples or relative_error(expected[0], exported.expected(0)) > 1e-5:
        check_sensitivity(expected[0], run(module, model.draw(batch, model.sizes[0])))
        exported = Exported(request.folder, weights="pretrained" if model.pretrained else "random")
        for inputs, outputs in zip(samples, expected, strict=True):
            exported.add_sample([tensor.numpy() for tensor in inputs], outputs)
        exported.own_errors["f32"] = own_error(module, samples, expected, "f64")
    if request.device == "cuda":
        exported.own_errors |= {name: own_error(module, samples, expected, name) for name in ("tf32", "f16")}
    exported.save()

    for file_format in exported.lacks(request.formats):
        file_name, write = FORMATS[file_format]
        try:
            write(module, samples, request.folder / file_name)
            exported.files[file_format] = file_name
        except Exception as error:  # Each exporter has its own errors for a model that it cannot express.
            # A missing package or a full disk says nothing about the model, and must not be remembered.
            if isinstance(error, ImportError) or getattr(error, "errno", None):
                raise
            exported.unwritable[file_format] = first_line(error)
        exported.save()
    return exported
