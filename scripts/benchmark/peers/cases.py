"""Names the models and builds their cases. A case is a model at one batch size, in a folder of its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...compare.exported import Arrays, Exported, Request
from ...compare.frameworks import export_one

if TYPE_CHECKING:
    from torch import nn

MODELS = {
    "face": "face",
    "resnet50": "ResNet-50",
    "mobilenetv3": "MobileNetV3",
    "vit-b16": "ViT-B/16",
    "minilm": "MiniLM",
    "unet": "U-Net",
}

# On a GPU, PyTorch runs a trace of timm's ViT up to three times as fast as one of the transformers library's.
GPU_MODELS = {name.replace("vit-b16", "timm:vit_base_patch16_224"): title for name, title in MODELS.items()}


def case_folder(root: Path, name: str, device: str, batch: int) -> Path:
    return Request(name, (), root).folder / f"{device}-batch{batch}"


def missing_batches(root: Path, name: str, device: str, batches: Sequence[int]) -> list[str]:
    """Returns the batch sizes that have no case yet, as arguments for the program that makes them."""
    return [str(batch) for batch in batches if not Exported.read(case_folder(root, name, device, batch)).samples]


def batched(sample: Arrays, batch: int) -> Arrays:
    """Repeats the sample's first row with a different shift each time, so that mixing up rows changes the output."""
    return [np.stack([np.roll(array[0], 3 * row, axis=-1) for row in range(batch)]) for array in sample]


def exported_module(root: Path, name: str) -> tuple[Exported, "nn.Module"]:
    """Exports a model if need be, and returns its record and an eager PyTorch module with the same weights."""
    import torch

    from ...compare.pytorch.models import build

    exported = export_one(Request(name, ("traced",), root, threads=3))
    if isinstance(exported, str):
        raise SystemExit(f"{name}: {exported}")
    module = build(name).module
    module.load_state_dict(torch.jit.load(exported.path("traced")).state_dict(), strict=False)
    return exported, module.eval()
