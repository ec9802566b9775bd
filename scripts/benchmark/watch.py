"""Measures what `lowtide watch` costs: its processor time, the time that its program loses, and its own memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

# This is the program that is watched. It holds 1 GiB, which makes reading its memory map costly, and it maps and unmaps
# all the time, which has to wait while the map is read. It prints its parent's processor time and its own time asleep,
# each as a share of the wall time. Time lost to other programs counts in neither.
WORKER = """
import mmap, os, pathlib, sys, time
def clocks():
    own, parent = (pathlib.Path(f"/proc/{id}/schedstat").read_text().split() for id in (os.getpid(), os.getppid()))
    return time.monotonic_ns(), int(own[0]), int(own[1]), int(parent[0])
held = b"1" * (1 << 30)
before = clocks()
while time.monotonic_ns() < before[0] + float(sys.argv[1]) * 1e9:
    with mmap.mmap(-1, 1 << 20) as block:
        block.write(held[: 1 << 20])
wall, ran, queued, parent = (after - start for after, start in zip(clocks(), before))
print(parent / wall, (wall - ran - queued) / wall)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lowtide", type=Path, default=Path("target/release/lowtide"))
    parser.add_argument("--seconds", default="20", help="the length of each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", default="300", help="seconds for which it is itself watched, at 1 ms between samples")


def run(arguments: argparse.Namespace) -> bool:
    quiet: list[str | Path] = [arguments.lowtide, "watch", "--output", os.devnull]

    worker = [sys.executable, "-c", WORKER, arguments.seconds]
    for label, command in {"alone": worker, "watched": [*quiet, "--", *worker]}.items():
        rounds = [subprocess.check_output(command).split() for _ in range(arguments.rounds)]
        parent, asleep = (statistics.median(float(shares[at]) for shares in rounds) for at in (0, 1))
        print(f"{label}: its parent used {parent:.2%} of a core, and it slept for {asleep:.2%} of the time")

    watched = [arguments.lowtide, "watch", "--json", "--", *quiet, "--interval", "0.001", "sleep", arguments.long]
    print("watch, watched:", json.loads(subprocess.check_output(watched))["summary"])
    return True
