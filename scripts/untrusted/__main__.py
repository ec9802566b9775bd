"""python -m scripts.untrusted limits|scale LOWTIDE [--quick] [WORD]...

`limits` gives each file of `bombs.py` to the command, and checks the refusal, the peak memory that the kernel reports
and the processor time. `scale` loads and runs each model of `large.py` at two sizes. Both want a release build.

With `--quick`, which the tests use, only the small cases run, on any build, and no time is judged.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .bombs import BOMBS, MIB
from .large import MODELS

MAX_SECONDS = 2.0
MAX_BYTES = 256 * MIB
# A sixteenth of what a thread gets on Linux. Code that is not optimised needs far more.
STACK_BYTES = {False: 512 << 10, True: 2 * MIB}
# For ten times the operators. Larger tables fall out of the processor's caches, and anything quadratic gives 100.
MAX_RATIO = 20


@dataclass
class Outcome:
    status: int
    message: str
    seconds: float
    peak_bytes: int


def write_apart(path: Path, content: Callable[[], bytes]) -> None:
    """In a process of its own, because a child's peak memory starts from its parent's."""
    if (child := os.fork()) == 0:
        try:
            path.write_bytes(content())
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    if os.waitpid(child, 0)[1] != 0:
        sys.exit("the model could not be written")


def load_and_run(lowtide: Path, model: Path, quick: bool) -> Outcome:
    def confine() -> None:
        for kind, most in (
            (resource.RLIMIT_STACK, STACK_BYTES[quick]),
            (resource.RLIMIT_CPU, 60),
            (resource.RLIMIT_CORE, 0),
        ):
            resource.setrlimit(kind, (most, most))

    command = [str(lowtide), "run", str(model), "[0.5, 0.25, 0.0, -0.5]", "--threads=1", "--memory-limit=2G"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, preexec_fn=confine) as child:
        assert child.stderr is not None
        message = child.stderr.read().decode().strip()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    return Outcome(child.returncode, message, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10)


def check_limit(name: str, lowtide: Path, model: Path, quick: bool) -> tuple[bool, str]:
    write_apart(model, BOMBS[name].write)
    outcome = load_and_run(lowtide, model, quick)
    figures = f"{outcome.seconds:5.2f} s {outcome.peak_bytes / MIB:5.0f} MiB"
    if outcome.status != 1 or not re.search(BOMBS[name].says, outcome.message):
        return False, f"{figures}  status {outcome.status}: {outcome.message[-300:]}"
    return outcome.peak_bytes <= MAX_BYTES and (quick or outcome.seconds <= MAX_SECONDS), figures


def check_scale(name: str, lowtide: Path, model: Path, quick: bool) -> tuple[bool, str]:
    seconds = []
    for count in [1000] if quick else [10_000, 100_000]:
        write_apart(model, partial(MODELS[name], count))
        outcome = load_and_run(lowtide, model, quick)
        if outcome.status != 0:
            return False, f"{count} operators, status {outcome.status}: {outcome.message[-300:]}"
        seconds.append(outcome.seconds)
    ratio = seconds[-1] / seconds[0]
    return ratio <= MAX_RATIO, "".join(f"{taken:6.2f} s" for taken in seconds) + ("" if quick else f"  x{ratio:.1f}")


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("check", choices=["limits", "scale"])
    parser.add_argument("lowtide", type=Path)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    bombs = [name for name, bomb in BOMBS.items() if bomb.is_quick or not arguments.quick]
    check, names = (check_limit, bombs) if arguments.check == "limits" else (check_scale, list(MODELS))
    names = [name for name in names if any(word in name for word in arguments.words or [""])]
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            passed, figures = check(name, arguments.lowtide, Path(folder, "model"), arguments.quick)
            print(f"{'ok' if passed else 'FAILED':7}{name:40}{figures}", flush=True)
            failures += not passed
    print(f"{len(names) - failures} passed, {failures} failed")
    return int(failures > 0 or not names)


if __name__ == "__main__":
    sys.exit(main())
