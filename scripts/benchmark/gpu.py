"""Times lowtide beside PyTorch on a GPU that nothing else uses."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

from ..compare.exported import Exported
from .cases import case_folder, prepare
from .gpu_engines import ENGINES

MEDIANS = ["latency_ms", "first_result_ms", "peak_bytes", "closed_bytes"]


def call(module: str, *words: object, cache: Path | None = None) -> Any:
    """The JSON that a module prints."""
    environment = os.environ | {"PYTHONWARNINGS": "ignore"} | ({"LOWTIDE_CACHE_DIR": str(cache)} if cache else {})
    return json.loads(subprocess.check_output([sys.executable, "-m", module, *map(str, words)], env=environment))


def bench(folder: Path, precision: str, cache: Path | None = None) -> Any:
    case, flags = Exported.read(folder), ["--device=cuda", f"--precision={precision}", "--seconds=0", "--json"]
    return call("lowtide", "bench", case.path("traced"), *case.input_files(0), *flags, cache=cache)


def count_flops(folder: Path) -> int:
    """At both precisions, which also fills the kernel cache."""
    return max(int(bench(folder, precision)["flops"]) for precision in ("tf32", "f16"))


def time_loads(folder: Path) -> dict[str, float]:
    """From the start of loading to the first result, with an empty kernel cache and then a full one."""
    with tempfile.TemporaryDirectory() as cache:
        return {key: bench(folder, "tf32", Path(cache))["first_result_ms"] for key in ("cold_ms", "warm_ms")}


def summarise(runs: Sequence[Any]) -> dict[str, Any]:
    return {key: statistics.median(run[key] for run in runs) for key in MEDIANS} | {
        "round_latencies_ms": [run["latency_ms"] for run in runs],
        "error": max(run["error"] for run in runs),
        "bound": runs[0]["bound"],
        "matches": all(run["matches"] for run in runs),
    }


def measure(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The results after each round."""
    root, models, batches = arguments.folder, arguments.models, arguments.batches
    folders = {(name, batch): case_folder(root, name, "gpu", batch) for name, batch in product(models, batches)}
    trials = list(product(folders, ENGINES))
    with ThreadPoolExecutor(arguments.jobs) as pool, tempfile.NamedTemporaryFile() as lock:

        def run(trial: tuple[tuple[str, int], str]) -> Any:
            (name, batch), engine = trial
            result = call(f"{__package__}.gpu_engines", engine, folders[name, batch], arguments.seconds, lock.name)
            print(f"{name}, batch {batch}, {engine}: {result['latency_ms']:.3f} ms", file=sys.stderr)
            return result

        list(pool.map(lambda name: prepare(root, name, "gpu", batches), models))
        flops = dict(zip(folders, pool.map(count_flops, folders.values()), strict=True))
        loads = {name: time_loads(folders[name, batches[0]]) for name in models}
        about = call(f"{__package__}.gpu_peak") | {"seconds": arguments.seconds, "jobs": arguments.jobs, "loads": loads}
        runs: list[Any] = []
        for rounds in range(1, arguments.rounds + 1):
            # In waves, since a process that began to set up would keep all the others from being timed.
            for first in range(0, len(trials), arguments.jobs):
                runs += pool.map(run, trials[first : first + arguments.jobs])
            rows = [
                {"model": name, "batch": batch, "flops": flops[name, batch], "engine": engine}
                | summarise(runs[index :: len(trials)])
                for index, ((name, batch), engine) in enumerate(trials)
            ]
            yield about | {"rounds": rounds, "results": rows}
