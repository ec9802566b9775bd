"""Times lowtide beside its peers, checks every output, and writes the results, their tables and a chart."""

import argparse
import json
import sys
from pathlib import Path

from . import cpu, gpu
from .cases import GPU_MODELS, MODELS
from .chart import draw
from .report import describe_cpu, describe_gpu

# The name of the results, what measures and describes them, and the usual models and batches.
DEVICES = {
    "cpu": ("cpu", cpu.measure, describe_cpu, list(MODELS), [1, 8]),
    "cuda": ("gpu", gpu.measure, describe_gpu, list(GPU_MODELS), [1, 32]),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark.sh", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help="as in scripts.compare")
    add("--device", choices=list(DEVICES), default="cpu")
    add("--batches", type=int, nargs="+", help="1 and 8 on the CPU, and 1 and 32 on a GPU, unless given")
    add("--threads", type=int, nargs="+", default=[1, 2], help="on the CPU")
    add("--also-isa", choices=["avx2", "portable"], help="time lowtide held to this too; avx2 where there is AVX-512")
    add("--jobs", type=int, default=1, help="on a GPU: processes that set up at once, which slows their first results")
    add("--rounds", type=int, default=3, help="fresh processes for each engine")
    add("--seconds", type=float, default=1.0, help="timed in each round")
    add("--folder", type=Path, default=Path("build/models"), help="where exported models are kept")
    add("--output", type=Path, default=Path("build/benchmark"), help="the folder for the results")
    add("--redraw", action="store_true", help="measure nothing, and describe the results that are there")
    return parser.parse_args()


def main() -> bool:
    arguments = parse_arguments()
    name, measure, describe, models, batches = DEVICES[arguments.device]
    arguments.models, arguments.batches = arguments.models or models, arguments.batches or batches
    results = arguments.output / f"{name}.json"
    if not arguments.redraw:
        arguments.output.mkdir(parents=True, exist_ok=True)
        # A run that is stopped leaves its finished rounds for --redraw.
        for so_far in measure(arguments):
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


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
