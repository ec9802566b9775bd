"""Measures what the Python interface costs: importing it, calling it, and keeping its results."""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import lowtide
import numpy as np

TINY = Path(__file__).parents[2] / "python/tests/fixtures/methods.pt"
MIB = 2**20

# This program prints the seconds and the resident bytes that importing lowtide adds to a process with NumPy.
IMPORT = """
import os, time, numpy
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
before, start = resident(), time.perf_counter()
import lowtide
print(time.perf_counter() - start, resident() - before)
"""


def measure_import() -> None:
    runs = [subprocess.check_output([sys.executable, "-c", IMPORT]).split() for _ in range(9)]
    seconds, grown = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"import after NumPy: {seconds * 1e3:.1f} ms, {grown / MIB:.1f} MiB (median of {len(runs)} processes)")


def report_call(name: str, call: Callable[[], object]) -> None:
    call()
    microseconds = statistics.median(timeit.repeat(call, number=1000, repeat=31)) * 1e3
    print(f"warm call, {name}: {microseconds:.2f} us (median of 31 rounds)")


def measure_calls() -> None:
    x, out = np.ones((1, 4), np.float32), np.empty((1, 4), np.float32)
    with lowtide.load(TINY) as model:
        report_call("NumPy", lambda: model(x))
        report_call("NumPy with out=", lambda: model(x, out=out))
        if importlib.util.find_spec("torch"):
            import torch

            tensor, peer = torch.from_numpy(x), torch.jit.load(TINY)
            report_call("PyTorch tensors", lambda: model(tensor))
            with torch.inference_mode():
                report_call("torch.jit.load itself", lambda: peer(tensor))


def measure_kept(model: lowtide.Model, shape: list[int], calls: int) -> bool:
    """Prints what keeping many results costs, and returns whether the first one survives them and `close`."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    results = [model(x)]
    first, before, start = results[0].copy(), model.memory().resident_bytes or 0, time.perf_counter()
    for _ in range(calls):
        x *= -1
        results.append(model(x))
    seconds, grown = time.perf_counter() - start, (model.memory().resident_bytes or 0) - before
    model.close()
    own = calls * first.nbytes
    print(f"{calls} kept results of {model.path.name} on {model.device}, {seconds / calls * 1e3:.3f} ms a call:")
    print(f"  the process grew by their own {own / MIB:.2f} MiB {(grown - own) / MIB:+.2f} MiB")
    is_intact = np.array_equal(results[0], first)
    print(f"  the first is intact after close: {is_intact}")
    return is_intact


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--face", type=Path, help="keep this face model's results, in place of a small model's")
    parser.add_argument("--device", default="cpu", help="the device that computes the kept results")
    parser.add_argument("--calls", type=int, default=10_000, help="the number of results to keep")


def run(arguments: argparse.Namespace) -> bool:
    measure_import()
    if arguments.face:
        model, shape = lowtide.load(arguments.face, device=arguments.device), [1, 3, 112, 112]
    else:
        model, shape = lowtide.load(TINY, entry="embed", device=arguments.device), [1, 4]
    is_intact = measure_kept(model, shape, arguments.calls)
    measure_calls()
    return is_intact
