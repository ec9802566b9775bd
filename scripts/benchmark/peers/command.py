"""Times lowtide beside its peers, checks every output, and writes the results, their tables and a chart."""

import argparse
import json
from pathlib import Path

from . import cpu, gpu
from .cases import GPU_MODELS, MODELS
from .chart import draw
from .engines import CPU_ENGINES, GPU_ENGINES, Engine
from .report import describe_cpu, describe_gpu

# For each device: the name of its result files, the functions that measure and describe, its engines, and its default
# models and batch sizes.
DEVICES = {
    "cpu": ("cpu", cpu.measure, describe_cpu, CPU_ENGINES, list(MODELS), [1, 8]),
    "cuda": ("gpu", gpu.measure, describe_gpu, GPU_ENGINES, list(GPU_MODELS), [1, 32]),
}

# torch.compile takes minutes for each case, so it runs only on request.
DEFAULT_RUNTIMES = ["lowtide", "onnxruntime", "openvino", "pytorch"]


def package_folder(text: str) -> Path:
    # Without this check Python would import the installed build, and the benchmark would compare it with itself.
    if not Path(text, "lowtide/__init__.py").is_file():
        raise argparse.ArgumentTypeError(
            f"{text} has no lowtide package. Make one with `pip install --target {text} .`"
        )
    return Path(text).resolve()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", help="any names that `python -m scripts.compare --help` lists (default: six models)")
    add("--device", choices=list(DEVICES), default="cpu")
    add("--engines", nargs="+", choices=[*DEFAULT_RUNTIMES, "torch-compile"], help="(default: all but torch-compile)")
    add("--baseline", type=package_folder, metavar="FOLDER", help="also time the lowtide package in this folder")
    add("--precisions", nargs="+", choices=["tf32", "f16"], help="on a GPU, time only the engines that use these")
    add("--compile-mode", choices=["max-autotune", "default"], default="max-autotune", help="for torch-compile")
    add("--batches", type=int, nargs="+", help="(default: 1 and 8 on the CPU, and 1 and 32 on a GPU)")
    add("--threads", type=int, nargs="+", default=[1, 2], help="the thread counts to try on the CPU")
    add("--also-isa", choices=["avx2", "portable"], help="also time lowtide on these (default: avx2, given AVX-512)")
    add("--jobs", type=int, default=1, help="on a GPU: processes that set up at once, which slows their first results")
    add("--rounds", type=int, default=3, help="the number of fresh processes for each engine")
    add("--seconds", type=float, default=1.0, help="the time that is measured in each round")
    add("--folder", type=Path, default=Path("build/models"), help="where exported models are kept")
    add("--output", type=Path, default=Path("build/benchmark"), help="the folder for the results")
    add("--redraw", action="store_true", help="measure nothing, and describe the results that are there")


def choose(engines: dict[str, Engine], arguments: argparse.Namespace) -> dict[str, Engine]:
    runtimes = [*(arguments.engines or DEFAULT_RUNTIMES), *(["baseline"] if arguments.baseline else [])]
    chosen = {
        title: engine
        for title, engine in engines.items()
        if engine.runtime in runtimes and engine.precision in (arguments.precisions or [engine.precision])
    }
    absent = set(arguments.engines or ["lowtide"]) - {engine.runtime for engine in chosen.values()}
    if absent:
        raise SystemExit(f"{', '.join(sorted(absent))} cannot be timed on {arguments.device} at these precisions")
    return chosen


def run(arguments: argparse.Namespace) -> bool:
    name, measure, describe, engines, models, batches = DEVICES[arguments.device]
    arguments.models, arguments.batches = arguments.models or models, arguments.batches or batches
    results = arguments.output / f"{name}.json"
    if not arguments.redraw:
        arguments.output.mkdir(parents=True, exist_ok=True)
        # A run that is stopped leaves its finished rounds for --redraw.
        for so_far in measure(choose(engines, arguments), arguments):
            results.write_text(json.dumps(so_far, indent=1))
    report = json.loads(results.read_text())
    tables, panels = describe(report)
    results.with_suffix(".md").write_text(tables)
    results.with_suffix(".svg").write_text(draw(panels))
    print(tables)
    wrong = [row for row in report["results"] if not row["matches"]]
    for row in wrong:
        print(f"WRONG: {row['engine']} on {row['model']} at batch {row['batch']} is off by {row['error']:.1e}")
    return not wrong
