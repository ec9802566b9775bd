"""Runs the benchmark that the first argument names, or else the comparison with other engines.

A benchmark is a module with `add_arguments(parser)` and `run(arguments)`, which returns whether its checks passed. Only
the chosen one is imported, since each needs different packages.
"""

import argparse
import importlib
import sys

BENCHMARKS = {
    "peers": (".peers.command", "latency, first result and memory beside other engines or another build (the default)"),
    "formats": (".formats", "one network's latency and memory from each of its file formats"),
    "cycle": (".cycle", "the time to load, run and close a model, beside TensorFlow"),
    "reload": (".reload", "the memory that is left after loading and closing a model many times"),
    "feeds": (".feeds", "the memory and frame rates of video feeds on a GPU"),
    "python": (".python_interface", "the cost of importing and calling the Python package"),
    "watch": (".watch", "the cost of `lowtide watch` to the program that it watches"),
}


def main(words: list[str]) -> bool:
    name = words.pop(0) if words and words[0] in BENCHMARKS else "peers"
    benchmark = importlib.import_module(BENCHMARKS[name][0], __package__)
    overview = "".join(f"\n  {each:9}{summary}" for each, (_, summary) in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        prog=f"scripts/benchmark.sh {name}",
        description=benchmark.__doc__,
        epilog=f"benchmarks:{overview}\n\nWith --no-install, the script uses the Python on the PATH as it is.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    benchmark.add_arguments(parser)
    return bool(benchmark.run(parser.parse_args(words)))


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
