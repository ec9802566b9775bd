"""Every importer's elementwise, pooling and sampling operators on extreme values, infinities and NaN.

scripts/fixtures/extremes_store.py describes the recordings.
"""

import json
import re
import shutil
from pathlib import Path

import lowtide
import numpy as np
import pytest

MODELS = sorted(path.with_suffix("") for path in (Path(__file__).parent / "fixtures/extremes").glob("*.npz"))

# The error relative to each value, however small that is, and a floor in steps among the subnormal numbers.
TOLERANCES = {"float16": (2e-3, 2), "float32": (1e-5, 100), "float64": (1e-12, 1000)}
# GELU's far tail is a coarser fit, and the frameworks round the small weights of these filters in f32.
COARSE_CASES, COARSE_TOLERANCE = re.compile("(?i)gelu|cubic|lanczos"), 5e-4
# The frameworks' own vector and scalar code disagree on which zero these give.
SIGNLESS_CASES = re.compile("(?i)max|min|clamp|clip|relu|lerp|alpha|remainder")


def agrees(case, actual, expected):
    if expected.dtype.kind != "f":
        return actual == expected
    tolerance, steps = TOLERANCES[expected.dtype.name]
    if expected.dtype == "f4" and COARSE_CASES.search(case):
        tolerance = COARSE_TOLERANCE
    floor = steps * float(np.finfo(expected.dtype).smallest_subnormal)
    with np.errstate(over="ignore"):
        close = np.isclose(actual.astype("f8"), expected.astype("f8"), tolerance, floor, equal_nan=True)
    other_zero = (actual == 0) & (expected == 0) & (np.signbit(actual) != np.signbit(expected))
    return close if SIGNLESS_CASES.search(case) else close & ~other_zero


def differences(runtime, model):
    """A line for each case that has wrong elements."""
    inputs = dict(np.load(f"{model}.npz"))
    cases, answers = json.loads(inputs.pop("cases").item()), inputs.pop("answers").tobytes()
    outputs = None if model.suffix == ".pt" else [f"y{index}" for index in range(len(cases))]
    results = runtime.load(model, outputs=outputs, precision="f32")(*inputs.values())
    for (case, dtype, shape), actual in zip(cases, results.values() if outputs else results, strict=True):
        answer, truth = np.frombuffer(answers, dtype, 2 * int(np.prod(shape))).reshape(2, *shape)
        answers = answers[2 * answer.nbytes :]
        assert (actual.dtype, actual.shape) == (answer.dtype, answer.shape), case
        wrong = np.argwhere(~(agrees(case, actual, answer) | agrees(case, actual, truth))).tolist()
        if wrong:
            at = tuple(wrong[0])
            given = {name: array[at].item() for name, array in inputs.items() if array.shape == actual.shape}
            yield f"{case}: {len(wrong)} wrong. At {at} {given} it gives {actual[at]}, not {answer[at]} or {truth[at]}"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runtime(request):
    if request.param == "cuda" and shutil.which("nvidia-smi") is None:
        pytest.skip("there is no NVIDIA GPU")
    with lowtide.Runtime(device=request.param) as runtime:
        yield runtime


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.stem)
def test_extreme_values_give_the_frameworks_answer_or_the_true_one(runtime, model):
    report = "\n".join(differences(runtime, model))
    assert not report, report
