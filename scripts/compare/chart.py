"""Draws the README's chart: one model under PyTorch and under lowtide, as `lowtide watch` sees them."""

import math
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path
from typing import Any

from .command import Lowtide, print_table
from .exported import Exported
from .retain_results import CALLS

MIB = 1 << 20
ENGINES = {"pytorch": "PyTorch, gradients on", "pytorch-no-grad": "PyTorch, gradients off", "lowtide": "lowtide"}
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 840, 380, 84, 590, 72, 344

STYLE = """
svg { --page: #fff; --ink: #17202c; --faint: #5d6878; --grid: #e2e5ea; font: 13px system-ui, sans-serif; }
.pytorch { color: #d9542b; } .pytorch-no-grad { color: #8d6fd6; } .lowtide { color: #14968a; }
@media (prefers-color-scheme: dark) {
  svg { --page: #0d1117; --ink: #e6eaf0; --faint: #98a4b5; --grid: #2a3340; }
  .pytorch { color: #f08a5d; } .pytorch-no-grad { color: #ab94ea; } .lowtide { color: #3fc9b8; }
}
rect { fill: var(--page); } text { fill: var(--faint); } .grid { stroke: var(--grid); }
.title { fill: var(--ink); font-size: 17px; font-weight: 600; } .name { fill: currentColor; font-weight: 600; }
polyline { fill: none; stroke: currentColor; stroke-width: 2.5; stroke-linejoin: round; }
"""


def watch_engines(lowtide: Lowtide, exported: Exported, jobs: int) -> dict[str, Any]:
    def watch(engine: str) -> Any:
        files = [exported.path("traced"), exported.input_files(0)[0]]
        return lowtide.watch([sys.executable, "-m", f"{__package__}.retain_results", engine, *files, lowtide.device])

    with ThreadPoolExecutor(jobs) as pool:
        reports = dict(zip(ENGINES, pool.map(watch, ENGINES), strict=True))
    if jobs > 1 and any(report["gpu_scope"] == "whole_card" for report in reports.values()):
        raise SystemExit("the driver gives only the whole card's figure here: run with --jobs 1")
    return reports


def round_step(span: float, ticks: int) -> float:
    power = 10.0 ** math.floor(math.log10(span / ticks))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= span / ticks)


def line(report: Any, key: str) -> list[tuple[float, float]]:
    """Returns points of seconds and MiB, up to the last sample before the process begins to exit."""
    points = zip(report["timeline"]["seconds"], report["timeline"][key], strict=True)
    # The program sleeps for more than a second at its end and exits in less, so this cuts off only the exit.
    return [(time, size / MIB) for time, size in points if time <= report["seconds"] - 1.0]


def draw(name: str, reports: Mapping[str, Any], device: str) -> str:
    what, key = ("Resident memory", "resident_bytes") if device == "cpu" else ("GPU memory", "gpu_bytes")
    lines = {engine: line(report, key) for engine, report in reports.items()}
    end, highest = (max(point[axis] for points in lines.values() for point in points) for axis in (0, 1))
    across, up = round_step(end, 8), round_step(highest, 5)
    ceiling = math.ceil(highest / up) * up

    def x(time: float) -> float:
        return round(LEFT + time / end * (RIGHT - LEFT), 1)

    def y(size: float) -> float:
        return round(BOTTOM - size / ceiling * (BOTTOM - TOP), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"><style>{STYLE}</style>',
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="8"/>',
        f'<text class="title" x="12" y="26">{what} of the {escape(name)} model</text>',
        f'<text x="12" y="46">Each program loads it, keeps the results of {CALLS} calls, and then frees all that it '
        "can.</text>",
    ]
    for size in (up * tick for tick in range(round(ceiling / up) + 1)):
        parts.append(f'<path class="grid" d="M{LEFT} {y(size)}H{RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(size)}" dy="4" text-anchor="end">{size:,.0f} MiB</text>')
    for time in (across * tick for tick in range(int(end / across) + 1)):
        parts.append(f'<text x="{x(time)}" y="{BOTTOM + 22}" text-anchor="middle">{time:g} s</text>')
    label = float(HEIGHT)
    for engine, points in sorted(lines.items(), key=lambda item: max(size for _, size in item[1])):
        peak, left = max(size for _, size in points), points[-1][1]
        label = min(y(peak), label - 44)
        path = " ".join(f"{x(time)},{y(size)}" for time, size in points)
        parts.append(f'<g class="{engine}"><polyline points="{path}"/>')
        parts.append(f'<text class="name" x="{RIGHT + 16}" y="{label}">{ENGINES[engine]}</text>')
        parts.append(f'<text x="{RIGHT + 16}" y="{label}" dy="18">peak {peak:,.0f} MiB, {left:,.0f} left</text></g>')
    return "\n".join([*parts, "</svg>\n"])


def write_chart(lowtide: Lowtide, models: Mapping[str, Exported], jobs: int, path: Path) -> None:
    name, exported = next(iter(models.items()))
    reports = watch_engines(lowtide, exported, jobs)
    path.write_text(draw(name, reports, lowtide.device))
    print_table(["Engine", "lowtide watch says"], ([ENGINES[key], found["summary"]] for key, found in reports.items()))
    print(f"\nwrote {path}")
