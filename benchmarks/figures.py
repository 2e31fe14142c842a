"""A benchmark's results, and how they are written in a table. Reading them needs no torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]  # one race: "work", "rounds", and "results" by contender, with the one to compare with first
Rows = dict[str, dict[str, Row]]  # by the row's name, then by allocator

CONTENDERS = "plain", "syncbn", "memory floor", "syncbn over Gloo", "fairscale"
PLAIN, SYNCBN, FLOOR, OVER_GLOO, FAIRSCALE = CONTENDERS
FUSED, RECOMPUTED, TRACED = "fuse", "recompute", "traced passes"
ALLOCATOR_TITLES = {"kept": "Pages kept", "default": "Default allocator"}


def ratio(row: Row, contender: str) -> float:
    """Its median over that of the row's first contender."""
    results = row["results"]
    return float(results[contender]["median_ms"] / next(iter(results.values()))["median_ms"])


def milliseconds(row: Row, contender: str) -> str:
    result = row["results"][contender]
    median, low, high = (
        f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
        for value in (result["median_ms"], *result["quartiles_ms"])
    )
    return f"{median} ({low} to {high})"


def markdown(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (titles, *lines))
    return "\n".join([head, "|---" * len(titles) + "|", *body])


def network_table(rows: Iterable[Row]) -> str:
    """For races of whole networks, which also have "held_mb" and "peak_mb" by contender."""
    lines = []
    for row in rows:
        held, peak = row["held_mb"], row["peak_mb"]
        cells = [row["work"], "{} of {}".format(*row["joined"]), f"{held[PLAIN]:.0f}, {peak[PLAIN]:.0f}"]
        for name in (FUSED, RECOMPUTED):
            cells += [
                f"{value:.2f}" for value in (held[name] / held[PLAIN], peak[name] / peak[PLAIN], ratio(row, name))
            ]
        lines.append(cells)
    ways = ["`fuse`: held", "peak", "time", "`recompute`: held", "peak", "time"]
    return markdown(["Network", "Norms joined", "Plain, MB: held, peak", *ways], lines)


def compiled_table(row: Row) -> str:
    held = row["held_mb"]
    lines = [[name, f"{held[name]:.1f}", f"{held[name] / held[PLAIN]:.2f}", f"{ratio(row, name):.2f}"] for name in held]
    return markdown(["Compiled", "Held after forward, MB", "Memory ratio", "Time ratio"], lines)


def full_table(rows: Rows) -> str:
    """Every contender of every row, with the allocators side by side."""
    allocators = list(next(iter(rows.values())))
    titles = [title for allocator in allocators for title in (f"{ALLOCATOR_TITLES[allocator]}, ms", "Ratio")]
    lines = []
    for name, races in rows.items():
        first = races[allocators[0]]
        for index, contender in enumerate(first["results"]):
            cells = ["", ""] if index else [f"`{name}`", first["work"]]
            cells.append(contender)
            for allocator in allocators:
                cells += [milliseconds(races[allocator], contender), f"{ratio(races[allocator], contender):.2f}"]
            lines.append(cells)
    return markdown(["Row", "Work", "Contender", *titles], lines)
