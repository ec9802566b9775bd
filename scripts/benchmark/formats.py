"""Times one network from each of its formats, each in a fresh process, in alternating rounds."""

import argparse
import statistics
from itertools import product
from pathlib import Path

from ..compare.command import Lowtide, print_table
from ..compare.exported import Request
from ..compare.frameworks import FORMATS, MODELS, all_built, export_all

MIB = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help="any names that `python -m scripts.compare --help` lists")
    add("--formats", nargs="+", choices=FORMATS, default=["traced", "pt2", "onnx"])
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--precisions", nargs="+", choices=["f32", "tf32", "f16"], help="(default: all that the device has)")
    add("--batch", type=int, default=1)
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3, help="the number of fresh processes for each figure")
    add("--seconds", type=float, default=2.0, help="the time that is measured in each round")
    add("--lowtide", type=Path, default=Path("target/release/lowtide"), help="the command to time")
    add("--folder", type=Path, default=Path("build/models"), help="where exported models are kept")


def run(arguments: argparse.Namespace) -> bool:
    formats, rounds, seconds = tuple(arguments.formats), arguments.rounds, arguments.seconds
    precisions = arguments.precisions or (["tf32", "f32", "f16"] if arguments.device == "cuda" else ["f32"])
    lowtide = Lowtide([arguments.lowtide.resolve()], arguments.device, arguments.threads)
    requests = [
        Request(name, formats, arguments.folder, arguments.batch, threads=arguments.threads)
        for name in arguments.models
    ]
    models = all_built(export_all(requests, jobs=1))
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
    return True
