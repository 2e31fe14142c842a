"""Forked Gloo ranks, for a network namespace of their own. It prints the messages of one exchange on the link."""

import functools
import json
import multiprocessing
import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from benchmarks.launch import on_ranks
from benchmarks.link import bytes_of
from syncbn_adapters._sync import transport as _transport
from syncbn_adapters.torch_distributed import SyncBatchNorm
from syncbn_core import SyncError
from tests.rig.oracle import AT_LARGE_MEAN, assert_unchanged, check_step, make_batch, randomise, snapshot

WIDTH = 4096


def measure(ranks_per_node, barrier):
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ["GROUP_RANK"] = str(rank // ranks_per_node)
    job = SimpleNamespace(rank=rank, everyone=list(range(size)), device="cpu")
    batches = [make_batch(0, (peer % 3, 5, 2), mean=1e4, seed=peer) for peer in job.everyone]
    check_step(job, randomise(SyncBatchNorm(5, scope="global")), batches, tolerance=AT_LARGE_MEAN)

    layers = [SyncBatchNorm(WIDTH, scope="global", name=name) for name in ("head", "neck")]
    x = torch.randn(2, WIDTH, requires_grad=True)
    sent = bytes_of(lambda: layers[0](x).sum().backward(), barrier.wait)

    outputs, is_odd = [layer(x).sum() for layer in layers], rank == size - 1
    before = snapshot(layers[is_odd])
    for direction, step in (("backward", outputs[is_odd].backward), ("forward", lambda: layers[is_odd](x))):
        with pytest.raises(SyncError, match=rf"'head' .* met layer 'neck' \({direction}\) on rank {size - 1}\."):
            step()
    assert_unchanged(layers[is_odd], before)
    check_step(job, randomise(SyncBatchNorm(5, scope="global")), batches, tolerance=AT_LARGE_MEAN)
    yield sent / 2 / (16 * WIDTH)


if __name__ == "__main__":
    nodes, ranks_per_node = map(int, sys.argv[1:])
    _transport.ALLREDUCE_ABOVE = (
        _transport.ALLREDUCE_ABOVE if nodes > 16 else 8
    )  # so that a quick job can count as large
    ranks = nodes * ranks_per_node
    print(json.dumps(on_ranks(functools.partial(measure, ranks_per_node, multiprocessing.Barrier(ranks)), ranks)[0]))
