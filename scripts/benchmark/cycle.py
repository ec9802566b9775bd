"""Times one cycle of loading, running and closing a frozen graph, in TensorFlow and in lowtide.

TensorFlow is called through its C API, since its Python API would also build an object for every node of the graph.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ..compare.command import Lowtide, print_table
from ..compare.exported import F32_BOUND, Exported, Request, relative_error
from ..compare.frameworks import all_built, export_all

TF_FLOAT = 1
CYCLES = 3


class Port(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class CApi:
    def __init__(self) -> None:
        self.library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib()) / "libtensorflow_cc.so.2"))
        self.status = self.call("NewStatus")

    def call(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(self.library, f"TF_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def checked(self, name: str, *arguments: Any) -> c_void_p:
        result = self.call(name, *arguments, self.status)
        if self.library.TF_GetCode(self.status) != 0:
            raise RuntimeError(ctypes.string_at(self.call("Message", self.status)).decode())
        return result

    def cycle(self, model: Path, image: NDArray[np.float32], result: NDArray[np.float32], threads: int) -> None:
        data, graph = model.read_bytes(), self.call("NewGraph")
        buffer = self.call("NewBufferFromString", data, c_size_t(len(data)))
        import_options, options = self.call("NewImportGraphDefOptions"), self.call("NewSessionOptions")
        self.checked("GraphImportGraphDef", graph, buffer, import_options)
        config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=threads).SerializeToString()
        self.checked("SetConfig", options, config, c_size_t(len(config)))
        session = self.checked("NewSession", graph, options)

        shape, fetched = (c_int64 * image.ndim)(*image.shape), c_void_p()
        fed = self.call("AllocateTensor", TF_FLOAT, shape, image.ndim, c_size_t(image.nbytes))
        ctypes.memmove(self.call("TensorData", fed), image.ctypes.data, image.nbytes)
        first, last = (Port(self.call("GraphOperationByName", graph, name), 0) for name in (b"image", b"Identity"))
        ports = (byref(first), byref(fed), 1, byref(last), byref(fetched), 1)
        self.checked("SessionRun", session, None, *ports, None, 0, None)
        ctypes.memmove(result.ctypes.data, self.call("TensorData", fetched), result.nbytes)

        self.checked("CloseSession", session)
        self.checked("DeleteSession", session)
        owned = [("Tensor", fed), ("Tensor", fetched), ("Graph", graph), ("Buffer", buffer)]
        for kind, handle in [*owned, ("SessionOptions", options), ("ImportGraphDefOptions", import_options)]:
            self.call(f"Delete{kind}", handle)


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def time_model(api: CApi, lowtide: Lowtide, exported: Exported, rounds: int) -> list[tuple[float, float]]:
    model, (input_file,), expected = exported.path("graphdef"), exported.input_files(0), exported.expected(0)
    image, result = np.load(input_file), np.zeros_like(expected[0])

    def in_a_loop(cycle: Callable[[], object]) -> float:
        # The first cycle is left out, since it finds the caches as the other engine left them.
        return statistics.median([milliseconds(cycle) for _ in range(1 + CYCLES)][1:])

    times = [
        (
            in_a_loop(lambda: api.cycle(model, image, result, lowtide.threads)),
            in_a_loop(lambda: lowtide.call("run", [model, input_file])),
        )
        for _ in range(rounds)
    ]
    if max(relative_error(actual, expected) for actual in ([result], lowtide.outputs([model, input_file]))) > F32_BOUND:
        raise SystemExit(f"{model} gave a wrong result, so its time means nothing")
    return times


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", default=["keras:ResNet50"], help="Keras applications, each as keras:NAME")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--lowtide", type=Path, default=Path("target/release/lowtide"), help="the command to time")
    add("--folder", type=Path, default=Path("build/models"), help="where exported models are kept")


def run(arguments: argparse.Namespace) -> bool:
    lowtide, rounds = Lowtide([arguments.lowtide.resolve()], "cpu", arguments.threads), arguments.rounds
    models = all_built(
        export_all([Request(name, ("graphdef",), arguments.folder) for name in arguments.models], jobs=1)
    )
    api, rows = CApi(), []
    for name, exported in models.items():
        theirs, ours = zip(*time_model(api, lowtide, exported, rounds), strict=True)
        for engine, times in [(f"TensorFlow {tf.__version__}", theirs), ("lowtide", ours)]:
            median, spread = statistics.median(times), f"{min(times):.0f} to {max(times):.0f}"
            rows.append([name, engine, f"{median:.0f}", spread, f"{median / statistics.median(theirs):.2f}"])
    print_table(["Model", "Engine", "Median ms", "Range of rounds", "Time against TensorFlow"], rows)
    print(f"\nWith {lowtide.threads} threads; {rounds} rounds of {CYCLES} cycles. lowtide's are whole processes.")
    return True
