"""Synchronise batch norm over a process-group backend of your own, which needs only an allgather.

    torchrun --nproc-per-node 2 examples/custom_backend.py

This one passes tensors through the job's key-value store. It is slow, but it is the whole of a backend.
"""

from __future__ import annotations

import itertools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from syncbn_adapters.torch_distributed import SyncBatchNorm


class Finished(dist.Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class StoreBackend(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self.store = store
        self.turns = itertools.count()

    def getBackendName(self) -> str:
        return "store"

    def allgather(self, outputs: Any, inputs: Any, options: Any = None) -> dist.Work:
        turn = next(self.turns)
        self.store.set(f"{turn}/{self.rank()}", inputs[0].numpy().tobytes())
        for rank, output in enumerate(outputs[0]):
            output.copy_(torch.frombuffer(bytearray(self.store.get(f"{turn}/{rank}")), dtype=output.dtype))
        return Finished()


def make_batch(rank: int) -> Tensor:
    """Each rank has its own batch size and mean."""
    return torch.randn(2 + rank, 3, 4, 4, generator=torch.Generator().manual_seed(rank)) + rank


def main() -> None:
    dist.Backend.register_backend("store", StoreBackend, devices=["cpu"])
    dist.init_process_group("store")
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ["SYNCBN_TRANSPORT"] = "runtime"  # ranks of one machine would otherwise use shared memory

    ours = SyncBatchNorm(3, scope="global")(make_batch(rank))

    batches = [make_batch(other) for other in range(size)]
    joined = nn.BatchNorm2d(3)(torch.cat(batches)).split([len(batch) for batch in batches])
    print(
        f"rank {rank} differs from batch norm on the joined batch by {(ours - joined[rank]).abs().max():.1e}\n", end=""
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
