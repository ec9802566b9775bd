"""Measures one engine in this process, and prints a line of JSON.

    python -m scripts.benchmark.gpu_engines ENGINE CASE_FOLDER SECONDS LOCK_FILE

Latency is from a call to the end of its work, with inputs and results on the GPU. The first result is on the host.
"""

import fcntl
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..compare.exported import Arrays, Exported, bound_for, leaves, relative_error

if TYPE_CHECKING:
    from torch import Tensor

# With the precision whose error bound each must meet. PyTorch as loaded convolves in tf32.
ENGINES = {"lowtide tf32": "tf32", "PyTorch as loaded": "tf32", "lowtide f16": "f16", "PyTorch at its best": "f16"}

AS_LOADED_FILE = "pytorch-as-loaded.pt"
BEST_FILE = "pytorch-best.pt"

# TorchScript profiles and recompiles during its first calls.
WARM_CALLS = 5
WARM_SHARE = 0.3
MIB = 1 << 20


def in_halves(tensor: "Tensor") -> "Tensor":
    import torch

    layout = torch.channels_last if tensor.dim() == 4 else torch.preserve_format
    return tensor.to(torch.float16 if tensor.is_floating_point() else tensor.dtype, memory_format=layout)


def on_host(result: Any) -> Arrays:
    return [leaf if isinstance(leaf, np.ndarray) else leaf.cpu().numpy() for leaf in leaves(result)]


def gpu_bytes() -> int:
    """What the driver counts for this process."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(",") for line in subprocess.check_output(query, text=True).splitlines())
    return sum(int(used) * MIB for process, used in rows if int(process) == os.getpid())


class Stopwatch:
    """Workers may set up side by side, but time and autotune alone. Waiting for that is not counted."""

    def __init__(self, lock: Path, seconds: float) -> None:
        self.lock, self.seconds, self.waited = lock.open("a"), seconds, 0.0
        self.hold(fcntl.LOCK_SH)

    def hold(self, mode: int) -> None:
        start = time.perf_counter()
        fcntl.flock(self.lock, mode)
        self.waited += time.perf_counter() - start

    @contextmanager
    def alone(self) -> Iterator[None]:
        self.hold(fcntl.LOCK_EX)
        yield
        self.hold(fcntl.LOCK_SH)

    def since_start_ms(self) -> float:
        start_ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return 1000 * (time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK") - self.waited)

    def latency_ms(self, call: Callable[[], object]) -> float:
        def times(seconds: float) -> list[float]:
            stamps = [time.perf_counter()]
            while stamps[-1] - stamps[0] < seconds or len(stamps) <= WARM_CALLS:
                call()
                stamps.append(time.perf_counter())
            return [float(gap) for gap in np.diff(stamps)]

        with self.alone():
            times(WARM_SHARE * self.seconds)
            return 1000 * statistics.median(times(self.seconds))


def measure_lowtide(case: Exported, arrays: Arrays, precision: Any, watch: Stopwatch) -> tuple[Arrays, dict[str, Any]]:
    import lowtide

    with lowtide.load(case.path("traced"), device="cuda", precision=precision) as model:
        model(*arrays)
        figures: dict[str, Any] = {"first_result_ms": watch.since_start_ms(), "peak_bytes": gpu_bytes()}
    figures["closed_bytes"] = gpu_bytes()

    # Only now, and only to hold the arrays: PyTorch never lets go of the GPU.
    import torch

    inputs = [torch.from_numpy(array).cuda() for array in arrays]
    with lowtide.load(case.path("traced"), device="cuda", precision=precision) as model:
        result = model(*inputs)
        figures["latency_ms"] = watch.latency_ms(lambda: model(*inputs, out=result))
    return on_host(result), figures


def run_pytorch(case: Exported, arrays: Arrays, at_best: bool, watch: Stopwatch) -> tuple[Arrays, dict[str, Any]]:
    import torch

    module = torch.jit.load(case.folder / (BEST_FILE if at_best else AS_LOADED_FILE), map_location="cuda")
    inputs = [torch.from_numpy(array).cuda() for array in arrays]
    if at_best:
        inputs = [in_halves(tensor) for tensor in inputs]
        torch.backends.cudnn.benchmark = True
        with watch.alone():
            on_host(module(*inputs))
    else:
        on_host(module(*inputs))
    figures: dict[str, Any] = {"first_result_ms": watch.since_start_ms()}
    for _ in range(WARM_CALLS):
        result = module(*inputs)
    graph = torch.cuda.CUDAGraph()
    if at_best:
        with torch.cuda.graph(graph):
            result = module(*inputs)

    def call() -> None:
        graph.replay() if at_best else module(*inputs)
        torch.cuda.synchronize()

    figures["latency_ms"] = watch.latency_ms(call)
    figures["peak_bytes"] = gpu_bytes() + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    return on_host(result), figures


def measure_pytorch(case: Exported, arrays: Arrays, at_best: bool, watch: Stopwatch) -> tuple[Arrays, dict[str, Any]]:
    import torch

    with torch.no_grad():
        outputs, figures = run_pytorch(case, arrays, at_best, watch)
    gc.collect()
    torch.cuda.empty_cache()
    return outputs, figures | {"closed_bytes": gpu_bytes()}


def main() -> None:
    engine, folder, seconds, lock = sys.argv[1:]
    watch, case, precision = Stopwatch(Path(lock), float(seconds)), Exported.read(Path(folder)), ENGINES[engine]
    arrays = [np.load(path) for path in case.input_files(0)]
    if engine.startswith("lowtide"):
        outputs, figures = measure_lowtide(case, arrays, precision, watch)
    else:
        outputs, figures = measure_pytorch(case, arrays, precision == "f16", watch)
    error, (bound, _) = relative_error(outputs, case.expected(0)), bound_for(case, precision)
    print(json.dumps(figures | {"error": min(error, sys.float_info.max), "bound": bound, "matches": error <= bound}))


if __name__ == "__main__":
    main()
