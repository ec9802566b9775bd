"""What the CPU's and the GPU's cases share. A case is a model at one batch size, in a folder of its own."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..compare.exported import Arrays, Exported, Request
from ..compare.frameworks import export_one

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


def prepare(root: Path, name: str, device: str, batches: Sequence[int]) -> None:
    """Makes the cases that are missing, in a process of their own."""
    if missing := [batch for batch in batches if not Exported.read(case_folder(root, name, device, batch)).samples]:
        module = f"{__package__}.{device}_cases"
        subprocess.run([sys.executable, "-m", module, root, name, *map(str, missing)], check=True)


def batched(sample: Arrays, batch: int) -> Arrays:
    """The sample's first row, shifted further in each row, so that rows that are mixed up show."""
    return [np.stack([np.roll(array[0], 3 * row, axis=-1) for row in range(batch)]) for array in sample]


def exported_module(root: Path, name: str) -> tuple[Exported, "nn.Module"]:
    """A model's export, and a module with the same weights."""
    import torch

    from ..compare.pytorch.models import build

    exported = export_one(Request(name, ("traced",), root, threads=3))
    if isinstance(exported, str):
        raise SystemExit(f"{name}: {exported}")
    module = build(name).module
    module.load_state_dict(torch.jit.load(exported.path("traced")).state_dict(), strict=False)
    return exported, module.eval()
