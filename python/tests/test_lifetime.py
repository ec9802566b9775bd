import gc
import importlib.util
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import lowtide
import numpy as np
import pytest
from support import METHODS, assert_same, numbers, python

X = numbers(2, 3)


def test_closing(runtime):
    with lowtide.load(METHODS) as model:
        result = model(X)
    model.close()
    assert model.closed and model.runtime.closed and "closed" in repr(model)
    assert model.memory().total_bytes == 0
    assert_same(result, X * 2 + 1)
    for use in (lambda: model(X), lambda: model.reserve(X), lambda: model.runtime.load(METHODS)):
        with pytest.raises(lowtide.ClosedError, match="closed"):
            use()

    first, second = runtime.load(METHODS), runtime.load(METHODS)
    first.close()
    assert_same(second(X), X * 2 + 1)
    runtime.close()
    assert second.closed


def test_garbage_collection_closes(runtime):
    empty = runtime.memory().total_bytes
    model = runtime.load(METHODS, entry="cube")
    model(np.eye(64, dtype="f4"))
    model.cycle, alive = model, weakref.ref(model)
    assert runtime.memory().total_bytes > empty
    del model
    gc.collect()
    assert alive() is None and runtime.memory().total_bytes == empty


def test_a_model_keeps_its_runtime():
    model = lowtide.Runtime().load(METHODS)
    gc.collect()
    assert_same(model(X), X * 2 + 1)


def test_an_idle_runtime_gives_back_and_wakes():
    with lowtide.load(METHODS, entry="embed", idle_timeout=0.05) as model:
        result, deadline = model(numbers(1, 4)), time.monotonic() + 30
        while model.memory().total_bytes:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert_same(model(numbers(1, 4)), result)


def test_calls_release_the_gil(method):
    cube, x, seen = method("cube"), np.eye(256, dtype="f4"), []
    cube(x)

    def call_until_seen():
        seen.append(any(cube(x) is not None and seen for _ in range(2000)))

    interval = sys.getswitchinterval()
    # This thread now runs again only if the other lets go of the GIL, or ends.
    sys.setswitchinterval(1000)
    try:
        caller = threading.Thread(target=call_until_seen)
        caller.start()
        seen.append("main")
        caller.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == ["main", True]


def test_close_and_trim_race_with_calls():
    model, started = lowtide.load(METHODS, threads=1, concurrency=2), threading.Barrier(5)

    def call_until_closed(size):
        x = numbers(size, 50)
        started.wait()
        with pytest.raises(lowtide.ClosedError):
            while True:
                assert_same(model(x), x * 2 + 1)

    with ThreadPoolExecutor(4) as pool, model:
        callers = pool.map(call_until_closed, range(1, 5))
        started.wait()
        for _ in range(20):
            model.runtime.trim()
    list(callers)


EXIT = """
import atexit, queue, sys, threading, time

def use_a_thread_at_exit():
    requests.put(None)
    print(answers.get(timeout=30))

atexit.register(use_a_thread_at_exit)
import lowtide, numpy
library = __import__(sys.argv[2])
model, x = lowtide.load(sys.argv[1], entry="cube", concurrency=2), library.eye(64)
requests, answers, started = queue.Queue(), queue.Queue(), threading.Barrier(4)

class Slow:
    def __array__(self, dtype=None, copy=None):
        time.sleep(0.001)
        return numpy.eye(64)

def keep_calling(argument):
    started.wait()
    while True:
        model(argument)

def serve():
    requests.get()
    answers.put(int(model(x).sum()))

threading.Thread(target=serve, daemon=True).start()
for argument in (x, x, Slow()):
    threading.Thread(target=keep_calling, args=[argument], daemon=True).start()
started.wait()
kept = model(x)
"""


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_exit_with_daemon_threads_in_calls(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    done = python("-c", EXIT, METHODS, library)
    assert (done.stdout, done.stderr) == ("64\n", "")


FORK = """
import os, sys, threading, warnings, lowtide, numpy
warnings.simplefilter("ignore", DeprecationWarning)
model, x = lowtide.load(sys.argv[1], entry="cube", threads=2), numpy.eye(200, dtype="f4")
def keep_calling():
    while True:
        model(x)
model(x)
threading.Thread(target=keep_calling, daemon=True).start()
child = os.fork()
os.write(1, b"%.1f " % model(x).sum())
assert child == 0 or os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_can_call():
    assert python("-c", FORK, METHODS).stdout.split() == ["200.0", "200.0"]


KEEP = """
import sys, lowtide, numpy
model, x = lowtide.load(sys.argv[1], entry="embed"), numpy.ones((1, 4), "f4")
results = [model(x)]
first, before = results[0].copy(), model.memory().resident_bytes
for _ in range(10_000):
    x += 1
    results.append(model(x))
print(model.memory().resident_bytes - before - 10_000 * first.nbytes)
model.close()
assert first.nbytes == 2048 and numpy.array_equal(results[0], first) and not numpy.array_equal(results[1], first)
assert not {"torch", "cupy", "PIL"} & set(sys.modules)
"""


def test_kept_results_cost_little_beyond_their_bytes():
    assert int(python("-c", KEEP, METHODS).stdout) <= 2 << 20
