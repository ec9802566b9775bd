"""Ctrl-C stops the main thread inside lowtide. Each test starts an interpreter, to keep its signals from pytest."""

import os
import shutil
from itertools import pairwise

import numpy as np
import pytest
from graphs import node, save
from support import python

# A call on `huge` would take minutes, and `python` gives up long before that.
START = """
import os, signal, sys, threading, time, lowtide, numpy as np
model = lowtide.load(sys.argv[1], threads=2, device=sys.argv[2])
small, huge = np.ones((1, 1024), np.float32), np.ones((20_000, 1024), np.float32)
def ctrl_c_soon():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
def interrupted(work):
    ctrl_c_soon()
    try:
        work()
    except KeyboardInterrupt:
        return True
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    names = ["x", *(f"v{index}" for index in range(1000)), "y"]
    nodes = [node("MatMul", f"{source} w", target) for source, target in pairwise(names)]
    path = save(tmp_path_factory.mktemp("slow"), nodes, {"w": np.eye(1024, dtype=np.float32)}, ["n", 1024])
    return lambda program, device="cpu", **options: python("-c", START + program, path, device, timeout=30, **options)


def test_a_call_stops_and_the_model_stays_usable(run):
    run("assert interrupted(lambda: model(huge)) and (model(small) == 1).all()")


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("nvidia-smi") is None, reason="there is no NVIDIA GPU")
def test_compiling_and_a_long_call_stop_on_a_gpu(run, tmp_path):
    program = """
def seconds_to_stop(work):
    start = time.monotonic()
    assert interrupted(work)
    return time.monotonic() - start - 0.2
huge = np.ones((200_000, 1024), np.float32)
model.reserve(small.shape)
print("compiling stopped after", seconds_to_stop(lambda: model(huge)))
model.reserve(huge.shape)
print("a call stopped after", seconds_to_stop(lambda: model(huge)))
assert (model(huge[:3000]) == 1).all()
"""
    print(run(program, "cuda", env=os.environ | {"LOWTIDE_CACHE_DIR": str(tmp_path)}).stdout)


def test_a_wait_for_another_threads_call_stops(run):
    run("""
model(small), model.reserve(huge.shape)
threading.Thread(target=model, args=(huge,), daemon=True).start()
time.sleep(0.5)
assert interrupted(lambda: model(small))
os._exit(0)
""")


def test_a_handler_may_close_the_model(run):
    run("""
signal.signal(signal.SIGINT, lambda *_: model.close())
ctrl_c_soon()
try:
    model(huge)
except lowtide.ClosedError:
    sys.exit(0)
sys.exit(1)
""")


def test_a_handler_that_raises_nothing_runs_once_and_loses_no_result(run):
    run("""
calls = []
signal.signal(signal.SIGINT, lambda *_: calls.append(1))
ctrl_c_soon()
while not calls:
    assert (model(huge[:24]) == 1).all()
assert calls == [1]
""")


def test_another_thread_may_fork_during_a_call(run):
    run("""
def fork():
    for _ in range(3):
        time.sleep(0.1)
        if (child := os.fork()) == 0:
            os._exit(int(not (model(small) == 1).all()))
        statuses.append(os.waitpid(child, 0)[1])
statuses, forker = [], threading.Thread(target=fork)
forker.start()
while forker.is_alive():
    model(huge[:24])
assert statuses == [0] * 3
""")
