"""A rank of an elastic job that loses a rank in mid-step, and is later reset with the same ranks."""

import copy
import json
import os
import signal
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import nn

from syncbn_adapters.horovod import convert
from tests.rig.oracle import assert_close, make_batch

STEPS, KILL_AT, RESET_AT = 9, 3, 6


def batch(rank, step):
    return make_batch(rank, (2 + (rank + step) % 3, 3), torch.float64, seed=step).x


def take_step(model, optimizer, x, scale):
    optimizer.zero_grad()
    ((model(x) - 1).square().sum() * scale).backward()
    optimizer.step()


def main():
    hvd.init()
    torch.manual_seed(0)
    single = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
    model = convert(copy.deepcopy(single), process_group=hvd.global_process_set)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01), model.named_parameters())
    state = hvd.elastic.TorchState(model, optimizer, sizes=[])
    errors, groups = [], []

    def between_the_layers(*_):
        if len(state.sizes) == KILL_AT and os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1":
            os.kill(os.getpid(), signal.SIGKILL)
        if len(state.sizes) == RESET_AT and hvd.rank() == 0 and len(errors) == 1:
            raise hvd.HorovodInternalError("only on rank 0, while its peer waits in the second layer")

    model[2].register_forward_hook(between_the_layers)

    @hvd.elastic.run
    def train(state):
        groups.append(model[1]._syncbn.group(torch.device("cpu")))
        for step in range(len(state.sizes), STEPS):
            try:
                take_step(model, optimizer, batch(hvd.rank(), step), hvd.size())
            except hvd.HorovodInternalError as error:
                errors.append(str(error))
                raise
            state.sizes = [*state.sizes, hvd.size()]
            state.commit()

    train(state)

    single_optimizer = torch.optim.SGD(single.parameters(), lr=0.01)
    for step, size in enumerate(state.sizes):
        take_step(single, single_optimizer, torch.cat([batch(rank, step) for rank in range(size)]), 1)
    for name, expected in single.state_dict().items():
        assert_close(model.state_dict()[name], expected, 1e-10, name)
    report = {
        "sizes": state.sizes,
        "errors": errors,
        "transports": [group.transport and group.transport.name for group in groups],
        "set-ups": len(set(groups)),
    }
    Path(f"report.{hvd.rank()}").write_text(json.dumps(report))
    hvd.barrier()  # the launcher ends the job when its first rank exits


if __name__ == "__main__":
    main()
