"""Loads, runs and closes a model many times, and prints the resident memory that is left."""

import argparse
import os
import time
from pathlib import Path

import lowtide
import numpy as np


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path)
    parser.add_argument("input", type=Path, help="a .npy file")
    parser.add_argument("--cycles", type=int, default=1000)


def run(arguments: argparse.Namespace) -> bool:
    array, after = np.load(arguments.input), []
    start, began = resident_mib(), time.perf_counter()
    for _ in range(arguments.cycles):
        with lowtide.load(arguments.model, threads=2) as model:
            model(array)
        after.append(resident_mib())
    print(f"{arguments.cycles} cycles, {(time.perf_counter() - began) / arguments.cycles * 1e3:.1f} ms each")
    print(f"resident MiB: {start:.1f} at the start, {after[0]:.1f} after the first, {after[-1]:.1f} after the last")
    return True
