"""The names and types of the keyword options, and the search for NVRTC and libavcodec among installed wheels."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ._errors import InputError

if TYPE_CHECKING:
    from ._image import Image

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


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
    image: "Image | None"
    image_inputs: str | Sequence[str] | None


class Options(RuntimeOptions, ModelOptions):
    pass


class PlanOptions(Options, total=False):
    card: str | None


class FeedOptions(TypedDict, total=False):
    name: str | None
    size: int | tuple[int, int] | None
    crop: tuple[int, int, int, int] | None
    pixels: Literal["rgb", "bgr", "nv12"]
    frames: int
    transport: Literal["tcp", "udp"]
    timeout: float
    reconnect: bool
    reconnect_delay: float
    realtime: bool
    repeat: bool


def checked(options: Mapping[str, object], known: type) -> dict[str, Any]:
    """Rejects unknown names, and returns a copy that later changes to the caller's lists do not affect.

    The native module checks the values.
    """
    names = known.__annotations__
    for name in options:
        if name not in names:
            raise TypeError(f"unexpected option {name!r}. The options here are {', '.join(names)}")
    if (image := options.get("image")) is not None:
        from ._image import Image

        if not isinstance(image, Image):
            raise InputError(f"image must be a lowtide.Image, not a {type(image).__name__}")
    copy = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    if copy.get("device") is not None:
        copy["device"] = str(copy["device"])
    return copy


def nvrtc_folders() -> list[str]:
    """Lists where to look for NVRTC: in `LOWTIDE_NVRTC`, and then wherever NVIDIA's wheels are installed."""
    # Importing pathlib takes longer than all the rest of the package.
    from pathlib import Path

    folders = [chosen for chosen in os.environ.get("LOWTIDE_NVRTC", "").split(os.pathsep) if chosen]
    for folder in map(Path, sys.path):
        if folder.is_absolute() and os.access(folder, os.X_OK) and any(folder.glob("nvidia/*/lib/libnvrtc.so*")):
            folders.append(str(folder))
    return folders


def libavcodec_folders() -> list[str]:
    """Lists where to look for libavcodec: in `LOWTIDE_LIBAVCODEC`, and then in PyAV, which is not imported."""
    from importlib.machinery import PathFinder
    from pathlib import Path

    folders = [chosen] if (chosen := os.environ.get("LOWTIDE_LIBAVCODEC")) else []
    package = PathFinder.find_spec("av")
    if package and package.origin and (bundled := Path(package.origin).parent.with_name("av.libs")).is_dir():
        folders.append(str(bundled))
    return folders
