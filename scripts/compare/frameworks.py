"""Finds the framework that owns a model, and exports models in parallel.

A framework is a module with `export(request: Request) -> Exported`. It is imported only when a file is missing.
"""

import importlib
import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

from .exported import Exported, Request, first_line


@dataclass(frozen=True)
class Framework:
    module: str
    # The models that run when none is named.
    models: tuple[str, ...]
    # The prefixes that select any model of a library's catalogue, as in `timm:regnety_008`.
    catalogues: tuple[str, ...]
    formats: tuple[str, ...]


FRAMEWORKS = [
    Framework(
        module=".pytorch.export",
        models=(
            *("face", "resnet50", "mobilenetv3", "efficientnet-b0", "convnext-t", "deeplabv3", "unet"),
            *("vit-b16", "minilm", "lstm"),
        ),
        catalogues=("torchvision", "timm", "transformers"),
        formats=("traced", "scripted", "frozen", "pt2", "pt2-decomposed", "onnx", "onnx-dynamo"),
    ),
    Framework(module=".tensorflow.export", models=(), catalogues=("keras",), formats=("graphdef", "saved-model")),
]

MODELS = [model for framework in FRAMEWORKS for model in framework.models]
FORMATS = [name for framework in FRAMEWORKS for name in framework.formats]


def owner(model: str) -> Framework:
    for framework in FRAMEWORKS:
        if model in framework.models or (":" in model and model.partition(":")[0] in framework.catalogues):
            return framework
    catalogues = [f"{prefix}:NAME" for framework in FRAMEWORKS for prefix in framework.catalogues]
    raise SystemExit(f"{model!r} is not a model. Choose from {', '.join(MODELS + catalogues)}")


def export_one(request: Request) -> Exported | str:
    """Exports what is missing, and returns the model's record or the reason that the framework could not build it."""
    framework, cached = owner(request.name), Exported.read(request.folder)
    request = replace(request, formats=tuple(name for name in request.formats if name in framework.formats))
    needed_error = "f16" if request.device == "cuda" else "f32"
    if needed_error in cached.own_errors and not cached.lacks(request.formats):
        return cached
    try:
        exported: Exported = importlib.import_module(framework.module, __package__).export(request)
    except Exception as error:  # A sweep goes on past a model that its own library cannot build.
        return first_line(error)
    return exported


def export_all(requests: Sequence[Request], jobs: int) -> dict[str, Exported | str]:
    names = [request.name for request in requests]
    for name in names:
        owner(name)
    if jobs == 1:
        return dict(zip(names, map(export_one, requests), strict=True))
    with ProcessPoolExecutor(jobs, mp_context=multiprocessing.get_context("spawn")) as pool:
        return dict(zip(names, pool.map(export_one, requests), strict=True))


def all_built(models: Mapping[str, Exported | str]) -> dict[str, Exported]:
    """Returns the models' records, or exits with the reasons that some could not be built."""
    if failures := [f"{name}: {reason}" for name, reason in models.items() if isinstance(reason, str)]:
        raise SystemExit("\n".join(failures))
    return {name: exported for name, exported in models.items() if isinstance(exported, Exported)}
