"""Describes the folder that exporting a model writes: its files, sample inputs and the framework's outputs.

The comparisons read only that folder, so they need NumPy but no framework.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Sequence[NDArray[Any]]

F32_BOUND = 1e-4

# If two different inputs give outputs that differ by less than this, an engine could ignore its input and still match.
LEAST_SENSITIVITY = 1e-2


@dataclass(frozen=True)
class Request:
    """A model to export."""

    name: str
    formats: tuple[str, ...]
    root: Path
    batch: int = 1
    device: str = "cpu"
    threads: int = 1

    @property
    def folder(self) -> Path:
        stem = self.name.replace(":", "-").replace("/", "-")
        return self.root / (stem if self.batch == 1 else f"{stem}-batch{self.batch}")


@dataclass
class Exported:
    """The record kept beside a model's files."""

    folder: Path
    weights: str = ""
    # The number of inputs of each sample.
    samples: list[int] = field(default_factory=list)
    # The file name of each format that was written.
    files: dict[str, str] = field(default_factory=dict)
    # The framework's error message for each format that it could not write.
    unwritable: dict[str, str] = field(default_factory=dict)
    # The framework's own relative error at each precision. f32 is measured against f64, and the others against f32.
    own_errors: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Exported":
        record = folder / "record.json"
        return cls(folder, **json.loads(record.read_text())) if record.exists() else cls(folder)

    def save(self) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        (self.folder / "record.json").write_text(json.dumps(fields, indent=2))

    def add_sample(self, inputs: Arrays, outputs: Arrays) -> None:
        sample = len(self.samples)
        self.samples.append(len(inputs))
        self.folder.mkdir(parents=True, exist_ok=True)
        for path, array in zip(self.input_files(sample), inputs, strict=True):
            np.save(path, array)
        np.savez(self.folder / f"expected-{sample}.npz", *outputs)

    def input_files(self, sample: int) -> list[Path]:
        return [self.folder / f"input-{sample}-{index}.npy" for index in range(self.samples[sample])]

    def expected(self, sample: int) -> Arrays:
        return read_arrays(self.folder / f"expected-{sample}.npz")

    def path(self, file_format: str) -> Path:
        return self.folder / self.files[file_format]

    def lacks(self, formats: Sequence[str]) -> list[str]:
        return [name for name in formats if name not in self.files and name not in self.unwritable]


def read_arrays(path: Path) -> Arrays:
    with np.load(path) as archive:
        return [archive[name] for name in archive.files]


def bound_for(exported: Exported, precision: str) -> tuple[float, str]:
    """Returns the largest relative error that is allowed, as a number and as text for a table."""
    rounding = exported.own_errors["f32"]
    bounds = [(F32_BOUND, ""), (3 * rounding, " (3 x its own f32 rounding)")]
    if precision != "f32":
        # Where the framework overflows in f16, its error in tf32 is used instead, since the mantissa is the same.
        standard = precision if exported.own_errors[precision] < float("inf") else "tf32"
        bounds.append((2 * exported.own_errors[standard], f" (2 x its own in {standard})"))
    bound, reason = max(entry for entry in bounds if entry[0] < float("inf"))
    return bound, f"{bound:.1e}{reason}"


def leaves(result: Any) -> list[Any]:
    if isinstance(result, dict):
        result = list(result.values())
    return [leaf for part in result for leaf in leaves(part)] if isinstance(result, (tuple, list)) else [result]


def relative_error(actual: Arrays, expected: Arrays) -> float:
    """Returns the largest relative L2 error of any output, or infinity if a shape differs or a value is not finite."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return float("inf")
    errors = []
    for got, wanted in zip(actual, expected, strict=True):
        exact = wanted.astype(np.float64)
        errors.append(float(np.linalg.norm(got - exact)) / max(float(np.linalg.norm(exact)), 1e-30))
    return max(errors) if np.isfinite(errors).all() else float("inf")


def check_sensitivity(outputs: Arrays, other_outputs: Arrays) -> None:
    change = relative_error(other_outputs, outputs)
    if not LEAST_SENSITIVITY <= change < float("inf"):
        raise ValueError(f"another input changes the output by {change:.0e}, so a match would prove nothing")


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:160] if lines else ''}"
