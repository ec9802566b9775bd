"""Times one peer in this process: `ENGINE THREADS SECONDS MODEL INPUT...`. It prints what `lowtide bench` does."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .exported import Arrays

# TorchScript profiles and recompiles during its first calls.
WARM_CALLS = 8


def onnx_runtime(model: str, inputs: Arrays, threads: int) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def torchscript_on_cuda(model: str, inputs: Arrays, threads: int) -> Callable[[], object]:
    import torch
    from torch.utils._pytree import tree_leaves

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module, tensors = torch.jit.load(model, map_location="cuda").eval(), [torch.from_numpy(array) for array in inputs]
    return lambda: [output.cpu() for output in tree_leaves(module(*(tensor.cuda() for tensor in tensors)))]


def leaves(result: Any) -> list[Any]:
    if isinstance(result, dict):
        result = list(result.values())
    return [leaf for part in result for leaf in leaves(part)] if isinstance(result, (tuple, list)) else [result]


def resident_bytes(field: str) -> int:
    # Not `getrusage`, whose peak carries over from the parent process.
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields.get(field, fields["VmRSS"]).split()[0]) * 1024


def main() -> None:
    engine, threads, seconds, model, *files = sys.argv[1:]
    load = {"onnxruntime": onnx_runtime, "torchscript-cuda": torchscript_on_cuda}[engine]
    call = load(model, [np.load(file) for file in files], int(threads))
    for _ in range(WARM_CALLS):
        call()
    times: list[float] = []
    while sum(times) < float(seconds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    latency = {"median": 1000 * statistics.median(times)}
    print(json.dumps({"latency_ms": latency, "peak_resident_bytes": resident_bytes("VmHWM")}))


if __name__ == "__main__":
    main()
