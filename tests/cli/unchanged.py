"""A script that was written for another library's layer. It checks three steps against the oracle.

usage: unchanged.py torchrun | spawn | fork | horovod | byteps

Each rank leaves a file with the bytes that a network's forward pass held, and its gradients.
"""

import copy
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

from tests.rig.oracle import assert_close, check_step, make_batch, randomise, unequal_batches


def network(norm):
    torch.manual_seed(0)
    blocks = [layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 3, padding=1), randomise(norm(4)), nn.SiLU())]
    return nn.Sequential(*blocks).double()


def check(layer, model, rank, size, group, averaged=False):
    job = SimpleNamespace(rank=rank, everyone=list(range(size)), device="cpu")
    for seed in range(3):
        check_step(job, randomise(layer), unequal_batches(job, seed=seed), group)

    batches = {other: make_batch(other, (2 + other, 4, 16, 16), torch.float64) for other in group}
    joined, alone = torch.cat([batch.x for batch in batches.values()]).requires_grad_(), network(nn.BatchNorm2d)
    alone(joined).backward(torch.cat([batch.dy for batch in batches.values()]))
    x = batches[rank].x.requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        y = model(x)
    y.backward(batches[rank].dy)
    assert_close(x.grad, joined.grad.split([2 + other for other in group])[group.index(rank)], 1e-10)
    for ours, expected in zip(model.parameters(), alone.parameters()) if averaged else ():
        assert_close(ours.grad * size, expected.grad, 1e-10)
    held = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    torch.save({"held": held, "gradients": [parameter.grad for parameter in model.parameters()]}, f"rank{rank}.pt")


def check_untracked_in_eval_mode(norm, rank, group):
    """Horovod's and BytePS's layers pool the batches then, and torch's does not."""
    batches = [make_batch(other, (2 + other, 3, 5), torch.float64) for other in group]
    joined, place = torch.cat([batch.x for batch in batches]).requires_grad_(), group.index(rank)
    expected = nn.functional.batch_norm(joined, None, None, training=True)
    expected.backward(torch.cat([batch.dy for batch in batches]))
    x = batches[place].x.requires_grad_()
    y = copy.deepcopy(norm(3, track_running_stats=False)).double().eval()(x)
    y.backward(batches[place].dy)
    for ours, whole in (y, expected), (x.grad, joined.grad):
        assert_close(ours, whole.split([2 + other for other in group])[place], 1e-10)


def with_torch(rank, layer, rendezvous):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network(nn.BatchNorm2d))
    assert isinstance(layer, nn.SyncBatchNorm) and isinstance(model[1], nn.SyncBatchNorm)
    layer = copy.deepcopy(layer)  # spawned workers share its tensors
    check(layer, nn.parallel.DistributedDataParallel(model), rank, 2, [0, 1], averaged=True)
    check_untracked_in_eval_mode(nn.SyncBatchNorm, rank, [rank])
    dist.barrier()
    dist.destroy_process_group()


def with_horovod():
    import horovod.torch as hvd

    class Mine(hvd.SyncBatchNorm):
        def forward(self, x):
            return hvd.SyncBatchNorm.forward(self, x)

    layer = hvd.SyncBatchNorm(3)
    hvd.init()
    assert isinstance(layer, hvd.SyncBatchNorm)
    check(layer, network(Mine), hvd.rank(), hvd.size(), list(range(hvd.size())))
    for norm in hvd.SyncBatchNorm, Mine:
        check_untracked_in_eval_mode(norm, hvd.rank(), list(range(hvd.size())))
    hvd.barrier()


def with_byteps():
    import byteps.torch as bps

    from tests.runtimes.byteps import gil_cure

    gil_cure.apply()
    bps.init()
    everyone = list(range(bps.size()))
    node = [other for other in everyone if other // bps.local_size() == bps.rank() // bps.local_size()]
    layer = bps.SyncBatchNorm(3)
    assert isinstance(layer, bps.SyncBatchNorm) and node != everyone
    check(layer, network(bps.SyncBatchNorm), bps.rank(), bps.size(), node)
    check_untracked_in_eval_mode(bps.SyncBatchNorm, bps.rank(), node)

    own = torch.tensor([[bps.rank(), 7]])
    handle = bps.allgather_async(own, name="ranks", node_local=True)
    assert bps.poll(handle) and bps.synchronize(handle).tolist() == [[other, 7] for other in node]
    assert bps.synchronize(bps.ops.push_pull_async_inplace(torch.ones(1), average=False, name="sum")) == len(everyone)
    assert bps.allgather(own, node_local=False).tolist() == [[other, 7] for other in everyone]
    own = torch.ones(1, 2, requires_grad=True)
    bps.allgather(own).backward((torch.arange(2.0 * len(everyone)) * (bps.rank() + 1)).view(-1, 2))
    assert own.grad.tolist() == [[(2 * bps.rank() + n) * sum(other + 1 for other in everyone) for n in range(2)]]


if __name__ == "__main__":
    how = sys.argv[1]
    if how == "torchrun":
        with_torch(int(os.environ["RANK"]), nn.SyncBatchNorm(3), "env://")
    elif how in ("spawn", "fork"):
        arguments = nn.SyncBatchNorm(3), Path("store").absolute().as_uri()
        torch.multiprocessing.start_processes(with_torch, arguments, nprocs=2, start_method=how)
    else:
        {"horovod": with_horovod, "byteps": with_byteps}[how]()
