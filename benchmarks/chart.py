"""The manual's charts, in which everything is a multiple of plain batch norm's."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .figures import FAIRSCALE, FLOOR, FUSED, OVER_GLOO, PLAIN, RECOMPUTED, SYNCBN, Row, Rows, ratio

_SERIES = (
    ("syncbn, pages kept", SYNCBN, "kept", "#1b7f5c"),
    ("syncbn, default allocator", SYNCBN, "default", "#8fc7b2"),
    ("memory floor, pages kept", FLOOR, "kept", "#b0b0b0"),
)
_BAR = 0.27


def save_chart(rows: Rows, path: Path, source: str) -> None:
    """`source` goes into the file's metadata, so that a test can tell which figures it shows."""
    figure = Figure(figsize=(9, 1.2 + 0.65 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, (label, contender, allocator, colour) in enumerate(_SERIES):
        ratios = {
            position + (index - 1) * _BAR: ratio(races[allocator], contender)
            for position, races in enumerate(rows.values())
            if contender in races[allocator]["results"]
        }
        bars = axes.barh(list(ratios), list(ratios.values()), _BAR, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3, size=9, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=1, linestyle="--", label="plain, unsynchronised", zorder=0)
    axes.set_yticks(range(len(rows)), [textwrap.fill(races["kept"]["work"], 42) for races in rows.values()])
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("forward + backward time on 2 CPU ranks, over plain BatchNorm's (lower is better)", loc="right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=120, metadata={"Source": source})


def save_gain_chart(networks: Sequence[Row], shared: Row, gloo: Row, path: Path, source: str) -> None:
    """The README's: the memory of whole `networks`, and the time of the same layers over each transport."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    memory, time = figure.subplots(1, 2, width_ratios=[3, 2])
    for offset, name, label, colour in ((-0.2, FUSED, "fuse", "#8fc7b2"), (0.2, RECOMPUTED, "recompute", "#1b7f5c")):
        ratios = [row["held_mb"][name] / row["held_mb"][PLAIN] for row in networks]
        memory.barh([place + offset for place in range(len(networks))], ratios, 0.4, color=colour, label=label)
    memory.set_yticks(range(len(networks)), [row["work"] for row in networks])
    memory.set_title("Memory held for backward", size=11)
    figure.legend(loc="outside lower left", ncols=2, frameon=False)
    times = [ratio(shared, SYNCBN), ratio(gloo, OVER_GLOO), ratio(gloo, FAIRSCALE)]
    names = ["syncbn, shared memory", "syncbn, Gloo", "fairscale, Gloo"]
    time.barh(names, times, 0.4, color=["#2b6cb0", "#2b6cb0", "#b0b0b0"])
    time.set_title("Time of ResNet-50's norm layers", size=11)
    for axes in (memory, time):
        for bars in axes.containers:
            axes.bar_label(bars, fmt="%.2f", padding=3, size=9, bbox={"color": "white", "pad": 0.5})
        axes.axvline(1, color="black", linewidth=1, linestyle="--", zorder=0)
        axes.set_xlabel("1 = no synchronisation; 2 CPU ranks")
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Source": source})
