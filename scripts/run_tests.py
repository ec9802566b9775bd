#!/usr/bin/env python3
"""Runs the Rust tests whose needs this machine meets, and lists the others as skipped.

A test that depends on something outside the repository is marked `#[ignore = "needs X"]`, with several needs joined by
" and ". This program reads those reasons from the output of libtest, Rust's test harness, so a test's name has no part
in choosing it. A reason that it does not know is an error.

To test on a machine that has Python but no Rust, build with --build, copy the repository and that folder there, and
run with --prebuilt.
"""

import argparse
import ctypes.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GPU, MINUTES, NOTHING = "a GPU", "minutes", "nothing"

# Most GPU tests read the whole card's memory use, so they run one at a time. The tests of these targets measure no
# memory and spend their time compiling kernels, so they run side by side.
SIDE_BY_SIDE = {"lowtide-cuda/operators"}


def succeeds(program: str, *arguments: str) -> bool:
    return bool(shutil.which(program)) and subprocess.run([program, *arguments], capture_output=True).returncode == 0


def names_a_folder(variable: str) -> bool:
    return bool(os.environ.get(variable)) and Path(os.environ[variable]).is_dir()


def has_library(name: str, variable: str) -> bool:
    return bool(os.environ.get(variable) or ctypes.util.find_library(name))


def has_nvrtc() -> bool:
    in_a_wheel = any(any(Path(folder).glob("nvidia/*/lib/libnvrtc.so.*")) for folder in sys.path)
    return in_a_wheel or has_library("nvrtc", "LOWTIDE_NVRTC")


def processor_has(*flags: str) -> bool:
    return set(flags) <= set(Path("/proc/cpuinfo").read_text().split())


# Each need has a probe that says whether it is met, and a remedy that is printed when it is not.
NEEDS: dict[str, tuple[Callable[[], bool], str]] = {
    GPU: (lambda: succeeds("nvidia-smi", "--id=0"), "run scripts/gpu-suite.sh where nvidia-smi finds a card"),
    "NVRTC": (has_nvrtc, "install nvidia-cuda-nvrtc with pip, or set LOWTIDE_NVRTC"),
    "libavcodec": (lambda: has_library("avcodec", "LOWTIDE_LIBAVCODEC"), "install FFmpeg, or set LOWTIDE_LIBAVCODEC"),
    "mediamtx": (lambda: bool(shutil.which("mediamtx")), "put this RTSP server on the PATH; conda-forge has it"),
    "the ONNX node cases": (
        lambda: names_a_folder("LOWTIDE_ONNX_NODES"),
        "set LOWTIDE_ONNX_NODES to the folder that scripts/fixtures/onnx_nodes.py writes",
    ),
    "the video corpus": (
        lambda: names_a_folder("LOWTIDE_VIDEO_CORPUS"),
        "set LOWTIDE_VIDEO_CORPUS to a folder of streams, each with its frames' checksums in NAME.md5",
    ),
    "AVX-512": (lambda: processor_has("avx512f", "avx512dq", "avx512bw", "avx512vl"), "run on a processor that has it"),
    "AVX2": (lambda: processor_has("avx2", "fma"), "run on a processor that has it"),
    # These tests imitate a cgroup's quota of one core, which has no visible effect unless there are two.
    "the right to mount": (
        lambda: succeeds("unshare", "--mount", "true") and len(os.sched_getaffinity(0)) > 1,
        "run as root, on at least two cores",
    ),
    MINUTES: (lambda: True, "pass --slow"),
}


@dataclass(frozen=True)
class Target:
    """A test binary. Its name is that of a file or folder in the crate's `tests`, or `lib` for the unit tests."""

    crate: str
    name: str
    binary: Path

    def __str__(self) -> str:
        return f"{self.crate}/{self.name}"

    def ask(self, *arguments: str) -> str:
        return subprocess.check_output([self.binary, *arguments], text=True)


@dataclass(frozen=True)
class Batch:
    """Tests of one target that have the same needs and run in one process."""

    target: Target
    needs: tuple[str, ...]
    tests: tuple[str, ...]

    def __str__(self) -> str:
        if len(self.tests) == 1:
            return f"{self.target} {self.tests[0]}"
        return f"{self.target}: {len(self.tests)} tests that need {' and '.join(self.needs) or NOTHING}"


