"""The options of runtimes and models."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from . import _native
from ._errors import InputError

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


@dataclass(frozen=True)
class Image:
    """How a picture becomes a model's input, on the model's device.

    It is resized, cropped, and normalised to `(pixel * scale - mean) / std`. A picture is a PIL image, or an RGB array
    of H x W x 3 or N x H x W x 3 (x 1 if grey) in uint8, uint16, or float32 from 0 to 255.

    Attributes:
        size: Height and width of the result, or one number for a square. None keeps the picture's.
        mean, std: One number, or one for each of the model's channels.
        shorter_side: Resize the shorter side to this and crop `size` from the centre, in place of stretching.
        antialias: Shrink as Pillow and torchvision do. False shrinks as OpenCV does.
        channels, layout: What the model takes.
    """

    size: int | tuple[int, int] | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    scale: float = 1 / 255
    shorter_side: int | None = None
    interpolation: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear"
    antialias: bool = True
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    layout: Literal["nchw", "nhwc"] = "nchw"

    def __post_init__(self) -> None:
        _native.check_image(self)
        for name, number in (("size", int), ("mean", float), ("std", float)):
            given = getattr(self, name)
            if hasattr(given, "__iter__") and getattr(given, "ndim", 1) > 0:
                object.__setattr__(self, name, tuple(map(number, given)))


class RuntimeOptions(TypedDict, total=False):
    device: object
    memory_limit: int | float | str | None
    threads: int | None
    concurrency: int
    idle_timeout: float | None
    keep_cuda_stack_limit: bool


class ImportOptions(TypedDict, total=False):
    entry: str | None
    inputs: str | Sequence[str] | None
    outputs: str | Sequence[str] | None


class ModelOptions(ImportOptions, total=False):
    precision: Literal["f32", "tf32", "f16"] | None
    image: Image | None
    image_inputs: str | Sequence[str] | None


class Options(RuntimeOptions, ModelOptions):
    pass


def checked(options: Mapping[str, object], known: type) -> dict[str, Any]:
    """A copy that later changes to the caller's lists do not reach. The values are checked where they are used."""
    names = known.__annotations__
    for name in options:
        if name not in names:
            raise TypeError(f"unexpected option {name!r}. The options here are {', '.join(names)}")
    if not isinstance(image := options.get("image"), Image | None):
        raise InputError(f"image must be a lowtide.Image, not {image!r}")
    copy = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    if copy.get("device") is not None:
        copy["device"] = str(copy["device"])
    return copy


def nvrtc_folders() -> list[str]:
    """The user's choice, and then the folders from which this interpreter could import NVIDIA's wheels."""
    # Importing it takes longer than all the rest of the package.
    from pathlib import Path

    folders = [chosen] if (chosen := os.environ.get("LOWTIDE_NVRTC")) else []
    for folder in map(Path, sys.path):
        if folder.is_absolute() and os.access(folder, os.X_OK) and any(folder.glob("nvidia/*/lib/libnvrtc.so*")):
            folders.append(str(folder))
    return folders
