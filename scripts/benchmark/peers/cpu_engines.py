"""Measures one engine on the CPU in this process, and prints a line of JSON.

    python -m scripts.benchmark.peers.cpu_engines ENGINE CASE_FOLDER THREADS SECONDS STARTED

STARTED is the monotonic clock just before this process was started.
"""

import ctypes
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...compare.exported import Arrays, Exported, bound_for, leaves, relative_error

# A function that runs the model once. It owns the model, so dropping it closes the model.
Call = Callable[[], Any]

LEAST_CALLS = 2


def lowtide(case: Exported, inputs: Arrays, threads: int) -> Call:
    import lowtide

    model = lowtide.load(case.path("onnx"), threads=threads)
    return lambda: model(*inputs)


def onnx_runtime(case: Exported, inputs: Arrays, threads: int) -> Call:
    """Uses every graph optimisation, and saves the optimised graph so that later processes start sooner."""
    import onnxruntime

    options, optimised = onnxruntime.SessionOptions(), case.folder / "onnxruntime.onnx"
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if optimised.exists():
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    else:
        options.optimized_model_filepath = str(optimised)
    path = optimised if optimised.exists() else case.path("onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def openvino(case: Exported, inputs: Arrays, threads: int) -> Call:
    """Uses f32, the latency hint, inputs and outputs without copies, and the cache of compiled models."""
    # Importing OpenVINO would also import its converter, which takes time and sends usage statistics.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "CACHE_DIR": str(case.folder / "openvino"),
    }
    request = openvino.Core().compile_model(case.path("onnx"), "CPU", settings).create_infer_request()
    return lambda: request.infer(list(inputs), share_inputs=True, share_outputs=True).to_tuple()


def pytorch(case: Exported, inputs: Arrays, threads: int) -> Call:
    """Turns gradients off and optimises the module for inference, which moves convolutions to oneDNN's layouts."""
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module = torch.jit.optimize_for_inference(torch.jit.load(case.path("traced")).eval())
    tensors = [torch.from_numpy(array) for array in inputs]
    return lambda: module(*tensors)


# For each engine: the function that loads it, and how many calls after the first it needs to reach its full speed.
LOADERS = {
    "lowtide": (lowtide, 0),
    "baseline": (lowtide, 0),
    "ONNX Runtime": (onnx_runtime, 1),
    "OpenVINO": (openvino, 0),
    "PyTorch": (pytorch, 1),
}


def resident_bytes(field: str) -> int:
    # The peak that `getrusage` reports carries over from the parent process, so this reads /proc instead.
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields.get(field, fields["VmRSS"]).split()[0]) * 1024


def time_calls(call: Call, seconds: float, least: int) -> list[float]:
    times: list[float] = []
    while len(times) < least or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def main() -> None:
    engine, folder, threads, seconds, started = sys.argv[1:]
    case, (load, warm_calls) = Exported.read(Path(folder)), LOADERS[engine]
    inputs = [np.load(path) for path in case.input_files(0)]
    python_ready = time.monotonic() - float(started)
    call = load(case, inputs, int(threads))
    outputs = [np.asarray(leaf).copy() for leaf in leaves(call())]
    first_result = time.monotonic() - float(started)
    time_calls(call, 0, warm_calls)
    latency = statistics.median(time_calls(call, float(seconds), LEAST_CALLS))
    figures = {"latency_ms": 1000 * latency, "first_result_ms": 1000 * first_result}
    figures["from_import_ms"] = 1000 * (first_result - python_ready)
    figures["peak_bytes"] = resident_bytes("VmHWM")
    del call
    gc.collect()
    figures["closed_bytes"] = resident_bytes("VmRSS")
    ctypes.CDLL(None).malloc_trim(0)
    figures["trimmed_bytes"] = resident_bytes("VmRSS")
    error, (bound, _) = relative_error(outputs, case.expected(0)), bound_for(case, "f32")
    print(json.dumps(figures | {"error": min(error, sys.float_info.max), "matches": error <= bound}))


if __name__ == "__main__":
    main()