def build(names: Sequence[str], release: bool) -> Iterator[Target]:
    """Builds the named test targets, or all of them. Naming the whole workspace keeps the crates' features the same."""
    command = ["cargo", "test", "--locked", "--workspace", "--no-run", "--message-format=json-render-diagnostics"]
    command += [f"--test={name}" for name in names] or ["--tests"]
    cargo = subprocess.run(command + ["--release"] * release, cwd=ROOT, stdout=subprocess.PIPE)
    if cargo.returncode:
        sys.exit("the tests did not build")
    for message in map(json.loads, cargo.stdout.splitlines()):
        if message.get("executable") and message["profile"]["test"]:
            name = message["target"]["name"] if message["target"]["kind"] in (["test"], ["bin"]) else "lib"
            yield Target(Path(message["manifest_path"]).parent.name, name, Path(message["executable"]))


def save(targets: set[Target], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.*.test"):
        stale.unlink()
    for target in targets:
        subprocess.run(["strip", "-o", folder / f"{target.crate}.{target.name}.test", target.binary], check=True)


def load(folder: Path, names: Sequence[str]) -> Iterator[Target]:
    for binary in folder.resolve().glob("*.*.test"):
        crate, name = binary.stem.split(".")
        if not names or name in names:
            yield Target(crate, name, binary)


def read_needs(target: Target) -> dict[str, tuple[str, ...]]:
    """Returns the needs of each of a target's tests."""
    every, ignored = (
        re.findall(r"^(\S+): test$", target.ask("--list", "--format=terse", *flags), re.MULTILINE)
        for flags in ([], ["--ignored"])
    )
    needs: dict[str, tuple[str, ...]] = dict.fromkeys(every, ())
    # A listing leaves out the reasons. libtest prints them when it is asked to run ignored tests, and declines.
    declined = target.ask("--exact", "--format=pretty", "--color=never", *ignored) if ignored else ""
    reasons = dict(re.findall(r"^test (\S+) .*?\.\.\. ignored, (.*)$", declined, re.MULTILINE))
    for test in ignored:
        reason = reasons.get(test, "")
        needs[test] = tuple(reason.removeprefix("needs ").split(" and "))
        if not reason.startswith("needs ") or not set(needs[test]) <= set(NEEDS):
            sys.exit(f'{target} {test} is ignored for the unknown reason "{reason}". It may need: {", ".join(NEEDS)}')
    return needs


def select(targets: Sequence[Target], options: argparse.Namespace) -> Iterator[Batch]:
    for target in targets:
        groups = defaultdict(list)
        for test, needs in read_needs(target).items():
            has_need = not options.needing or options.needing in (needs or [NOTHING])
            if has_need and (not options.words or any(word in test for word in options.words)):
                groups[needs].append(test)
        for needs, tests in sorted(groups.items()):
            # Most GPU tests are about the process's CUDA context, so each gets a process of its own.
            if GPU in needs or options.serial:
                yield from (Batch(target, needs, (test,)) for test in tests)
            else:
                yield Batch(target, needs, tuple(tests))


def failures(batch: Batch, status: int, output: str) -> Sequence[str]:
    """Returns the tests that failed. If libtest's summary does not account for every test, none counts as passed."""
    # Some tests start their own binary again, so only the last summary is this process's.
    summaries = re.findall(r"^test result: \w+\. (\d+) passed; (\d+) failed", output, re.MULTILINE)
    listed = output.rpartition("\nfailures:\n")[2].split() if status else []
    failed = [test for test in batch.tests if test in listed]
    expected = (str(len(batch.tests) - len(failed)), str(len(failed)))
    return failed if summaries[-1:] == [expected] and bool(status) == bool(failed) else batch.tests


@contextmanager
def start(batch: Batch, options: argparse.Namespace, kernel_cache: str) -> Iterator[Callable[[], Sequence[str]]]:
    """Starts a batch as cargo would, and gives a function that waits for it, prints it and returns its failures."""
    crate, is_verbose = ROOT / "crates" / batch.target.crate, GPU in batch.needs or options.serial
    command = [str(batch.target.binary), "--include-ignored", "--exact", "--color=never", *batch.tests]
    # An empty kernel cache makes the GPU tests compile what they run.
    environment = {"LOWTIDE_CACHE_DIR": kernel_cache} if GPU in batch.needs else {}
    environment |= {**os.environ, "CARGO_MANIFEST_DIR": str(crate)}
    deadline = time.monotonic() + options.timeout

    def finish() -> Sequence[str]:
        try:
            status, note = process.wait(max(0, deadline - time.monotonic())), ""
        except subprocess.TimeoutExpired:
            status, note = -1, f"\nit was stopped after {options.timeout:g} s"
        output = Path(log.name).read_text(errors="replace") + note
        failed = failures(batch, status, output)
        seconds = "".join(f" in {time} s" for time in re.findall(r"; finished in ([\d.]+)s", output)[-1:])
        print(f"{'FAILED' if failed else 'passed'} {batch}{seconds}")
        for line in output.splitlines() if failed or is_verbose else []:
            if not re.fullmatch(r"|ok|running \d+ tests?|test \S+ \.\.\. ok|test result: ok.*", line):
                print(f"    {line}")
        return failed

    with tempfile.NamedTemporaryFile() as log:
        # A process group of its own lets us end whatever a test that hangs has started.
        process = subprocess.Popen(
            command + ["--nocapture"] * is_verbose,
            cwd=crate,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=os.setpgrp,
        )
        try:
            yield finish
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run(batches: Sequence[Batch], options: argparse.Namespace) -> bool:
    """Runs or skips each batch, prints the totals, and returns whether some test passed and none failed."""
    withheld = {*options.without, *([] if options.slow else [MINUTES])}
    met = {need for need, (probe, _) in NEEDS.items() if need not in withheld and probe()}
    if lacking := [f"{need} is required: {NEEDS[need][1]}" for need in options.require if need not in met]:
        sys.exit("\n".join(lacking))
    skipped: Counter[str] = Counter()
    together, alone = [], []
    for batch in batches:
        if missing := " and ".join(need for need in batch.needs if need not in met):
            skipped[missing] += len(batch.tests)
            print(*(f"skipped {batch.target} {test}: needs {missing}" for test in batch.tests), sep="\n")
        elif str(batch.target) in SIDE_BY_SIDE and not options.serial:
            together.append(batch)
        else:
            alone.append([batch])
    passed, failed = 0, []
    with tempfile.TemporaryDirectory() as kernel_cache:
        for wave in [together, *alone]:
            with ExitStack() as running:
                for batch, finish in [(one, running.enter_context(start(one, options, kernel_cache))) for one in wave]:
                    names = finish()
                    passed += len(batch.tests) - len(names)
                    failed += [f"FAILED {batch.target} {name}" for name in names]
    print("", *failed, sep="\n")
    for missing, count in skipped.items():
        print(f"{count} skipped for want of {missing}: {'; '.join(NEEDS[need][1] for need in missing.split(' and '))}")
    print(f"{passed} passed, {len(failed)} failed, {skipped.total()} skipped")
    return passed > 0 and not failed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.epilog = f"A NEED is one of: {', '.join(NEEDS)}."
    add, add_source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("words", nargs="*", metavar="WORD", help="repeat only the tests whose names contain one of these")
    add("--test", action="append", default=[], metavar="TARGET", help="only this test target, as in cargo")
    add("--needing", choices=[*NEEDS, NOTHING], metavar="NEED", help=f'only the tests with this need, or "{NOTHING}"')
    add("--without", action="append", default=[], choices=NEEDS, metavar="NEED", help="treat this need as unmet")
    add("--require", action="append", default=[], choices=NEEDS, metavar="NEED", help="fail if this need is unmet")
    add("--slow", action="store_true", help="also run the tests that need minutes")
    add("--serial", action="store_true", help="run one test at a time, and show what it prints")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="the time allowed to each process (900)")
    add("--release", action="store_true", help="build with cargo's release profile")
    add_source("--build", type=Path, metavar="FOLDER", help="run nothing, and copy the selected tests' binaries here")
    add_source("--prebuilt", type=Path, metavar="FOLDER", help="run the binaries that --build left here")
    return parser.parse_intermixed_args()


def main() -> bool:
    options = parse_arguments()
    # Progress should show in a log, and being terminated should end the running tests too.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    targets = load(options.prebuilt, options.test) if options.prebuilt else build(options.test, options.release)
    batches = list(select(sorted(targets, key=str), options))
    if not batches:
        sys.exit("no test matches the selection")
    if options.build:
        save({batch.target for batch in batches}, options.build)
        return True
    return run(batches, options)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
