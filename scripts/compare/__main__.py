"""Compares lowtide with the real frameworks on full-size models: `python -m scripts.compare COMMAND [MODEL...]`."""

import argparse
import os
import sys
from pathlib import Path

from . import memory
from .chart import write_chart
from .command import Lowtide
from .exported import Request
from .frameworks import FORMATS, MODELS, all_built, export_all
from .outputs import compare_outputs

COMMANDS = """commands:
  export    write the models, their inputs and the framework's outputs
  outputs   compare outputs, and fail if an error is over its bound
  memory    compare planned memory with measured, and the arena with its lower bound. A GPU needs the Python package
  chart     draw a model's memory under PyTorch and under lowtide, whose Python package it needs
  photo     run ResNet-50 and the face model on photos, through the image flags
"""
USUAL_MODELS = {"memory": memory.MODELS, "chart": ["face"]}


def words(text: str) -> list[str]:
    return text.split(",")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.compare", epilog=COMMANDS, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("command", choices=["export", "outputs", "memory", "chart", "photo"])
    add("models", nargs="*", help=f"{', '.join(MODELS)}, torchvision:NAME, timm:NAME, transformers:TYPE or keras:NAME")
    add("--formats", type=words, help=f"any of {','.join(FORMATS)}, or all (default: traced,scripted)")
    add("--lowtide", type=Path, default=Path("target/release/lowtide"), help="the command to test")
    add("--folder", type=Path, default=Path("build/models"), help="where exported models are kept")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--precisions", type=words, help="any of f32,tf32,f16 (default: all that the device has)")
    add("--batch", type=int, default=1)
    add("--threads", type=int, default=2, help="the threads of each engine and each export")
    add("--jobs", type=int, default=1, help="how many exports or comparisons run at once")
    add("--offline", action="store_true", help="download nothing; weights that are not cached are random")
    add("--sweep", action="store_true", help="accept refusals, and models that their own library cannot build")
    add("--chart", type=Path, default=Path("docs/face-memory.svg"), help="the file that chart writes")
    arguments = parser.parse_intermixed_args()
    if arguments.formats == ["all"]:
        arguments.formats = FORMATS
    if unknown := set(arguments.formats or []) - set(FORMATS):
        parser.error(f"unknown format {unknown.pop()!r}: choose from {', '.join(FORMATS)}")
    if arguments.command != "export" and not arguments.lowtide.is_file():
        parser.error(f"{arguments.lowtide} does not exist: run `cargo build --release`, or pass --lowtide")
    return arguments


def main() -> bool:
    arguments = parse_arguments()
    command, device = arguments.command, arguments.device
    if arguments.offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    names = ["face", "resnet50"] if command == "photo" else arguments.models or USUAL_MODELS.get(command, MODELS)
    formats = arguments.formats or (["traced", "scripted"] if command in ("export", "outputs") else ["traced"])
    precisions = arguments.precisions or (["tf32", "f32", "f16"] if device == "cuda" else ["f32"])
    written = tuple(["traced"] if command == "photo" else formats)
    # The framework's own errors on a GPU take long to measure, and the commands about memory do not need them.
    source = "cpu" if command in ("memory", "chart") else device
    requests = [Request(name, written, arguments.folder, arguments.batch, source, arguments.threads) for name in names]
    models = export_all(requests, arguments.jobs)
    # `plan` counts the context's stacks, which the command keeps only when it runs inside another program.
    embedded = [sys.executable, "-c", "from lowtide.__main__ import main; raise SystemExit(main())"]
    program = embedded if command == "memory" and device == "cuda" else [arguments.lowtide.resolve()]
    lowtide = Lowtide(program, device, arguments.threads)

    if command == "outputs":
        return compare_outputs(lowtide, models, formats, precisions, arguments.jobs, arguments.sweep)
    if command == "memory":
        return memory.compare_memory(lowtide, all_built(models), precisions)
    if command == "chart":
        write_chart(lowtide, all_built(models), arguments.jobs, arguments.chart)
        return True
    if command == "photo":
        from .photo import compare_photos

        return compare_photos(lowtide, all_built(models), precisions[0])
    for name, exported in all_built(models).items():
        print(f"{name} ({exported.weights} weights) in {exported.folder}: {', '.join(exported.files.values())}")
        for file_format, reason in exported.unwritable.items():
            print(f"  not written as {file_format}: {reason}")
    return True


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
