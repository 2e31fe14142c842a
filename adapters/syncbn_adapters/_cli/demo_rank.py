"""One rank of `syncbn demo`: an ordinary DDP training loop, run once for each scope."""

from __future__ import annotations

import json
import os
import socket
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from syncbn_core.arrays import Array
from syncbn_core.scope import Scope

from ..torch_distributed import convert, describe, merge_running_stats

RANKS = 4
RANKS_PER_NODE = 2
IMAGES_PER_RANK = 2
_SCOPES: dict[str, Scope] = {"unsynced": 1, "node": "node", "global": "global"}
_TRAINING_IMAGES = 1440  # of 1797; the rest are the test set
_EPOCHS = 2
_TEST_EVERY = 30  # steps


def train_three_ways(rank: int, folder: Path, images: Array, labels: Array, quiet: bool) -> None:
    os.environ.pop("BYTEPS_SKIP_SYNC_BN", None)
    os.environ["SYNCBN_NODE"] = f"node {rank // RANKS_PER_NODE}"
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    warnings.filterwarnings("ignore", message=".*broadcast_buffers.*")  # its new spelling is too new to rely on
    if rank or quiet:
        warnings.filterwarnings("ignore", message="syncbn uses torch's slower")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # some builds of Gloo greet on stdout, which is for the results
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)

    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    inputs, targets = torch.from_numpy(images).float()[order, None] / 16, torch.from_numpy(labels).long()[order]
    runs = {name: _train(name, inputs, targets, show_progress=rank == 0 and not quiet) for name in _SCOPES}
    if rank == 0:
        (folder / "runs.json").write_text(json.dumps(runs))
    dist.barrier()
    dist.destroy_process_group()


def _small_cnn() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64, bias=False),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def _train(name: str, inputs: Tensor, targets: Tensor, show_progress: bool) -> dict[str, Any]:
    model = convert(_small_cnn(), scope=_SCOPES[name])
    # DDP would otherwise overwrite every group's running statistics with rank 0's.
    replica = DistributedDataParallel(model, broadcast_buffers=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    shuffle = torch.Generator().manual_seed(1)
    epochs = torch.cat([torch.randperm(_TRAINING_IMAGES, generator=shuffle) for _ in range(_EPOCHS)])
    batches = epochs.view(-1, RANKS, IMAGES_PER_RANK)[:, dist.get_rank()]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))

    history, seconds = [], []
    for step, batch in enumerate(batches, 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(replica(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        schedule.step()
        if step % _TEST_EVERY == 0:
            merge_running_stats(model)
            history.append((step, _accuracy(model, inputs[_TRAINING_IMAGES:], targets[_TRAINING_IMAGES:])))
            if show_progress:
                _show_progress(name, step, len(batches), history[-1][1])
    layer = describe(model).layers[0]
    return {
        "accuracy": history[-1][1],
        "history": history,
        "step_ms": 1000 * statistics.median(seconds),
        "batch": len(layer.ranks or ()) * IMAGES_PER_RANK,
        "kernels": layer.kernels,
        "transport": layer.transport,
    }


def _accuracy(model: nn.Module, inputs: Tensor, targets: Tensor) -> float:
    with torch.no_grad():
        correct = model.eval()(inputs).argmax(1) == targets
    model.train()
    return float(correct.double().mean())


def _show_progress(name: str, step: int, steps: int, accuracy: float) -> None:
    line = f"  {name:9} step {step:3}/{steps}   test accuracy {accuracy:6.1%}"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if step == steps else "", file=sys.stderr, flush=True)
    elif step % (steps // _EPOCHS) == 0:
        print(line, file=sys.stderr, flush=True)
