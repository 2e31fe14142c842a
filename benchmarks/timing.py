"""Interleaved timing, and its table."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .work import Run

Row = dict[str, Any]


def over_gloo(tensor: Tensor) -> Tensor:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


def race(work: str, contenders: Mapping[str, Run], rounds: int, gather: Callable[[Tensor], Tensor] = over_gloo) -> Row:
    """Each round runs every contender once, so that drift hits all alike. `gather` is a global allgather.

    A run lasts until its slowest rank is done, as a step of a job does.
    The order changes from round to round, the same on all ranks, since each run leaves the heap to the next.
    """
    saved = {name: _saved_bytes(run) for name, run in contenders.items()}  # also the warm-up
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            gather(torch.zeros(1))  # a barrier
            start = time.perf_counter()
            contenders[name]()
            seconds[name].append(float(gather(torch.tensor(time.perf_counter() - start)).max()))
    results = {}
    for name, times in seconds.items():
        low, median, high = (1000 * quartile for quartile in statistics.quantiles(times, n=4))
        results[name] = {"median_ms": median, "quartiles_ms": [low, high], "saved_bytes": saved[name]}
    return {"work": work, "rounds": rounds, "results": results}


def _saved_bytes(run: Run) -> int:
    """What one run keeps for backward: the saved tensors, and the statistics that our layer keeps beside them."""
    sizes: dict[int, int] = {}
    alive = []  # so that no address is used twice

    def record(tensor: Tensor) -> Tensor:
        sizes[tensor.data_ptr()] = tensor.nbytes
        alive.append(tensor)
        return tensor.detach()

    def record_statistics(module: object, inputs: object, output: Tensor) -> None:
        for vector in getattr(output.grad_fn, "statistics", ())[1:]:
            sizes[id(vector)] = vector.nbytes
            alive.append(vector)

    with (
        torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor),
        torch.nn.modules.module.register_module_forward_hook(record_statistics),
    ):
        run()
    run()
    return sum(sizes.values())


def table(rows: Sequence[Row]) -> str:
    """Markdown. Each ratio is to the first contender of its row."""
    lines = ["| Work | Contender | Median (quartiles), ms | Ratio | Saved for backward, MB |", "|---|---|---|---|---|"]
    for row in rows:
        baseline = next(iter(row["results"].values()))["median_ms"]
        for index, (name, result) in enumerate(row["results"].items()):
            median, (low, high), saved = result["median_ms"], result["quartiles_ms"], result["saved_bytes"]
            cells = [row["work"] if index == 0 else "", name, f"{median:.4g} ({low:.4g} to {high:.4g})"]
            cells += [f"{median / baseline:.3g}", f"{saved / 1e6:.2f}" if saved else ""]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
