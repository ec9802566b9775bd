"""Checks that lowtide matches PyTorch on every PyTorch file under a folder, or refuses it and says why.

Usage: python scripts/check_torchscript_folder.py FOLDER [--lowtide COMMAND] [--shape 1x3x224x224]

TorchScript declares no shapes, so each method is tried on a few, and compared wherever PyTorch accepts them.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

SUFFIXES = {".pt", ".pth", ".ptl", ".jit", ".dat"}
SHAPES = [(2, 2), (3,), (100,), (1,), (2, 1000), (6,), (10,), (2, 3), (1, 3, 224, 224)]
PLAIN_VALUES: dict[str, object] = {"int": 3, "float": 2.5, "number": 3, "bool": True, "str": "text"}
TOLERANCE = 1e-4


def example(declared: Any, shape: tuple[int, ...], dtype: torch.dtype) -> object:
    """Makes up a value of a TorchScript type. It raises KeyError for a class, which it cannot make."""
    parts = [example(part, shape, dtype) for part in declared.containedTypes()]
    match declared.kind():
        case "TensorType":
            return (torch.rand(shape) * 8 + 1).to(dtype)
        case "TupleType":
            return tuple(parts)
        case "ListType":
            return parts * 2
        case "DictType":
            return dict.fromkeys(("foo", "bar"), parts[1])
        case "OptionalType":
            return None
    return PLAIN_VALUES[str(declared)]


def as_argument(value: Any, path: Path) -> str:
    leaves = tree_leaves(value)
    if isinstance(value, torch.Tensor):
        np.save(path.with_suffix(".npy"), value.numpy())
        return f"{path}.npy"
    if leaves and isinstance(leaves[0], torch.Tensor):
        named = value if isinstance(value, dict) else {f"arr_{index}": leaf for index, leaf in enumerate(leaves)}
        np.savez(path, **{name: tensor.numpy() for name, tensor in named.items()})
        return f"{path}.npz"
    return value if isinstance(value, str) else json.dumps(value)


def agrees(output: dict[str, Any], saved: Any, expected: object) -> bool:
    if expected is None or isinstance(expected, str):
        return bool(output.get("value") == expected)
    wanted = expected.numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    got = saved[output["name"]]
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    gap, size = (math.sqrt(np.square(x, dtype=np.float64).sum()) for x in (got.astype(np.float64) - wanted, wanted))
    return gap <= TOLERANCE * size


def lowtide(command: Path, *arguments: object) -> dict[str, Any]:
    done = subprocess.run([command, *map(str, arguments), "--json"], capture_output=True, text=True, check=False)
    reply: dict[str, Any] = json.loads(done.stdout or '{"error": {"kind": "crash"}}')
    return reply


def refusal(reply: dict[str, Any], accepted: set[str]) -> tuple[str, str]:
    error = reply["error"]
    return "refused" if error["kind"] in accepted else "FAILED", error.get("message", "")


def calls(method: Any, shapes: list[tuple[int, ...]]) -> Iterator[tuple[list[object], object]]:
    """Yields the first float arguments and the first integer arguments that PyTorch accepts, with its results."""
    for dtype in (torch.float32, torch.int64):
        for shape in shapes:
            try:
                arguments = [example(argument.type, shape, dtype) for argument in method.schema.arguments[1:]]
                result = method(*(x.clone() if isinstance(x, torch.Tensor) else x for x in arguments))
            except (KeyError, RuntimeError, torch.jit.Error):
                continue
            yield arguments, result
            break


def check_method(command: Path, path: Path, method: Any, shapes: list[tuple[int, ...]]) -> tuple[str, str]:
    verdict = "untested", "PyTorch accepts none of the arguments tried"
    for arguments, expected in calls(method, shapes):
        with tempfile.TemporaryDirectory() as folder:
            given = [as_argument(value, Path(folder) / f"input{index}") for index, value in enumerate(arguments)]
            saved = Path(folder) / "results.npz"
            has_numbers = not all(leaf is None or isinstance(leaf, str) for leaf in tree_leaves(expected))
            reply = lowtide(command, "run", path, *given, "--entry", method.name, *(["-o", saved] * has_numbers))
            if "error" in reply:
                return refusal(reply, {"unsupported"})
            outputs, leaves = reply["results"][0]["outputs"], tree_leaves(expected)
            arrays = dict(np.load(saved)) if has_numbers else {}
        if len(outputs) != len(leaves) or not all(map(agrees, outputs, [arrays] * len(leaves), leaves)):
            return "WRONG", f"on {arguments}"
        verdict = "matches", ""
    return verdict


def check_file(command: Path, path: Path, shapes: list[tuple[int, ...]]) -> Iterator[tuple[str, str, str]]:
    """Yields each method's name, with a verdict and its reason."""
    reply = lowtide(command, "inspect", path)
    try:
        module = torch.jit.load(path, map_location="cpu").eval()
    except RuntimeError:
        yield (
            "",
            *(refusal(reply, {"model", "unsupported"}) if "error" in reply else ("untested", "PyTorch refuses it")),
        )
        return
    if reply.get("error", {}).get("kind") == "unsupported":
        yield "", *refusal(reply, {"unsupported"})
        return
    for name in module._c._method_names():
        if not name.startswith("_"):
            yield name, *check_method(command, path, module._c._get_method(name), shapes)


@torch.no_grad()
def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lowtide", type=Path, default=Path("target/release/lowtide"), help="the command to test")
    parser.add_argument("--shape", action="append", default=[], help="a shape to try first")
    options = parser.parse_args()
    shapes = [tuple(map(int, shape.split("x"))) for shape in options.shape] + SHAPES
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    paths = sorted(path for path in options.folder.rglob("*") if path.suffix in SUFFIXES)
    verdicts: Counter[str] = Counter()
    for path in paths:
        for method, verdict, reason in check_file(options.lowtide.resolve(), path, shapes):
            verdicts[verdict] += 1
            print(f"{verdict:8} {path.relative_to(options.folder)} {method} {reason}".rstrip())
    print(f"\n{len(paths)} files: " + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return verdicts["matches"] > 0 and set(verdicts) <= {"matches", "refused", "untested"}


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
