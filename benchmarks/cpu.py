"""Our layer beside plain batch norm and others on two CPU ranks: `make bench`, or `python -m benchmarks.cpu --help`."""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from syncbn_adapters._bench.timing import race
from syncbn_adapters._bench.work import Training

from . import runtimes
from .figures import CONTENDERS, RECOMPUTED, TRACED, Row, Rows, compiled_table, full_table, ratio
from .launch import ALLOCATORS, hardware, on_ranks, over_gloo, under_allocator
from .memory import held_megabytes
from .rows import WORKS


def _race(name: str, options: argparse.Namespace) -> Iterator[Row]:
    """On each rank."""
    contenders = WORKS[name].contenders()
    if options.contenders:
        kept = {next(iter(contenders)), *options.contenders}
        contenders = {contender: run for contender, run in contenders.items() if contender in kept}
    row = race(WORKS[name].title, contenders, options.rounds * WORKS[name].more_rounds, over_gloo, options.seconds)
    if name == "compiled":
        row["held_mb"] = {contender: held_megabytes(cast(Training, run).loss) for contender, run in contenders.items()}
    yield row


def _measure(name: str, options: argparse.Namespace) -> Row:
    """In a job of its own, so that no row inherits another's heap."""
    if name in runtimes.NAMES:
        return runtimes.run(name, options.rounds, options.seconds)[0]
    return on_ranks(functools.partial(_race, name, options), WORKS[name].ranks, WORKS[name].threads)[0]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=[*WORKS, *runtimes.NAMES], metavar="ROW", help="rows to run, of: %(choices)s")
    contenders = [*CONTENDERS, RECOMPUTED, TRACED]
    add("--contenders", nargs="+", choices=contenders, help="those to run beside the first of each row")
    add("--allocator", choices=ALLOCATORS, help="only this one")
    add("--rounds", type=int, default=9, help="the least for each row (%(default)s)")
    add("--seconds", type=float, default=3, help="add rounds until a row has been timed this long (%(default)s)")
    add("--runtimes", action=argparse.BooleanOptionalAction, help="add Horovod and BytePS, which take minutes to build")
    add("--output", type=Path, default=Path("build/bench/cpu.json"), help="the JSON file to write (%(default)s)")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("quartiles take at least 2 rounds")
    return options


def main() -> None:
    options = _parse()
    names = options.only or [*WORKS, *(runtimes.NAMES if options.runtimes else ())]
    rows: Rows = {name: {} for name in names}
    for allocator in [options.allocator] if options.allocator else ALLOCATORS:
        with under_allocator(allocator) as starter:
            for name in rows:
                row = rows[name][allocator] = starter.submit(_measure, name, options).result()
                ratios = ", ".join(f"{other} {ratio(row, other):.2f}" for other in list(row["results"])[1:])
                print(f"{name}, {allocator}, {row['rounds']} rounds: {ratios}", flush=True)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps({"hardware": hardware(), "rows": rows}, indent=1) + "\n")
    compiled = [compiled_table(next(iter(rows["compiled"].values())))] if "compiled" in rows else []
    print("", hardware(), full_table(rows), *compiled, f"The figures are in {options.output}.", sep="\n\n")


if __name__ == "__main__":
    main()
