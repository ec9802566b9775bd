"""Runs trained neural networks. It tells you the memory first, never exceeds it, and gives it all back.

with lowtide.load("face.pt", memory_limit="1GiB") as model:
    features = model(batch)
    print(model.memory())
"""

from typing import TYPE_CHECKING

from ._errors import (
    ClosedError,
    DeviceError,
    Error,
    FeedError,
    FeedTimeoutError,
    InputError,
    MemoryLimitError,
    ModelError,
    UnsupportedError,
)
from ._model import Feed, Model, Runtime, load
from ._native import Batch, Frame, Tensor
from ._native import __version__ as __version__

if TYPE_CHECKING:
    from ._feed_group import FeedGroup
    from ._files import inspect, plan
    from ._image import Image
    from ._reports import FeedStats, LiveTensor, MemoryEntry, MemoryPlan, MemoryReport, Peak
    from ._types import Inspection, Operator, Parameter, TensorType

__all__ = [
    "Batch",
    "ClosedError",
    "DeviceError",
    "Error",
    "Feed",
    "FeedError",
    "FeedGroup",
    "FeedStats",
    "FeedTimeoutError",
    "Frame",
    "Image",
    "InputError",
    "Inspection",
    "LiveTensor",
    "MemoryEntry",
    "MemoryLimitError",
    "MemoryPlan",
    "MemoryReport",
    "Model",
    "ModelError",
    "Operator",
    "Parameter",
    "Peak",
    "Runtime",
    "Tensor",
    "TensorType",
    "UnsupportedError",
    "inspect",
    "load",
    "plan",
]

# Making dataclasses takes longer than all the rest of the import, so these modules are imported on first use.
_ON_DEMAND = {
    "._feed_group": ("FeedGroup",),
    "._files": ("inspect", "plan"),
    "._image": ("Image",),
    "._reports": ("FeedStats", "LiveTensor", "MemoryEntry", "MemoryPlan", "MemoryReport", "Peak"),
    "._types": ("Inspection", "Operator", "Parameter", "TensorType"),
}

# This makes tracebacks and pickles use the public names, whichever file defines them.
for _public in (Error, *Error.__subclasses__(), FeedTimeoutError, Feed, Model, Runtime, load):
    _public.__module__ = __name__

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _ON_DEMAND.items():
            if name in names:
                globals()[name] = public = getattr(import_module(module, __name__), name)
                public.__module__ = __name__
                return public
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
