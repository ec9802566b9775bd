"""Draws groups of bars as an SVG picture that suits light and dark pages."""

from collections.abc import Mapping
from html import escape

# The values to draw, keyed by panel (a measure), then by group (a model), then by engine.
Panels = Mapping[str, Mapping[str, Mapping[str, float]]]

COLOURS = ["#1f8f9c", "#c9852b", "#8a72c9", "#8b949e", "#c95d7b", "#5c9e4f", "#4a7fd1"]
LABELS, PANEL, ROOM_FOR_VALUE, BAR, GAP, TOP = 100, 200, 48, 13, 12, 62
STYLE = """text { font: 11px system-ui, sans-serif; fill: #24292f } .title { font-weight: 600; font-size: 12px }
.page { fill: #fff } @media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .page { fill: #0d1117 } }"""


def figure(value: float) -> str:
    """Formats a number with three significant digits, or as a whole number if it has more."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def draw(panels: Panels) -> str:
    """Returns the picture. Each group has its own scale, so that small models can be read beside large ones."""
    groups = next(iter(panels.values()))
    engines = list(next(iter(groups.values())))
    step = BAR * len(engines) + GAP
    width, height = LABELS + PANEL * len(panels), TOP + step * len(groups)
    parts = [f'<style>{STYLE}</style><rect class="page" width="{width}" height="{height}"/>']

    def text(x: float, y: float, words: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(words)}</text>')

    def bar(x: float, y: float, length: float, engine: int) -> None:
        parts.append(f'<rect x="{x:.0f}" y="{y}" width="{length:.1f}" height="{BAR - 2}" fill="{COLOURS[engine]}"/>')

    spacing = min(150, (width - LABELS) / len(engines))
    for index, engine in enumerate(engines):
        bar(LABELS + spacing * index, 10, BAR - 2, index)
        text(LABELS + spacing * index + BAR + 3, 20, engine)
    for row, group in enumerate(groups):
        text(8, TOP + row * step + (step - GAP) / 2 + 3, group, "title")
    for column, (title, panel) in enumerate(panels.items()):
        left = LABELS + column * PANEL
        text(left, TOP - 12, title, "title")
        for row, values in enumerate(panel.values()):
            # lowtide leaves nothing on a GPU after close, so a group may hold only zeros.
            largest = max(values.values()) or 1
            for index, value in enumerate(values.values()):
                top, length = TOP + row * step + index * BAR, (PANEL - ROOM_FOR_VALUE) * value / largest
                bar(left, top, length, index)
                text(left + length + 4, top + BAR - 3, figure(value))
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n' + "\n".join(parts) + "\n</svg>\n"
