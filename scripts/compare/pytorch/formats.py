"""Writes a module in each of PyTorch's formats."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .models import Inputs

# A writer takes the module, the samples that the file must serve, and where to write.
Writer = Callable[[nn.Module, Sequence[Inputs], Path], None]


def varying_axes(samples: Sequence[Inputs]) -> list[list[int]]:
    """Returns, for each input, the axes whose size differs between samples."""
    return [
        [axis for axis in range(tensors[0].dim()) if len({tensor.shape[axis] for tensor in tensors}) > 1]
        for tensors in zip(*samples, strict=True)
    ]


def trace(module: nn.Module, samples: Sequence[Inputs]) -> Any:
    return torch.jit.trace(module, samples[0], strict=False, check_trace=False)


def capture(module: nn.Module, samples: Sequence[Inputs]) -> torch.export.ExportedProgram:
    dynamic = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in varying_axes(samples))
    return torch.export.export(module, samples[0], dynamic_shapes=dynamic)


def write_traced(module: nn.Module, samples: Sequence[Inputs], path: Path) -> None:
    trace(module, samples).save(path)


def write_scripted(module: nn.Module, _: Sequence[Inputs], path: Path) -> None:
    torch.jit.script(module).save(path)


def write_frozen(module: nn.Module, samples: Sequence[Inputs], path: Path) -> None:
    torch.jit.freeze(trace(module, samples)).save(path)


def write_pt2(module: nn.Module, samples: Sequence[Inputs], path: Path, decomposed: bool = False) -> None:
    program = capture(module, samples)
    torch.export.save(program.run_decompositions() if decomposed else program, path)


def write_onnx(module: nn.Module, samples: Sequence[Inputs], path: Path) -> None:
    axes = {f"input{index}": varying for index, varying in enumerate(varying_axes(samples))}
    torch.onnx.export(module, samples[0], path, input_names=list(axes), dynamic_axes=axes, dynamo=False)


def write_onnx_dynamo(module: nn.Module, samples: Sequence[Inputs], path: Path) -> None:
    torch.onnx.export(capture(module, samples), (), path, dynamo=True, verbose=False)


# The file name and the writer of each format.
FORMATS: dict[str, tuple[str, Writer]] = {
    "traced": ("traced.pt", write_traced),
    "scripted": ("scripted.pt", write_scripted),
    "frozen": ("frozen.pt", write_frozen),
    "pt2": ("plain.pt2", write_pt2),
    "pt2-decomposed": ("decomposed.pt2", partial(write_pt2, decomposed=True)),
    "onnx": ("traced.onnx", write_onnx),
    "onnx-dynamo": ("dynamo.onnx", write_onnx_dynamo),
}
