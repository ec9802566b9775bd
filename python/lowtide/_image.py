"""The options that make a model take pictures. The native module validates and applies them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from . import _native


@dataclass(frozen=True)
class Image:
    """How a picture becomes a model's input, on the model's device.

    It is resized, cropped, and normalised to `(pixel * scale - mean) / std`. A picture is a PIL image, a feed's
    frame or batch in RGB or BGR, or an RGB array of H x W x 3 or N x H x W x 3 (x 1 if grey) in uint8, uint16, or
    float32 from 0 to 255.

    Attributes:
        size: Height and width of the result, or one number for a square. None keeps the picture's.
        mean, std: One number, or one for each of the model's channels.
        shorter_side: Resize the shorter side to this and crop `size` from the centre, in place of stretching.
        antialias: Resize as Pillow and torchvision do. False resizes as OpenCV does.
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
