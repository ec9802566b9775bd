"""`inspect` and `plan`, which read a model file without starting a runtime."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from . import _native
from ._options import FilePath, ImportOptions, PlanOptions, checked
from ._reports import MemoryPlan
from ._types import Inspection, with_placeholders

if TYPE_CHECKING:
    from typing_extensions import Unpack


def inspect(path: FilePath, **options: Unpack[ImportOptions]) -> Inspection:
    """Reads a file's format, inputs, outputs and operators, without its weights.

    It takes `entry`, `inputs` and `outputs`, as `Runtime.load` does.
    """
    return _native.inspect(os.fsdecode(path), checked(options, ImportOptions))


def plan(
    path: FilePath, *arguments: object, named: Mapping[str, object] | None = None, **options: Unpack[PlanOptions]
) -> MemoryPlan:
    """Works out the memory that a model needs. It reads no weights, and needs no GPU to plan for one.

        lowtide.plan("face.pt", (8, 3, 112, 112), device="cuda", precision="f16").total_bytes

    Args:
        arguments: Those of a call. A shape or a `TensorType` may stand for an array. With none, the shapes are those
            that the file declares.
        named: Arguments by name.
        options: Those of `load`. A memory limit refuses nothing here, but gives the plan its `largest_batch`.
            `card` names the GPU to plan for, such as "T4" or "RTX 4090". By default that is the card that is present,
            and without one the total is enough for all known cards.
    """
    path, given = os.fsdecode(path), checked(options, PlanOptions)
    parameters = _native.inspect(path, given).inputs
    return _native.plan(path, given, *with_placeholders(parameters, given, arguments, named or {}))
