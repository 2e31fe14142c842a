"""Write the figures of docs/performance.json and docs/networks.json into the manual: `python -m benchmarks.publish`."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from .chart import save_chart, save_gain_chart
from .figures import (
    ALLOCATOR_TITLES,
    FAIRSCALE,
    FLOOR,
    OVER_GLOO,
    SYNCBN,
    Rows,
    compiled_table,
    full_table,
    markdown,
    network_table,
    ratio,
)

ROOT = Path(__file__).parents[1]
RESULTS, CHART = ROOT / "docs/performance.json", ROOT / "docs/performance.png"
NETWORKS, GAIN_CHART = ROOT / "docs/networks.json", ROOT / "docs/gain.png"
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")

_HEADLINE = ("nchw", "channels-last", "channels-last-bf16", "small", "fixed-cost", "masked", "ddp")
_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _headline(rows: Rows) -> Rows:
    return {name: rows[name] for name in _HEADLINE}


def _summary(rows: Rows) -> str:
    lines = []
    for races in _headline(rows).values():
        kept = races["kept"]
        ours = [f"{ratio(races[allocator], SYNCBN):.2f}" for allocator in ALLOCATOR_TITLES]
        lines.append([kept["work"], *ours, f"{ratio(kept, FLOOR):.2f}" if FLOOR in kept["results"] else ""])
    return markdown(["Work", *ALLOCATOR_TITLES.values(), "Memory floor, pages kept"], lines)


def _speed(rows: Rows) -> str:
    nchw, channels_last, tiny, step = (
        ratio(rows[name]["kept"], SYNCBN) for name in ("nchw", "channels-last", "fixed-cost", "ddp")
    )
    ours, fairscale = (ratio(rows["gloo"]["kept"], name) for name in (OVER_GLOO, FAIRSCALE))
    return markdown(
        ["Work", "Transport", "Time"],
        [
            ["ResNet-50's norm layers", "shared memory", f"{nchw:.2f}"],
            ["the same, channels-last", "shared memory", f"{channels_last:.2f}"],
            ["ResNet-50's norm layers", "Gloo", f"{ours:.2f}; fairscale's layer takes {fairscale:.2f}"],
            ["tiny layers, of 512 values each", "shared memory", f"{tiny:.2f}"],
            ["a whole ResNet-50 step, which is mostly convolutions", "shared memory", f"{step:.2f}"],
        ],
    )


def with_figures(page: str, results: dict[str, Any]) -> str:
    """The page, with the text between each pair of markers written afresh."""
    rows, networks = results["rows"], json.loads(NETWORKS.read_text(encoding="utf-8"))
    blocks = {
        "hardware": f"Measured on: {results['hardware']}.",
        "summary": _summary(rows),
        "networks": f"{network_table(networks['rows'].values())}\n\nMeasured on: {networks['hardware']}.",
        "compiled": compiled_table(rows["compiled"]["kept"]),
        "speed": _speed(rows),
        "all-rows": full_table(rows),
    }
    return _BLOCK.sub(lambda found: f"{found[1]}\n{blocks[found[2]]}\n\n{found[3]}", page)


def digest(results: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(results).encode()).hexdigest()


def main() -> None:
    results = json.loads(RESULTS.read_text(encoding="utf-8"))
    try:
        pages = {page: with_figures(page.read_text(encoding="utf-8"), results) for page in PAGES}
    except KeyError as missing:
        raise SystemExit(f"{RESULTS.name} lacks {missing}; write it from a full run, with `make bench-docs`") from None
    for page, text in pages.items():
        page.write_text(text, encoding="utf-8")
    save_chart(_headline(results["rows"]), CHART, digest(results))
    networks = json.loads(NETWORKS.read_text(encoding="utf-8"))
    shared, gloo = (results["rows"][name]["kept"] for name in ("nchw", "gloo"))
    save_gain_chart(list(networks["rows"].values()), shared, gloo, GAIN_CHART, digest(results) + digest(networks))


if __name__ == "__main__":
    main()
