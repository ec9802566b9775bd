"""A model's own checks fail the call.

scripts/fixtures/checks_*.py save the models, and confirm that the frameworks raise.
"""

from pathlib import Path

import lowtide
import numpy as np
import onnx
import pytest
from support import assert_same

FOLDER = Path(__file__).parent / "fixtures/checks"
SOUND, FAULTY = np.float32([1, 2]), np.float32([1, 11])


def assert_checks(model, message):
    for _ in range(2):
        with pytest.raises(lowtide.InputError, match=message):
            model(FAULTY)
        assert_same(model(SOUND), SOUND * 2)


@pytest.mark.parametrize("form", ["functions", "frozen", "version_1"])
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("guarded", "Assert: the model's own check failed: too large Condition x <= y did not hold"),
        ("plain", "Assert: the model's own check failed: too large"),
        ("captured_message", "Assert: the model's own check failed: too large"),
        ("numerics", "CheckNumerics: .* NaN or an infinity: too large"),
        ("in_a_branch", "too large"),
        ("in_a_loop", "too large"),
        ("negative_power", "negative power"),
        ("negative_length", "not between 0 and 9"),
    ],
)
def test_tensorflow(runtime, form, case, message):
    assert_checks(runtime.load(FOLDER / f"{form}.pb", outputs=[f"{case}_result"]), message)


@pytest.mark.parametrize(
    ("file", "entry", "message"),
    [
        ("exported.pt2", None, "forward: the model's own check failed: too large"),
        ("scripted.pt", "asserts", "asserts: the model raised an error: AssertionError: too large"),
        ("scripted.pt", "calls_assert", "AssertionError: too large"),
        ("scripted.pt", "raises", "is too large for"),
        ("scripted.pt", "raises_unless", "too large"),
    ],
)
def test_pytorch(runtime, file, entry, message):
    assert_checks(runtime.load(FOLDER / file, entry=entry), message)


def test_onnx_refuses_the_lengths_that_onnx_runtime_does(runtime, tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]>
        reverse (float[N, 1] x, int64[M] lengths) => (float[N, 1] y) { y = ReverseSequence(x, lengths) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "reverse.onnx")
    model = runtime.load(tmp_path / "reverse.onnx")
    for length in (-1, 3):
        with pytest.raises(lowtide.InputError, match="not between 0 and 2"):
            model(SOUND[:, None], np.int64([length]))
    assert_same(model(SOUND[:, None], np.int64([2])), SOUND[::-1, None])
