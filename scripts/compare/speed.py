"""Times one network from each of its formats, each in a fresh process, in alternating rounds."""

import statistics
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

from .command import Lowtide, print_table
from .exported import Exported

MIB = 1 << 20


def compare_speed(
    lowtide: Lowtide,
    models: Mapping[str, Exported],
    formats: Sequence[str],
    precisions: Sequence[str],
    rounds: int,
    seconds: float,
) -> None:
    rows = []
    for (name, exported), precision in product(models.items(), precisions):
        written = [file_format for file_format in formats if file_format in exported.files]
        rest: list[str | Path] = [*exported.input_files(0), f"--seconds={seconds}"]
        results = [
            [lowtide.call("bench", [exported.path(each), *rest], precision) for each in written] for _ in range(rounds)
        ]
        for file_format, runs in zip(written, zip(*results, strict=True), strict=True):
            medians = [run["latency_ms"]["median"] for run in runs]
            peak = max(run["peak_resident_bytes"] for run in runs)
            latency = [f"{statistics.median(medians):.2f}", f"{min(medians):.2f} to {max(medians):.2f}"]
            rows.append([name, precision, file_format, *latency, f"{peak / MIB:.0f}"])
    print_table(["Model", "Precision", "Format", "Median ms", "Range of rounds", "Peak resident MiB"], rows)
    print(f"\nOn {lowtide.device} with {lowtide.threads} threads; {rounds} rounds of {seconds:g} s.")
