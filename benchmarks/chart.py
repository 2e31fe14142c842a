"""The headline chart: time as a multiple of plain batch norm's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .timing import Row

_COLOURS = {"syncbn, shared memory": "#1b7f5c", "syncbn, Gloo": "#8fc7b2", "fairscale": "#b0b0b0"}
_BAR = 0.27


def save_chart(rows: Sequence[Row], path: Path) -> None:
    rows = [row for row in rows if row["results"].keys() >= {"plain", *_COLOURS}]
    figure = Figure(figsize=(8, 1.2 + 0.75 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, (name, colour) in enumerate(_COLOURS.items()):
        ratios = [row["results"][name]["median_ms"] / row["results"]["plain"]["median_ms"] for row in rows]
        positions = [position + (index - 1) * _BAR for position in range(len(rows))]
        bars = axes.barh(positions, ratios, _BAR, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3, size=9, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=1, linestyle="--", label="plain, unsynchronised", zorder=0)
    axes.set_yticks(range(len(rows)), [row["work"] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("forward + backward time on 2 CPU ranks, over plain BatchNorm's (lower is better)", loc="right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)
