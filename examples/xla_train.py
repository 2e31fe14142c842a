"""Train a small CNN on every XLA replica, with batch norm synchronised over all of them.

    export PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 CPU_NUM_DEVICES=4 XLA_THREAD_POOL_SIZE=8 PJRT_CPU_ASYNC_CLIENT=0
    python examples/xla_train.py

Each replica sees images of one class, so its own statistics would erase what tells the classes apart.
"""

from __future__ import annotations

import copy

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor, nn

from syncbn_adapters.xla import allgather, convert

STEPS = 40


def make_batch(labels: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(len(labels), 1, 4, 4, generator=generator) + 2 * labels.view(-1, 1, 1, 1)


def step_together(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if xr.device_type() != "CPU":
        xm.optimizer_step(optimizer)
        return
    # XLA's CPU device cannot pair the allreduce of replicas that each compile their own graph.
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = allgather(parameter.grad, scope="global").mean(0)
    optimizer.step()


def train(rank: int, initial: nn.Module) -> None:
    device = torch_xla.device()
    model = copy.deepcopy(initial).to(device)  # replicas may be threads, so each needs a copy of its own
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    generator = torch.Generator().manual_seed(rank)
    labels = torch.full((4,), rank % 2)
    for _ in range(STEPS):
        optimizer.zero_grad()
        logits = model(make_batch(labels, generator).to(device))
        nn.functional.cross_entropy(logits, labels.to(device)).backward()
        step_together(model, optimizer)
        torch_xla.sync()

    if rank == 0:  # evaluation needs no other replica
        labels = torch.arange(200) % 2
        with torch.no_grad():
            predicted = model.eval()(make_batch(labels, generator).to(device)).argmax(1).cpu()
        print(f"accuracy on {xr.world_size()} replicas: {(predicted == labels).float().mean():.2f}")


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2))
    torch_xla.launch(train, args=(convert(model, scope="global"),))


if __name__ == "__main__":
    main()
