"""Turns a benchmark's results into Markdown tables and a chart."""

import statistics
from collections.abc import Callable, Sequence
from itertools import groupby, product
from typing import Any

from ...compare.command import table
from .cases import GPU_MODELS, MODELS
from .chart import Panels, figure
from .engines import CPU_ENGINES, GPU_ENGINES

MIB = 1 << 20

# The chart's panels, each with its key in the results and its unit.
COLUMNS: dict[str, tuple[str, float]] = {
    "Latency, ms": ("latency_ms", 1),
    "First result, ms": ("first_result_ms", 1),
    "Peak memory, MiB": ("peak_bytes", MIB),
    "After close, MiB": ("closed_bytes", MIB),
}

# One case's results, keyed by engine.
Trial = dict[str, Any]

# Each key is a column's heading. Its value is one of lowtide's engines, and the engines to compare that one with.
Comparisons = dict[str, tuple[str, list[str]]]


def title(model: str) -> str:
    return (MODELS | GPU_MODELS).get(model, model)


def trials(report: Any, **settings: int) -> dict[str, Trial]:
    """Returns the results that have these settings, keyed by model."""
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


def speedup(trial: Trial, key: str, ours: str, peers: Sequence[str]) -> float:
    """Returns how many times as fast lowtide is as the best of `peers`."""
    return float(min(trial[peer][key] for peer in peers) / trial[ours][key])


def format_ratio(ratio: float) -> str:
    """Sets a ratio in bold where lowtide loses."""
    return f"{ratio:.2f}" if ratio >= 0.995 else f"**{ratio:.2f}**"


def latency_rows(
    cases: dict[str, Trial], label: Sequence[str], peak: Callable[[str], float], comparisons: Comparisons
) -> list[list[str]]:
    """Returns a row for each model and one for the mean. `peak` gives the device's GFLOP/s at an engine's precision."""

    def cell(row: Any) -> str:
        share = row["flops"] / row["latency_ms"] / 1e6 / peak(row["engine"])
        return f"{figure(row['latency_ms'])} ({share:.0%})"

    speedups = [[speedup(trial, "latency_ms", *pair) for pair in comparisons.values()] for trial in cases.values()]
    rows = [
        [*label, model, *map(cell, trial.values()), *map(format_ratio, ratios)]
        for (model, trial), ratios in zip(cases.items(), speedups, strict=True)
    ]
    means = [format_ratio(statistics.geometric_mean(ratios)) for ratios in zip(*speedups, strict=True)]
    if not means:
        return rows
    return [*rows, [*label, "*geometric mean*", *[""] * len(next(iter(cases.values()))), *means]]


def describe_forced(report: Any) -> list[str]:
    """Describes lowtide's speed on another instruction set, if that was timed."""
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
    peers = [engine for engine in engines if not CPU_ENGINES[engine].is_lowtide]
    rivals = {"the best peer": peers, "the baseline": [engine for engine in engines if engine == "baseline"]}
    comparisons = {
        f"Speed against {name}": ("lowtide", others)
        for name, others in rivals.items()
        if others and "lowtide" in engines
    }
    rows = []
    for batch in batches:
        for count in counts:
            peak = dict.fromkeys(engines, report["peak_gigaflops"][str(count)]).__getitem__
            cases = trials(report, batch=batch, threads=count)
            rows += latency_rows(cases, [str(batch), str(count)], peak, comparisons)
    cases = trials(report, batch=batches[0], threads=counts[-1])
    clocks = ("first_result_ms", "from_import_ms")
    starts = [
        [
            model,
            *(" / ".join(figure(row[key]) for key in clocks) for row in trial.values()),
            *(" / ".join(format_ratio(speedup(trial, key, *pair)) for key in clocks) for pair in comparisons.values()),
        ]
        for model, trial in cases.items()
    ]
    keys = ("peak_bytes", "closed_bytes", "trimmed_bytes")
    memory = [
        [model, *(" / ".join(f"{row[key] / MIB:.0f}" for key in keys) for row in trial.values())]
        for model, trial in cases.items()
    ]
    versions = ", ".join(f"{engine} {version}" for engine, version in report["versions"].items()) or "No peers"
    peaks = " and ".join(f"{peak:.0f} GFLOP/s on {count}" for count, peak in report["peak_gigaflops"].items())
    text = [
        f"{report['processor']}, with a measured peak of {peaks} threads. {versions}. Rounds: {report['rounds']}.",
        "Latency in ms, and as a share of the peak:",
        table(["Batch", "Threads", "Model", *engines, *comparisons], rows),
        *describe_forced(report),
        f"The first result in ms at batch {batches[0]} on {counts[-1]} threads, from the start of the process / from "
        "when Python and NumPy are ready:",
        table(["Model", *engines, *comparisons], starts),
        "Resident MiB in the same runs, at the peak / after close / after `malloc_trim` as well:",
        table(["Model", *engines], memory),
    ]
    return "\n\n".join(text) + "\n", panels(cases)


def describe_gpu(report: Any) -> tuple[str, Panels]:
    engines, batches, peaks = values_of(report, "engine"), values_of(report, "batch"), report["peak_gigaflops"]
    comparisons = {
        f"Speed of {ours.precision} against {other.short_title}": (our_title, [other_title])
        for (our_title, ours), (other_title, other) in product(GPU_ENGINES.items(), repeat=2)
        if {our_title, other_title} <= set(engines)
        and ours.runtime == "lowtide" != other.runtime
        and ours.precision == other.precision
    }
    rows = []
    for batch in batches:
        cases = trials(report, batch=batch)
        rows += latency_rows(cases, [str(batch)], lambda engine: peaks[GPU_ENGINES[engine].precision], comparisons)
    cases = trials(report, batch=batches[0])
    loads = {title(model): list(map(figure, times.values())) for model, times in report.get("loads", {}).items()}
    starts = [
        [model, *(figure(row["first_result_ms"]) for row in trial.values()), *loads.get(model, [])]
        for model, trial in cases.items()
    ]
    cache_headings = ["Empty kernel cache", "Full kernel cache"] if loads else []
    cache_note = " The last two columns are lowtide alone in tf32, from the start of loading:" if loads else ""
    mode = f", with torch.compile in {report['compile_mode']} mode" if "torch.compile" in engines else ""
    memory = [
        [model, *(f"{row['peak_bytes'] / MIB:.0f} / {row['closed_bytes'] / MIB:.0f}" for row in trial.values())]
        for model, trial in cases.items()
    ]
    measured = " and ".join(f"{peak / 1000:.0f} TFLOP/s in {precision}" for precision, peak in peaks.items())
    crowding = f", while {report['jobs']} processes set up at once" if report["jobs"] > 1 else ""
    text = [
        f"{report['card']}, with a measured peak of {measured}. PyTorch {report['pytorch']}{mode}. "
        f"Rounds: {report['rounds']}.",
        "Latency in ms with inputs and results on the GPU, and as a share of the peak:",
        table(["Batch", "Model", *engines, *comparisons], rows),
        f"From the start of the process to the first result in ms, at batch {batches[0]}{crowding}.{cache_note}",
        table(["Model", *engines, *cache_headings], starts),
        "The process's GPU memory in the same runs, in MiB at the peak / after close:",
        table(["Model", *engines], memory),
    ]
    return "\n\n".join(text) + "\n", panels(cases)
