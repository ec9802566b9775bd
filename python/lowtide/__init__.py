"""Runs trained neural networks. It tells you the memory first, never exceeds it, and gives it all back.

with lowtide.load("face.pt", memory_limit="1GiB") as model:
    features = model(batch)
    print(model.memory())
"""

from ._errors import ClosedError, DeviceError, Error, InputError, MemoryLimitError, ModelError, UnsupportedError
from ._files import inspect, plan
from ._model import Model, Runtime, load
from ._native import Tensor
from ._native import __version__ as __version__
from ._options import Image
from ._reports import MemoryEntry, MemoryPlan, MemoryReport
from ._types import Inspection, Operator, Parameter, TensorType

__all__ = [
    "ClosedError",
    "DeviceError",
    "Error",
    "Image",
    "InputError",
    "Inspection",
    "MemoryEntry",
    "MemoryLimitError",
    "MemoryPlan",
    "MemoryReport",
    "Model",
    "ModelError",
    "Operator",
    "Parameter",
    "Runtime",
    "Tensor",
    "TensorType",
    "UnsupportedError",
    "inspect",
    "load",
    "plan",
]

# Tracebacks and pickles then use the public names, whichever file defines them.
for _name in __all__:
    if _name != "Tensor":
        globals()[_name].__module__ = __name__
