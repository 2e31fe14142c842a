"""Plain batch norm, fairscale's layer and ours on two CPU ranks: `make bench`, or `python -m benchmarks.cpu --help`."""

from __future__ import annotations

import argparse
import functools
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from syncbn_adapters.torch_distributed import SyncBatchNorm, allgather
from syncbn_core.collective import Wait

from . import runtimes
from .chart import save_chart
from .launch import cores, hardware, on_ranks, variables
from .timing import Row, race, table
from .work import Activations, MakeNorm, Run, resnet50_shapes, stack, training_step

_GATHERS = 1000  # a round, so that milliseconds read as microseconds a call


def _ours(width: int, transport: str = "auto", **options: Any) -> SyncBatchNorm:
    with variables(SYNCBN_TRANSPORT=transport):
        return SyncBatchNorm(width, scope="global", **options)


def _fairscale(width: int) -> nn.Module:
    warnings.filterwarnings("ignore", module="fairscale")  # it predates several deprecations
    from fairscale.experimental.nn import SyncBatchNorm as FairscaleNorm

    layer: nn.Module = FairscaleNorm(width)
    return layer


def _norms(plain: MakeNorm = nn.BatchNorm2d) -> dict[str, MakeNorm]:
    return {
        "plain": plain,
        "fairscale": _fairscale,
        "syncbn, shared memory": _ours,
        "syncbn, Gloo": functools.partial(_ours, transport="runtime"),
    }


def _stacks(data: Activations, plain: MakeNorm = nn.BatchNorm2d) -> dict[str, Run]:
    return {name: stack(data, norm) for name, norm in _norms(plain).items()}


def _fused(channels_last: bool) -> dict[str, Run]:
    data = Activations(resnet50_shapes(), channels_last, residual=True)
    fused = functools.partial(_ours, activation="relu")
    return {
        "plain": stack(data, nn.BatchNorm2d, lambda norm, x, residual: norm(x).add_(residual).relu_()),
        "syncbn, shared memory": stack(data, fused, lambda norm, x, residual: norm(x, residual=residual)),
    }


def _allgathers() -> dict[str, Run]:
    payload = torch.randn(1024)
    rows, vector = payload.repeat(dist.get_world_size()), payload.numpy()
    group = _ours(1)._syncbn.group(payload.device)
    memory = group.shared_memory
    assert memory is not None, "this needs the extension and /dev/shm"
    calls: dict[str, Run] = {
        "Gloo": lambda: dist.all_gather_single(rows, payload),
        "shared memory": lambda: memory.allgather(vector, Wait("the benchmark", group.rank, group.ranks, 60)),
        "the public allgather()": lambda: allgather(payload, scope="node"),
    }

    def repeat(call: Run) -> None:
        for _ in range(_GATHERS):
            call()

    return {name: functools.partial(repeat, call) for name, call in calls.items()}


_WORKS: dict[str, Callable[[], dict[str, Run]]] = {
    "ResNet-50's 53 layers, NCHW": lambda: _stacks(Activations(resnet50_shapes())),
    "ResNet-50's 53 layers, channels-last": lambda: _stacks(Activations(resnet50_shapes(), channels_last=True)),
    "50 layers of (2,256,14,14)": lambda: _stacks(Activations([(2, 256, 14, 14)] * 50)),
    "50 layers of (128,1024)": lambda: _stacks(Activations([(128, 1024)] * 50), nn.BatchNorm1d),
    "ResNet-50's 53 layers, bfloat16": lambda: _stacks(Activations(resnet50_shapes(), dtype=torch.bfloat16)),
    "norm + add + ReLU, NCHW": functools.partial(_fused, False),
    "norm + add + ReLU, channels-last": functools.partial(_fused, True),
    "ResNet-50 training step": lambda: {name: training_step(norm) for name, norm in _norms().items()},
    f"{_GATHERS} allgathers of 4 KB": _allgathers,
}


def _measure(work: str, rounds: int) -> Iterator[Row]:
    yield race(work, _WORKS[work](), rounds)


def _measure_two_threads(work: str, rounds: int) -> Iterator[Row]:
    data = Activations(resnet50_shapes())
    yield race(work, {"plain": stack(data, nn.BatchNorm2d), "syncbn": stack(data, _ours)}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--no-runtimes", action="store_true", help="leave out Horovod and BytePS, which must be built")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="for cpu.json and cpu.png")
    options = parser.parse_args()

    # A fresh job for each row, so that none inherits another's heap.
    jobs = {work: functools.partial(on_ranks, functools.partial(_measure, work, options.rounds)) for work in _WORKS}
    ranks = min(2, max(1, len(cores()) // 2))
    work = f"ResNet-50's 53 layers, {ranks} rank{'s' * (ranks > 1)} of 2 threads"
    jobs[work] = functools.partial(on_ranks, functools.partial(_measure_two_threads, work, options.rounds), ranks, 2)
    if not options.no_runtimes:
        jobs.update({f"on {name}": functools.partial(runtimes.run, name, options.rounds) for name in runtimes.NAMES})

    rows: list[Row] = []
    for work, job in jobs.items():
        if options.only.lower() in work.lower():
            print(f"measuring {work}", flush=True)
            rows += job()
    if not rows:
        parser.error(f"no row's name holds {options.only!r}; the rows are: {'; '.join(jobs)}")
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "cpu.json").write_text(json.dumps({"hardware": hardware(), "rows": rows}, indent=1))
    save_chart(rows, options.output / "cpu.png")
    print(f"\n{hardware()}\n\n{table(rows)}\n\nThe figures and a chart are in {options.output}.")


if __name__ == "__main__":
    main()
