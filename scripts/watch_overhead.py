"""Measures what `lowtide watch` costs: its processor time, the time that its program loses, and its own memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

# It holds 1 GiB, which makes a census costly, and maps and unmaps all the time, which a census holds up. It prints the
# share of its time that went to its parent, or to sleeping on a lock. Time that other programs take is left out.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lowtide", type=Path, default=Path("target/release/lowtide"))
    parser.add_argument("--seconds", default="20", help="of each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", default="300", help="seconds for which it is itself watched, at 1 ms between samples")
    arguments = parser.parse_args()
    quiet: list[str | Path] = [arguments.lowtide, "watch", "--output", os.devnull]

    worker = [sys.executable, "-c", WORKER, arguments.seconds]
    for label, command in {"alone": worker, "watched": [*quiet, "--", *worker]}.items():
        rounds = [subprocess.check_output(command).split() for _ in range(arguments.rounds)]
        parent, asleep = (statistics.median(float(shares[at]) for shares in rounds) for at in (0, 1))
        print(f"{label}: its parent used {parent:.2%} of a core, and it slept for {asleep:.2%} of the time")

    watched = [arguments.lowtide, "watch", "--json", "--", *quiet, "--interval", "0.001", "sleep", arguments.long]
    print("watch, watched:", json.loads(subprocess.check_output(watched))["summary"])


if __name__ == "__main__":
    main()
