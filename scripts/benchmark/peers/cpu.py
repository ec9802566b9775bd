"""Runs the rounds of the CPU benchmark, which needs a processor that nothing else is using."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

from ...compare.command import Lowtide
from ...compare.exported import Exported
from .cases import case_folder, missing_batches
from .engines import Engine

PACKAGES = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "PyTorch": "torch"}
PEAK_TRIES = 7
MEDIANS = ["latency_ms", "forced_latency_ms", "peak_bytes", "closed_bytes", "trimmed_bytes"]


def processor_fields() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def widest_vectors() -> str:
    flags = processor_fields().get("flags", "").split()
    return next((name for name in ("avx512f", "avx2") if name in flags), "sse")


def processor() -> str:
    fields = processor_fields()
    if "model name" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}, {widest_vectors()})"


def peak_gigaflops(thread_counts: Sequence[int]) -> dict[int, float]:
    """Measures the processor's highest rate of f32 arithmetic with each number of threads."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "peak", Path(__file__).with_name("cpu_peak.c")
        subprocess.run(["cc", "-O2", "-march=native", "-ffp-contract=fast", source, "-o", program], check=True)

        def together(count: int) -> float:
            running = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(count)]
            return sum(float(process.communicate()[0]) for process in running)

        # The best of several tries counts, since a shared machine has slow moments.
        return {count: max(together(count) for _ in range(PEAK_TRIES)) for count in thread_counts}


def count_flops(folder: Path) -> int:
    """Counts the arithmetic of convolutions, matrix products and attention, as the direct method would do it."""
    case = Exported.read(folder)
    command = Lowtide((sys.executable, "-m", "lowtide"), "cpu", os.cpu_count() or 1)
    return int(command.call("bench", [case.path("onnx"), *case.input_files(0), "--seconds=0"])["flops"])


def run(title: str, environment: dict[str, str], folder: Path, threads: int, seconds: float) -> Any:
    command = [sys.executable, "-m", f"{__package__}.cpu_engines", title, str(folder), str(threads), str(seconds)]
    # NumPy's own threads would otherwise spin beside the engine's.
    environment = environment | {"OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([*command, str(time.monotonic())], env=environment)
    return json.loads(output.splitlines()[-1])


def with_forced(result: Any, forced: Any) -> Any:
    """Adds to lowtide's result that of a run which was restricted to another instruction set."""
    return result | {
        "forced_latency_ms": forced["latency_ms"],
        "error": max(result["error"], forced["error"]),
        "matches": result["matches"] and forced["matches"],
    }


def summarise(runs: Sequence[Any]) -> dict[str, Any]:
    return {key: statistics.median(run[key] for run in runs) for key in MEDIANS if key in runs[0]} | {
        # The best round counts for these, since a peer spends its first round filling its cache.
        **{key: min(run[key] for run in runs) for key in ("first_result_ms", "from_import_ms")},
        "round_latencies_ms": [run["latency_ms"] for run in runs],
        "error": max(run["error"] for run in runs),
        "matches": all(run["matches"] for run in runs),
    }


def measure(engines: dict[str, Engine], arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields the results so far after each round."""
    root, models, batches, threads = arguments.folder, arguments.models, arguments.batches, arguments.threads
    for name in models:
        if missing := missing_batches(root, name, "cpu", batches):
            subprocess.run([sys.executable, "-m", f"{__package__}.cpu_cases", root, name, *missing], check=True)
    flops = {name: count_flops(case_folder(root, name, "cpu", batches[0])) // batches[0] for name in models}
    forced = arguments.also_isa or ("avx2" if widest_vectors() == "avx512f" else None)
    about = {
        "forced_isa": forced,
        "processor": processor(),
        "versions": {engine: version(package) for engine, package in PACKAGES.items() if engine in engines},
        "peak_gigaflops": {str(count): peak for count, peak in peak_gigaflops(threads).items()},
        "seconds": arguments.seconds,
    }
    runs: dict[tuple[str, int, int, str], list[Any]] = {key: [] for key in product(models, batches, threads, engines)}
    for rounds in range(1, arguments.rounds + 1):
        for (name, batch, count, engine), results in runs.items():
            case = (case_folder(root, name, "cpu", batch), count, arguments.seconds)
            environment = engines[engine].environment(arguments.baseline)
            results.append(run(engine, environment, *case))
            if forced and engine == "lowtide":
                results[-1] = with_forced(results[-1], run(engine, environment | {"LOWTIDE_ISA": forced}, *case))
            latency = results[-1]["latency_ms"]
            print(f"{name}, batch {batch}, threads {count}, {engine}: {latency:.1f} ms", file=sys.stderr)
        rows = [
            {"model": name, "batch": batch, "threads": count, "flops": flops[name] * batch, "engine": engine}
            | summarise(results)
            for (name, batch, count, engine), results in runs.items()
        ]
        yield about | {"rounds": rounds, "results": rows}
