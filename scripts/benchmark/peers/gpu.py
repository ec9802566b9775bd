"""Runs the rounds of the GPU benchmark, which needs a card that nothing else is using."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

from ...compare.exported import Exported
from .cases import case_folder, missing_batches
from .engines import GPU_ENGINES, Engine

MEDIANS = ["latency_ms", "first_result_ms", "peak_bytes", "closed_bytes"]


def call(environment: dict[str, str], module: str, *words: object) -> Any:
    """Runs a Python module in a new process, and returns the JSON that it prints."""
    return json.loads(subprocess.check_output([sys.executable, "-m", module, *map(str, words)], env=environment))


def bench(folder: Path, precision: str, environment: dict[str, str]) -> Any:
    case, flags = Exported.read(folder), ["--device=cuda", f"--precision={precision}", "--seconds=0", "--json"]
    return call(environment, "lowtide", "bench", case.path("traced"), *case.input_files(0), *flags)


def warm_up(folder: Path, engines: Sequence[Engine], baseline: Path | None) -> int:
    """Fills the kernel cache for each of lowtide's engines, and returns the case's count of operations."""
    ours = [engine for engine in engines if engine.is_lowtide] or [GPU_ENGINES["lowtide f16"]]
    return max(int(bench(folder, engine.precision, engine.environment(baseline))["flops"]) for engine in ours)


def time_loads(folder: Path, environment: dict[str, str]) -> dict[str, float]:
    """Times lowtide from the start of loading to the first result, with an empty kernel cache and then a full one."""
    with tempfile.TemporaryDirectory() as cache:
        environment = environment | {"LOWTIDE_CACHE_DIR": cache}
        return {key: bench(folder, "tf32", environment)["first_result_ms"] for key in ("cold_ms", "warm_ms")}


def summarise(runs: Sequence[Any]) -> dict[str, Any]:
    return {key: statistics.median(run[key] for run in runs) for key in MEDIANS} | {
        "round_latencies_ms": [run["latency_ms"] for run in runs],
        "error": max(run["error"] for run in runs),
        "bound": runs[0]["bound"],
        "matches": all(run["matches"] for run in runs),
    }


def measure(engines: dict[str, Engine], arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields the results so far after each round."""
    root, models, batches = arguments.folder, arguments.models, arguments.batches
    folders = {(name, batch): case_folder(root, name, "gpu", batch) for name, batch in product(models, batches)}
    trials = list(product(folders, engines))
    environment = GPU_ENGINES["lowtide tf32"].environment(None)
    with ThreadPoolExecutor(arguments.jobs) as pool, tempfile.NamedTemporaryFile() as lock:

        def prepare(name: str) -> None:
            if missing := missing_batches(root, name, "gpu", batches):
                subprocess.run([sys.executable, "-m", f"{__package__}.gpu_cases", root, name, *missing], check=True)

        def run(trial: tuple[tuple[str, int], str]) -> Any:
            (name, batch), engine = trial
            words = [engine, root, name, batch, arguments.seconds, lock.name, arguments.compile_mode]
            result = call(engines[engine].environment(arguments.baseline), f"{__package__}.gpu_engines", *words)
            print(f"{name}, batch {batch}, {engine}: {result['latency_ms']:.3f} ms", file=sys.stderr)
            return result

        list(pool.map(prepare, models))
        counts = pool.map(lambda folder: warm_up(folder, list(engines.values()), arguments.baseline), folders.values())
        flops = dict(zip(folders, counts, strict=True))
        about = call(environment, f"{__package__}.gpu_peak")
        about |= {"seconds": arguments.seconds, "jobs": arguments.jobs, "compile_mode": arguments.compile_mode}
        if "lowtide tf32" in engines:
            about["loads"] = {name: time_loads(folders[name, batches[0]], environment) for name in models}
        runs: list[Any] = []
        for rounds in range(1, arguments.rounds + 1):
            # The processes start in waves, since one that is still setting up keeps all the others from being timed.
            for first in range(0, len(trials), arguments.jobs):
                runs += pool.map(run, trials[first : first + arguments.jobs])
            rows = [
                {"model": name, "batch": batch, "flops": flops[name, batch], "engine": engine}
                | summarise(runs[index :: len(trials)])
                for index, ((name, batch), engine) in enumerate(trials)
            ]
            yield about | {"rounds": rounds, "results": rows}
