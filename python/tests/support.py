import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
METHODS = Path(__file__).parent / "fixtures/methods.pt"
NAMED = Path(__file__).parent / "fixtures/named.onnx"
DIGITS = ROOT / "examples/digits/digits.pt"
VIDEO = ROOT / "examples/digits/digits.mp4"
SEVEN = ROOT / "examples/digits/seven.png"


def numbers(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual, expected)


def python(*arguments, timeout=120, **options):
    """Runs a fresh interpreter, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class Foreign:
    """An array of a library that lowtide has never heard of."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)
