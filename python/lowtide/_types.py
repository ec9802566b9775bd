"""Descriptions of tensors and of model files."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from ._errors import InputError

DTYPES = ("bool", "u8", "i8", "u16", "i16", "u32", "i32", "i64", "f16", "bf16", "f32", "f64")


@dataclass(frozen=True)
class TensorType:
    """A shape and an element type, with no elements. It stands for an array in `plan` and `Model.reserve`.

    The type may be given as lowtide names it ("f32"), or as NumPy and PyTorch do.
    """

    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: Iterable[SupportsIndex], dtype: object = "f32") -> None:
        sizes = tuple(map(operator.index, shape))
        if not all(0 <= size < 2**63 for size in sizes):
            raise InputError(f"{sizes} is not a shape. Give the real size of every axis")
        name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        name = name.replace("uint", "u").replace("int", "i").replace("float", "f").removesuffix("_")
        if name not in DTYPES:
            raise InputError(f"lowtide has no element type {dtype!r}. It has {', '.join(DTYPES)}")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", name)


@dataclass(frozen=True)
class Parameter:
    """One input or output, as far as the file declares it. What it does not declare is None.

    Attributes:
        shape: An axis that the caller chooses appears as its name, or as None.
        annotation: The type in the source's words when it is not a plain tensor, such as "int" or "List[Tensor]".
        optional: The model has a default for it.
    """

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None
    annotation: str | None
    optional: bool


@dataclass(frozen=True)
class Operator:
    """An operator that a model may reach, and where it first appears."""

    name: str
    supported: bool
    location: str


@dataclass(frozen=True)
class Inspection:
    """What a model file holds. `stored_bytes` counts its tensors, and `notes` are things that its user should know."""

    format: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    stored_bytes: int
    notes: tuple[str, ...]
    operators: tuple[Operator, ...]

    @property
    def unsupported(self) -> tuple[Operator, ...]:
        """The operators that lowtide lacks. One matters only if a call does reach it."""
        return tuple(used for used in self.operators if not used.supported)


def with_placeholders(
    parameters: Sequence[Parameter],
    options: Mapping[str, Any],
    positional: Sequence[object],
    named: Mapping[str, object],
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Turns shapes that were given for tensors into their types. With no arguments, it takes the declared shapes."""
    names = options.get("image_inputs") or [parameter.name for parameter in parameters[:1]]
    pictures = [] if options.get("image") is None else [names] if isinstance(names, str) else names
    by_name = {parameter.name.removesuffix(":0"): parameter for parameter in parameters}

    def is_picture(parameter: Parameter) -> bool:
        return parameter.name.removesuffix(":0") in (name.removesuffix(":0") for name in pictures)

    def typed(parameter: Parameter | None, value: object) -> object:
        if parameter is None or parameter.annotation is not None or not isinstance(value, tuple | list):
            return value
        if not all(hasattr(size, "__index__") and not getattr(size, "ndim", 0) for size in value):
            return value
        return TensorType(value, "u8" if is_picture(parameter) else parameter.dtype or "f32")

    if not positional and not named:
        named = {parameter.name: parameter.shape for parameter in parameters if not parameter.optional}
        for parameter in (parameter for parameter in parameters if not parameter.optional):
            shape = parameter.shape
            if shape is None or is_picture(parameter) or not all(isinstance(size, int) for size in shape):
                raise InputError(
                    f"the file does not fix the shape of {parameter.name!r}. Give one, as in (1, 3, 224, 224)"
                )
    in_order = iter(parameters)
    return (
        tuple(typed(next(in_order, None), value) for value in positional),
        {name: typed(by_name.get(name.removesuffix(":0")), value) for name, value in named.items()},
    )
