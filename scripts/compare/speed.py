"""Times lowtide beside a peer, each in a fresh process, in alternating rounds."""

import json
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .command import Lowtide, print_table
from .exported import Exported

MIB = 1 << 20


@dataclass(frozen=True)
class Peer:
    title: str
    engine: str
    file_format: str


PEERS = {
    "cpu": Peer("ONNX Runtime", "onnxruntime", "onnx"),
    "cuda": Peer("torch.jit.load", "torchscript-cuda", "traced"),
}


def time_peer(peer: Peer, exported: Exported, threads: int, seconds: float) -> Any:
    command = [sys.executable, "-m", f"{__package__}.peers", peer.engine, str(threads), str(seconds)]
    files = [exported.path(peer.file_format), *exported.input_files(0)]
    return json.loads(subprocess.run([*command, *files], stdout=subprocess.PIPE, check=True).stdout)


def summarise(runs: Sequence[Any]) -> tuple[float, list[str]]:
    medians = [run["latency_ms"]["median"] for run in runs]
    latency, peak = statistics.median(medians), max(run["peak_resident_bytes"] for run in runs)
    return latency, [f"{latency:.2f}", f"{min(medians):.2f} to {max(medians):.2f}", f"{peak / MIB:.0f}"]


def compare_speed(
    lowtide: Lowtide,
    models: Mapping[str, Exported],
    formats: Sequence[str],
    precisions: Sequence[str],
    rounds: int,
    seconds: float,
) -> None:
    peer, rows = PEERS[lowtide.device], []
    for name, exported in models.items():
        variants = [
            (written, precision) for written in formats if written in exported.files for precision in precisions
        ]
        ours: dict[tuple[str, str], list[Any]] = {variant: [] for variant in variants}
        theirs = []
        for _ in range(rounds):
            for file_format, precision in variants:
                arguments = [exported.path(file_format), *exported.input_files(0)]
                run = lowtide.call("bench", [*arguments, "--seconds", str(seconds)], precision)
                ours[file_format, precision].append(run)
            theirs.append(time_peer(peer, exported, lowtide.threads, seconds))
        peer_latency, cells = summarise(theirs)
        rows.append([name, peer.title, *cells, "1.00"])
        for (file_format, precision), runs in ours.items():
            latency, cells = summarise(runs)
            rows.append([name, f"lowtide ({file_format}, {precision})", *cells, f"{latency / peer_latency:.2f}"])
    print_table(["Model", "Engine", "Median ms", "Range of rounds", "Peak resident MiB", "Time against peer"], rows)
    print(
        f"\nOn {lowtide.device} with {lowtide.threads} threads; {rounds} rounds of {seconds:g} s. Inputs and results "
        "are on the host. The peer's memory includes Python and NumPy."
    )
