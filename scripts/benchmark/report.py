"""Turns a benchmark's results into Markdown tables and a chart."""

import statistics
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from ..compare.command import table
from .cases import GPU_MODELS, MODELS
from .chart import Panels, figure
from .gpu_engines import ENGINES as GPU_PRECISIONS

MIB = 1 << 20

# The chart's panels, each with its key in the results and its unit.
COLUMNS: dict[str, tuple[str, float]] = {
    "Latency, ms": ("latency_ms", 1),
    "First result, ms": ("first_result_ms", 1),
    "Peak memory, MiB": ("peak_bytes", MIB),
    "After close, MiB": ("closed_bytes", MIB),
}

# One case's results, by engine.
Trial = dict[str, Any]


def title(model: str) -> str:
    return (MODELS | GPU_MODELS).get(model, model)


def trials(report: Any, **settings: int) -> dict[str, Trial]:
    """By model, at these settings."""
    rows = [row for row in report["results"] if settings.items() <= row.items()]
    return {
        title(model): {row["engine"]: row for row in same} for model, same in groupby(rows, lambda row: row["model"])
    }


def panels(cases: dict[str, Trial]) -> Panels:
    return {
        name: {model: {engine: row[key] / unit for engine, row in trial.items()} for model, trial in cases.items()}
        for name, (key, unit) in COLUMNS.items()
    }


def values_of(report: Any, key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in report["results"]))


def lead(trial: Trial, key: str, ours: str, peers: Sequence[str]) -> float:
    return float(min(trial[peer][key] for peer in peers) / trial[ours][key])


def times(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.995 else f"**{ratio:.2f}**"


def latency_rows(
    cases: dict[str, Trial], label: Sequence[str], peak: Callable[[str], float], pairs: Sequence[tuple[str, list[str]]]
) -> list[list[str]]:
    """`peak` gives an engine's GFLOP/s at best. Each of `pairs` is one of lowtide's engines, and its peers."""

    def cell(row: Any) -> str:
        share = row["flops"] / row["latency_ms"] / 1e6 / peak(row["engine"])
        return f"{figure(row['latency_ms'])} ({share:.0%})"

    leads = [[lead(trial, "latency_ms", *pair) for pair in pairs] for trial in cases.values()]
    rows = [
        [*label, model, *map(cell, trial.values()), *map(times, ratios)]
        for (model, trial), ratios in zip(cases.items(), leads, strict=True)
    ]
    means = [times(statistics.geometric_mean(ratios)) for ratios in zip(*leads, strict=True)]
    return [*rows, [*label, "*geometric mean*", *[""] * len(next(iter(cases.values()))), *means]]


def describe_forced(report: Any) -> list[str]:
    """lowtide on another instruction set, if that was timed."""
    rows = [row for row in report["results"] if "forced_latency_ms" in row]
    lines = []
    for model, same in groupby(rows, lambda row: row["model"]):
        cells = {
            f"Batch {row['batch']}, threads {row['threads']}": f"{row['latency_ms'] / row['forced_latency_ms']:.2f}"
            for row in same
        }
        lines.append({"Model": title(model)} | cells)
    if not lines:
        return []
    caption = f"lowtide's speed with `LOWTIDE_ISA={report['forced_isa']}`, as a share of its speed without:"
    return [caption, table(list(lines[0]), [list(line.values()) for line in lines])]


def describe_cpu(report: Any) -> tuple[str, Panels]:
    engines, batches, counts = (values_of(report, key) for key in ("engine", "batch", "threads"))
    ours, *peers = engines
    rows = []
    for batch in batches:
        for count in counts:
            peak = dict.fromkeys(engines, report["peak_gigaflops"][str(count)]).__getitem__
            cases = trials(report, batch=batch, threads=count)
            rows += latency_rows(cases, [str(batch), str(count)], peak, [(ours, peers)])
    cases = trials(report, batch=batches[0], threads=counts[-1])
    clocks = ("first_result_ms", "from_import_ms")
    starts = [
        [
            model,
            *(" / ".join(figure(row[key]) for key in clocks) for row in trial.values()),
            " / ".join(times(lead(trial, key, ours, peers)) for key in clocks),
        ]
        for model, trial in cases.items()
    ]
    keys = ("peak_bytes", "closed_bytes", "trimmed_bytes")
    memory = [
        [model, *(" / ".join(f"{row[key] / MIB:.0f}" for key in keys) for row in trial.values())]
        for model, trial in cases.items()
    ]
    versions = ", ".join(f"{engine} {version}" for engine, version in report["versions"].items())
    peaks = " and ".join(f"{peak:.0f} GFLOP/s on {count}" for count, peak in report["peak_gigaflops"].items())
    text = [
        f"{report['processor']}, with a measured peak of {peaks} threads. {versions}. Rounds: {report['rounds']}.",
        "Latency in ms, and as a share of the peak:",
        table(["Batch", "Threads", "Model", *engines, "Speed against the best peer"], rows),
        *describe_forced(report),
        f"The first result in ms at batch {batches[0]} on {counts[-1]} threads, from the start of the process / from "
        "when Python and NumPy are ready:",
        table(["Model", *engines, "Speed against the best peer"], starts),
        "Resident MiB in the same runs, at the peak / after close / after `malloc_trim` as well:",
        table(["Model", *engines], memory),
    ]
    return "\n\n".join(text) + "\n", panels(cases)


def describe_gpu(report: Any) -> tuple[str, Panels]:
    engines, batches, peaks = values_of(report, "engine"), values_of(report, "batch"), report["peak_gigaflops"]
    pairs = [(ours, [peer]) for ours, peer in zip(engines[::2], engines[1::2], strict=True)]
    rows = []
    for batch in batches:
        cases = trials(report, batch=batch)
        rows += latency_rows(cases, [str(batch)], lambda engine: peaks[GPU_PRECISIONS[engine]], pairs)
    cases = trials(report, batch=batches[0])
    starts = [
        [model, *(figure(row["first_result_ms"]) for row in trial.values()), *map(figure, loads.values())]
        for (model, trial), loads in zip(cases.items(), report["loads"].values(), strict=True)
    ]
    memory = [
        [model, *(f"{row['peak_bytes'] / MIB:.0f} / {row['closed_bytes'] / MIB:.0f}" for row in trial.values())]
        for model, trial in cases.items()
    ]
    measured = " and ".join(f"{peak / 1000:.0f} TFLOP/s in {precision}" for precision, peak in peaks.items())
    crowding = f", while {report['jobs']} processes set up at once" if report["jobs"] > 1 else ""
    text = [
        f"{report['card']}, with a measured peak of {measured}. PyTorch {report['pytorch']}. "
        f"Rounds: {report['rounds']}.",
        "Latency in ms with inputs and results on the GPU, and as a share of the peak:",
        table(["Batch", "Model", *engines, "Speed of tf32 against as loaded", "Speed of f16 against its best"], rows),
        f"From the start of the process to the first result in ms, at batch {batches[0]}{crowding}. The last two "
        "columns are lowtide alone in tf32, from the start of loading:",
        table(["Model", *engines, "Empty kernel cache", "Full kernel cache"], starts),
        "The process's GPU memory in the same runs, in MiB at the peak / after close:",
        table(["Model", *engines], memory),
    ]
    return "\n\n".join(text) + "\n", panels(cases)
