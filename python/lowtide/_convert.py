"""Converts the rarer kinds of argument and result. The native module calls these, and handles the rest itself."""

import contextlib
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import InputError

ORIENTATION_TAG = 0x0112
# The `PIL.Image.Transpose` that undoes each EXIF orientation.
TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def simplify(value: Any, takes_pictures: bool) -> NDArray[Any] | dict[Any, Any]:
    """Converts an argument that is no array or dict, and does not support DLPack, into one of those."""
    pillow = sys.modules.get("PIL.Image")
    if pillow is not None and isinstance(value, pillow.Image):
        if not takes_pictures:
            raise InputError(
                "a picture needs the model to be loaded with image=lowtide.Image(size=..., mean=..., std=...)"
            )
        return pixels(upright(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, memoryview) or hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    raise InputError(
        f"a model cannot take a {type(value).__name__}. Give arrays, numbers, strings and None, or tuples, lists and "
        "dicts of them"
    )


def upright(picture: Any) -> Any:
    """Rotates a photo by its EXIF tag, but only if it comes straight from its file.

    Pillow copies the tag to every image that is made from it, even one that has been rotated already.
    """
    if picture.format is not None:
        # Loading rotates a TIFF picture, and removes its tag.
        picture.load()
        # Pillow raises these for damaged EXIF data, which viewers ignore.
        with contextlib.suppress(SyntaxError, struct.error):
            if turn := TRANSPOSES.get(picture.getexif().get(ORIENTATION_TAG)):
                return picture.transpose(sys.modules["PIL.Image"].Transpose[turn])
    return picture


def pixels(picture: Any) -> NDArray[Any]:
    """Returns a picture's pixels as H x W x 3, or as H x W x 1 if it is grey."""
    # Pillow would clip a grey picture of more than 8 bits if it converted it.
    if picture.mode.startswith("I"):
        grey = np.asarray(picture)
        if grey.size and not 0 <= grey.min() <= grey.max() < 2**16:
            raise InputError("a picture has pixels beyond 16 bits. Scale it to 8 or 16 bits")
        return grey.astype(np.uint16)[..., None]
    if picture.mode in ("L", "F"):
        return np.asarray(picture)[..., None]
    return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))


def from_numbers(value: object, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Converts a number, or nested lists of numbers, for an input that is declared as a tensor of `dtype`."""
    try:
        exact = np.asarray(value)
        if exact.dtype.kind not in "biuf":
            raise ValueError("they are not all numbers")
    except (ValueError, TypeError, RuntimeError) as cause:
        raise InputError(f"the model takes a tensor of {dtype}, and these values make none: {cause}") from cause
    converted = exact.astype(dtype)
    if dtype.kind in "biu" and not np.array_equal(converted, exact):
        raise InputError(f"the model takes a tensor of {dtype}, which cannot hold these values")
    return converted


def importer_of(array: Any) -> Callable[[Any], Any] | None:
    """Finds the `from_dlpack` function of the library that made `array`, if it has one."""
    modules = [array.__array_namespace__()] if hasattr(array, "__array_namespace__") else []
    modules += [sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(array).__mro__]
    return next((module.from_dlpack for module in modules if hasattr(module, "from_dlpack")), None)
