"""Global scope over a slow link. As a script it is a job in a network namespace of its own, or one rank of it.

The link is that namespace's loopback, with a limit on its rate. It carries, and counts, all that the runtime sends.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from syncbn_adapters._bench.timing import Gather, Row, race
from syncbn_adapters._bench.work import Activations, Run, resnet50_shapes, stack
from syncbn_adapters._sync import transport as _transport

from .launch import on_ranks, over_gloo, variables
from .runtimes import as_rank, launch, layer_over

ONE_LEVEL, TWO_LEVELS, NODE_SCOPE = "one level", "two levels", "node scope"
WIDTHS = (256, 1024, 4096)

_ROUNDS = 7
_COUNTED_RUNS = 3
_BYTEPS_FORGETS_AFTER = 3  # steps, for which its tables stay as large as the previous contender's messages


def run(work: str, runtime: str, node_sizes: Sequence[int], megabits: int) -> list[Row]:
    """Each row also has "link_bytes", for one run of each contender."""
    return launch(runtime, node_sizes, __name__, work, runtime, "+".join(map(str, node_sizes)), str(megabits))


def link_bytes() -> int:
    (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.split(":")[1].split()[0])


def bytes_of(run: Run, barrier: Callable[[], object]) -> int:
    """Of one run on all ranks, less what the barriers around it send."""

    def counted(runs: int) -> int:
        barrier()
        before = link_bytes()
        barrier()
        for _ in range(runs):
            run()
        barrier()
        return link_bytes() - before

    return (counted(_COUNTED_RUNS) - counted(0)) // _COUNTED_RUNS


def _race(work: str, runs: dict[str, Run], gather: Gather, settling_runs: int = 0) -> Row:
    row = race(work, runs, _ROUNDS, gather, settling_runs=settling_runs)
    row["link_bytes"] = {}
    for name, contender in runs.items():
        for _ in range(settling_runs):
            contender()
        row["link_bytes"][name] = bytes_of(contender, lambda: gather(torch.zeros(1)))
    return row


def levels(adapter: Any, gather: Gather) -> Iterator[Row]:
    data = Activations(resnet50_shapes())
    kinds = {ONE_LEVEL: ("runtime", "global"), TWO_LEVELS: ("auto", "global"), NODE_SCOPE: ("auto", "node")}
    runs = {name: stack(data, functools.partial(layer_over, adapter, *kind)) for name, kind in kinds.items()}
    is_byteps = adapter.__name__.endswith("byteps")
    yield _race("ResNet-50's 53 layers", runs, gather, _BYTEPS_FORGETS_AFTER * is_byteps)


def threshold(adapter: Any, gather: Gather) -> Iterator[Row]:
    for width in WIDTHS:
        data, runs = Activations([(2, width)]), {}
        # A time limit of its own gives each contender a set-up of its own.
        for name, above, seconds in (("allgather", sys.maxsize, "1001"), ("allreduce", 1, "1002")):
            with variables(SYNCBN_TIMEOUT=seconds), mock.patch.object(_transport, "ALLREDUCE_ABOVE", above):
                runs[name] = stack(data, functools.partial(adapter.SyncBatchNorm, scope="global"))
                runs[name]()
        yield _race(f"{width} channels", runs, gather)


def _limit_the_rate(megabits: str) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("this would slow the machine's own loopback; start it through `python -m benchmarks.scale`")
    # A burst of one packet: with more, messages that come after a pause would escape the limit.
    limit = ["qdisc", "add", "dev", "lo", "root", "tbf", "rate", f"{megabits}mbit", "burst", "66k", "latency", "500ms"]
    subprocess.run(["tc", *limit], check=True, env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"})


def _main(work: str, runtime: str, layout: str, megabits: str, output: str) -> None:
    measure = {"levels": levels, "threshold": threshold}[work]
    if runtime != "torch_distributed":
        as_rank(runtime, measure, output, prepare=lambda: _limit_the_rate(megabits))
        return
    adapter = importlib.import_module(f"syncbn_adapters.{runtime}")
    nodes = [str(node) for node, size in enumerate(layout.split("+")) for _ in range(int(size))]

    def on_its_node() -> Iterator[Row]:
        os.environ["GROUP_RANK"] = nodes[dist.get_rank()]
        return measure(adapter, over_gloo)

    _limit_the_rate(megabits)
    Path(output).write_text(json.dumps(on_ranks(on_its_node, len(nodes))))


if __name__ == "__main__":
    _main(*sys.argv[1:])
