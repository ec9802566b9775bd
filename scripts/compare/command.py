"""Calls the `lowtide` command, and prints tables."""

import json
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .exported import Arrays, read_arrays


class LowtideError(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Lowtide:
    program: Sequence[str | Path]
    device: str
    threads: int

    def call(self, command: str, arguments: Sequence[str | Path], precision: str | None = None) -> Any:
        flags = ["--json", "--device", self.device, "--threads", str(self.threads)]
        flags += ["--precision", precision] if precision else []
        done = subprocess.run([*self.program, command, *arguments, *flags], capture_output=True, text=True)
        if done.stdout.startswith("{"):
            report = json.loads(done.stdout)
            if "error" in report:
                raise LowtideError(report["error"]["kind"], report["error"]["message"])
            return report
        raise LowtideError("crash", f"exit status {done.returncode}: {done.stderr.strip()[-200:]}")

    def watch(self, command: Sequence[str | Path]) -> Any:
        """Runs a program under `lowtide watch`, and returns the report. The program itself must print nothing."""
        return json.loads(subprocess.check_output([*self.program, "watch", "--json", "--", *command]))

    def outputs(self, arguments: Sequence[str | Path], precision: str | None = None) -> Arrays:
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder) / "result.npz"
            self.call("run", [*arguments, "-o", result], precision)
            return read_arrays(result)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(row: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) + " |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(table(header, rows))
