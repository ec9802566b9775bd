"""Measures one engine on the GPU in this process, and prints a line of JSON.

    python -m scripts.benchmark.peers.gpu_engines ENGINE FOLDER MODEL BATCH SECONDS LOCK_FILE COMPILE_MODE

Latency runs from a call to the end of its work, with inputs and results on the GPU. The time to the first result
includes copying that result to the host.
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
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...compare.exported import Arrays, Exported, bound_for, leaves, relative_error
from .cases import case_folder, exported_module
from .engines import GPU_ENGINES

if TYPE_CHECKING:
    from torch import Tensor, nn

AS_LOADED_FILE = "pytorch-as-loaded.pt"
BEST_FILE = "pytorch-best.pt"

# TorchScript profiles and recompiles during its first calls.
WARM_CALLS = 5
WARM_SHARE = 0.3
MIB = 1 << 20


def to_f16(tensor: "Tensor") -> "Tensor":
    """Converts floats to f16 and pictures or filters to channels-last, which is what tensor cores read fastest."""
    import torch

    layout = torch.channels_last if tensor.dim() == 4 else torch.preserve_format
    return tensor.to(torch.float16 if tensor.is_floating_point() else tensor.dtype, memory_format=layout)


def module_to_f16(module: "nn.Module") -> "nn.Module":
    for parameter in module.half().parameters():
        parameter.data = to_f16(parameter.data)
    return module


def on_host(result: Any) -> Arrays:
    return [leaf if isinstance(leaf, np.ndarray) else leaf.cpu().numpy() for leaf in leaves(result)]


def gpu_bytes() -> int:
    """Returns the GPU memory that the driver counts for this process."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(",") for line in subprocess.check_output(query, text=True).splitlines())
    return sum(int(used) * MIB for process, used in rows if int(process) == os.getpid())


class Stopwatch:
    """Times calls while other processes of the benchmark wait.

    Each process holds a shared lock on one file while it sets up, and takes the lock exclusively to time or autotune.
    The time spent waiting for the lock is left out of the time to the first result.
    """

    def __init__(self, lock: Path, seconds: float) -> None:
        self.lock, self.seconds, self.waited = lock.open("a"), seconds, 0.0
        self.acquire(fcntl.LOCK_SH)

    def acquire(self, mode: int) -> None:
        start = time.perf_counter()
        fcntl.flock(self.lock, mode)
        self.waited += time.perf_counter() - start

    @contextmanager
    def alone(self) -> Iterator[None]:
        self.acquire(fcntl.LOCK_EX)
        yield
        self.acquire(fcntl.LOCK_SH)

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

    # PyTorch only holds the arrays here. It never releases its context, so it is imported after memory is measured.
    import torch

    inputs = [torch.from_numpy(array).cuda() for array in arrays]
    with lowtide.load(case.path("traced"), device="cuda", precision=precision) as model:
        result = model(*inputs)
        figures["latency_ms"] = watch.latency_ms(lambda: model(*inputs, out=result))
    return on_host(result), figures


def load_compiled(root: Path, name: str, mode: str) -> Any:
    """Returns the model under torch.compile, in f16 and specialised to one shape. It compiles in its first call."""
    import torch
    import torch._inductor.config

    _, module = exported_module(root, name)
    # Freezing treats the weights as constants, so that batch norms fold into convolutions. Dynamo reads this setting
    # too, before the options below apply.
    torch._inductor.config.freezing = True
    tunes = mode == "max-autotune"
    options: dict[str, Any] = {"max_autotune": tunes, "coordinate_descent_tuning": tunes}
    # Inductor's own CUDA graphs stay off. `run_pytorch` captures the whole call, which also saves checking the guards.
    return torch.compile(module_to_f16(module.cuda()), dynamic=False, options=options)


def run_pytorch(module: Any, arrays: Arrays, at_best: bool, watch: Stopwatch) -> tuple[Arrays, dict[str, Any]]:
    import torch

    inputs = [torch.from_numpy(array).cuda() for array in arrays]
    if at_best:
        inputs = [to_f16(tensor) for tensor in inputs]
        torch.backends.cudnn.benchmark = True
    # The first call autotunes, so it gets the card to itself. Under torch.compile it takes minutes, and has to share.
    with watch.alone() if at_best and isinstance(module, torch.jit.ScriptModule) else nullcontext():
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


def measure_pytorch(
    load: Callable[[], Any], arrays: Arrays, at_best: bool, watch: Stopwatch
) -> tuple[Arrays, dict[str, Any]]:
    import torch

    # Standard output is reserved for the result, and the compiler may print its progress.
    with torch.no_grad(), redirect_stdout(sys.stderr):
        outputs, figures = run_pytorch(load(), arrays, at_best, watch)
    if "torch._dynamo" in sys.modules:
        # The compiler's caches hold the frozen weights.
        torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return outputs, figures | {"closed_bytes": gpu_bytes()}


def load_traced(path: Path) -> Any:
    import torch

    return torch.jit.load(path, map_location="cuda")


def main() -> None:
    title, root, name, batch, seconds, lock, compile_mode = sys.argv[1:]
    engine, watch = GPU_ENGINES[title], Stopwatch(Path(lock), float(seconds))
    case, precision = Exported.read(case_folder(Path(root), name, "gpu", int(batch))), engine.precision
    arrays, at_best = [np.load(path) for path in case.input_files(0)], precision == "f16"
    if engine.is_lowtide:
        outputs, figures = measure_lowtide(case, arrays, precision, watch)
    elif engine.runtime == "torch-compile":
        outputs, figures = measure_pytorch(lambda: load_compiled(Path(root), name, compile_mode), arrays, True, watch)
    else:
        path = case.folder / (BEST_FILE if at_best else AS_LOADED_FILE)
        outputs, figures = measure_pytorch(lambda: load_traced(path), arrays, at_best, watch)
    error, (bound, _) = relative_error(outputs, case.expected(0)), bound_for(case, precision)
    print(json.dumps(figures | {"error": min(error, sys.float_info.max), "bound": bound, "matches": error <= bound}))


if __name__ == "__main__":
    main()
