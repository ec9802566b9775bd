"""The limit covers all that lowtide takes, by the kernel's count: planning, computed weights and programs too."""

import json
import pickle
import shutil
import time
from itertools import pairwise

import lowtide
import numpy as np
import pytest
from graphs import node, save
from support import DIGITS, python

MIB = 1 << 20

# The promise allows 16 MiB, of which lowtide's code takes about 5. The measurement leaves code out.
ALLOWANCE = 11 * MIB

# Runs a model under a limit, and prints the outcome with the peak growth of the process's anonymous memory.
MEASURE = """
import json, re, sys, lowtide, numpy as np
def status(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
path, limit, x = sys.argv[1], int(sys.argv[2]), np.load(sys.argv[3])
lowtide.Runtime(threads=1).close()
open("/proc/self/clear_refs", "w").write("5")
before = status("RssAnon")
try:
    with lowtide.load(path, memory_limit=limit, threads=2) as model:
        y = model(x)
        outcome = {"results": y.nbytes, "sample": y.ravel()[:64].tolist()}
except lowtide.MemoryLimitError as error:
    outcome = {"results": 0, "refusal": str(error)}
print(json.dumps(outcome | {"growth": status("VmHWM") - status("RssFile") - before - outcome["results"]}))
"""


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def normalised_weight():
    v, x = random(2048, 4096), random(1, 4096)
    nodes = [node("ReduceL2", "v axes", "norm"), node("Div", "v norm", "w"), node("Gemm", "x w", "y", transB=1)]
    return nodes, {"v": v, "axes": np.array([1])}, x, x @ (v / np.linalg.norm(v, axis=1, keepdims=True)).T


def dequantised_weight():
    q, x = (random(4096, 2048) * 20).astype(np.int8), random(1, 4096)
    nodes = [node("DequantizeLinear", "q scale", "w"), node("MatMul", "x w", "y")]
    return nodes, {"q": q, "scale": np.float32(0.001)}, x, x @ (q * np.float32(0.001))


def transposed_weight():
    w, x = random(2048, 3000), random(1, 2048)
    return [node("MatMul", "x w", "y")], {"w": w}, x, x @ w


def half_weight_beside_unused_ones():
    w, x = random(2048, 3072).astype(np.float16), random(1, 3072)
    nodes = [node("Cast", "half", "w", to=1), node("Gemm", "x w", "y", transB=1)]
    return nodes, {"half": w, "unused": random(6 * MIB)}, x, x @ w.T.astype(np.float32)


def table_in_one_row():
    table, x = random(1, 1, 8 * MIB), random(1, 1, 1)
    return [node("Mul", "x table", "y")], {"table": table}, x, x * table


def range_as_a_weight():
    bounds = {"start": np.float32(-8), "stop": np.float32(8), "step": np.float32(2**-19)}
    nodes = [node("Range", "start stop step", "range"), node("Reshape", "range shape", "w")]
    x, w = random(1, 2048), np.arange(-8, 8, 2**-19).reshape(2048, 4096)
    return [*nodes, node("MatMul", "x w", "y")], bounds | {"shape": np.array([2048, 4096])}, x, x @ w


def long_recurrence():
    weights = {"W": np.full((1, 16, 4), 0.1, np.float32), "R": np.zeros((1, 16, 4), np.float32)}
    gate, cell = 1 / (1 + np.exp(-0.4)), [0.0]
    for _ in range(16):
        cell.append(gate * (cell[-1] + np.tanh(0.4)))
    expected = np.repeat(gate * np.tanh(cell[1:]), 4)
    return [node("LSTM", "x W R", "y", hidden_size=4)], weights, np.ones((2500, 1, 4), np.float32), expected


def long_chain():
    names = ["x", *(f"v{index}" for index in range(15_000)), "y"]
    steps = enumerate(pairwise(names))
    nodes = [node("Softmax" if index % 2 else "Neg", source, target) for index, (source, target) in steps]
    return nodes, {}, np.ones((1, 4), np.float32), np.full(4, -0.25)


def measure(path, x, limit):
    np.save(path.with_name("x.npy"), x)
    return json.loads(python("-c", MEASURE, path, limit, path.with_name("x.npy")).stdout)


LARGE_WEIGHTS = [
    normalised_weight,
    dequantised_weight,
    transposed_weight,
    half_weight_beside_unused_ones,
    table_in_one_row,
    range_as_a_weight,
]
LARGE_GRAPHS = [long_recurrence, long_chain]


