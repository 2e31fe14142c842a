"""A script that synchronises no batch norm. It checks three steps of SGD against one process with the whole batch.

usage: plain.py timm | horovod | byteps
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

from tests.cli.unchanged import network
from tests.rig.oracle import assert_close, assert_unchanged, make_batch, snapshot


def sgd(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-4)


def check(model, frozen, channels, rank, size, distribute):
    """`distribute` gives what to call and the optimizer."""
    frozen.eval().requires_grad_(False)
    before, reference = snapshot(frozen), copy.deepcopy(model)
    summary = make_batch(0, (2, channels, 32, 32), torch.float64).x
    if rank == 0:
        print(copy.deepcopy(model)(summary).shape, model(summary).shape)
        model.load_state_dict(reference.state_dict())
    wrapper, optimizer = distribute(model)
    references_optimizer = sgd(reference)
    for seed in range(3):
        inputs = [make_batch(other, (2 + other, channels, 32, 32), torch.float64, seed=seed).x for other in range(size)]
        expected = reference(torch.cat(inputs))
        upstream = make_batch(0, expected.shape, torch.float64, seed=seed).dy
        expected.backward(upstream / size)
        wrapper(inputs[rank]).backward(upstream.split(list(map(len, inputs)))[rank])
        for stepping in optimizer, references_optimizer:
            stepping.step()
            stepping.zero_grad()
    for (name, ours), expected in zip(model.state_dict().items(), reference.state_dict().values()):
        assert_close(ours, expected, 1e-9, name)
    assert_unchanged(frozen, before)
    Path(f"passed.{rank}").touch()


def with_timm():
    import timm
    import torch.distributed as dist

    def distribute(model):
        return nn.parallel.DistributedDataParallel(model), sgd(model)

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = timm.create_model("mobilenetv3_small_050", num_classes=3).double()
    check(model, model.bn1, 3, dist.get_rank(), dist.get_world_size(), distribute)
    dist.barrier()
    dist.destroy_process_group()


def with_optimizer_of(runtime):
    def distribute(model):
        trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        return model, runtime.DistributedOptimizer(sgd(model), named_parameters=trained)

    runtime.init()
    model = network(nn.BatchNorm2d)
    check(model, model[4], 4, runtime.rank(), runtime.size(), distribute)


if __name__ == "__main__":
    if sys.argv[1] == "timm":
        with_timm()
    elif sys.argv[1] == "horovod":
        import horovod.torch as hvd

        with_optimizer_of(hvd)
        hvd.barrier()
    else:
        import byteps.torch as bps

        from tests.runtimes.byteps import gil_cure

        gil_cure.apply()
        with_optimizer_of(bps)