@pytest.mark.parametrize("make", LARGE_WEIGHTS + LARGE_GRAPHS)
def test_the_planned_total_is_enough_and_is_not_passed(make, tmp_path):
    nodes, weights, x, expected = make()
    path = save(tmp_path, nodes, weights, x.shape)
    plan = lowtide.plan(path, x, threads=2)
    outcome = measure(path, x, plan.total_bytes)
    np.testing.assert_allclose(outcome["sample"], expected.ravel()[:64], rtol=1e-3, atol=1e-3)
    assert outcome["growth"] <= plan.total_bytes + ALLOWANCE
    # Nor is the total far more than what is taken.
    assert plan.total_bytes <= (outcome["growth"] * 2 if make in LARGE_GRAPHS else outcome["growth"] + 2 * MIB)


@pytest.mark.parametrize("make", LARGE_GRAPHS)
@pytest.mark.parametrize("limit", [2 * MIB, 12 * MIB])
def test_a_graph_that_is_too_large_is_refused_before_it_grows(make, limit, tmp_path):
    nodes, weights, x, _ = make()
    outcome = measure(save(tmp_path, nodes, weights, x.shape), x, limit)
    assert "no room for" in outcome["refusal"]
    assert outcome["growth"] <= limit + ALLOWANCE


def test_the_planned_total_is_enough_after_the_file_has_moved(tmp_path, monkeypatch):
    x, deep = np.ones((1, 1, 8, 8), np.float32), tmp_path.joinpath(*["folder" * 10] * 5)
    deep.mkdir(parents=True)
    shutil.copy(DIGITS, deep)
    monkeypatch.chdir(deep)
    total = lowtide.plan(DIGITS, x, threads=1).total_bytes
    for path in (DIGITS.name, deep / DIGITS.name):
        assert lowtide.load(path, memory_limit=total, threads=1)(x).shape == (1, 10)


# Sixteen threads, which all stay alive, plan one shape each in turn.
PLAN_ON_THREADS = """
import re, sys, threading, lowtide, numpy as np
def resident():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
limit = lowtide.plan(sys.argv[1], (150, 16, 4), threads=1).total_bytes + (1 << 20)
model, planned = lowtide.load(sys.argv[1], threads=1, memory_limit=limit), threading.Semaphore(0)
def plan(batch):
    model(np.ones((150, batch, 4), np.float32))
    planned.release()
    threading.Event().wait()
before = resident()
for batch in range(1, 17):
    threading.Thread(target=plan, args=[batch], daemon=True).start()
    planned.acquire()
print(resident() - before - limit)
"""


def test_planning_leaves_no_heap_behind_on_each_thread(tmp_path):
    nodes, weights, *_ = long_recurrence()
    path = save(tmp_path, nodes, weights, (150, "batch", 4))
    assert int(python("-c", PLAN_ON_THREADS, path).stdout) <= ALLOWANCE


def test_a_sleeping_model_keeps_room_to_plan_again(tmp_path):
    nodes, weights, x, expected = long_chain()
    path = save(tmp_path, nodes, weights, x.shape)
    (tmp_path / "other").mkdir()
    other = save(tmp_path / "other", [node("Mul", "x w", "y")], {"w": random(1, MIB // 2)}, (1, 1))
    limit = lowtide.plan(path, x, threads=1).total_bytes
    with lowtide.Runtime(threads=1, memory_limit=limit, idle_timeout=0.05) as runtime:
        model, others = runtime.load(path), []
        model(x)
        while any(entry.purpose == "arena" for entry in runtime.memory().entries):
            time.sleep(0.05)
        with pytest.raises(lowtide.MemoryLimitError):
            while True:
                others.append(runtime.load(other))
        np.testing.assert_allclose(model(x).ravel(), expected)


def test_a_refusal_carries_its_numbers_through_a_pickle():
    with pytest.raises(lowtide.MemoryLimitError) as caught:
        lowtide.load(DIGITS, memory_limit="1MiB", threads=1)(np.ones((64, 1, 256, 256), np.float32))
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == str(caught.value) and str(error).startswith("no room for running digits.pt")
    assert error.needed_bytes > MIB and 0 < error.available_bytes < error.limit_bytes == MIB
