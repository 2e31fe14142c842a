"""Train a small CNN over MPI, which syncbn knows nothing of: a plugin gives it a rank, a size and an allgather.

    mpiexec -n 2 python -m mpi4py examples/mpi_train.py

`-m mpi4py` ends all ranks when one raises.
"""

from __future__ import annotations

import numpy as np
import torch
from mpi4py import MPI
from numpy.typing import NDArray
from torch import Tensor, nn

from syncbn_adapters.plugin import Job, adapter

STEPS, IMAGES_PER_RANK = 60, 2

# The plugin, from here...
comm = MPI.COMM_WORLD.Dup()  # its own communicator, so that its messages never meet the gradients'


def allgather(vector: NDArray[np.uint8]) -> NDArray[np.uint8]:
    rows = np.empty((comm.size, len(vector)), vector.dtype)
    comm.Allgather(vector, rows)
    return rows


job = Job(comm.rank, comm.size, allgather)
syncbn = adapter("mpi", lambda: job)
# ...to here.


def make_batch(size: int) -> tuple[Tensor, Tensor]:
    """Noise, a little brighter in class 1."""
    labels = torch.randint(2, (size,))
    return torch.randn(size, 1, 8, 8) + labels.view(-1, 1, 1, 1), labels


def average_gradients(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.grad is not None:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, parameter.grad.numpy())
            parameter.grad /= job.size


def main() -> None:
    torch.manual_seed(0)  # the same weights on every rank
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    )
    model = syncbn.convert(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    torch.manual_seed(1 + job.rank)
    for _ in range(STEPS):
        images, labels = make_batch(IMAGES_PER_RANK)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        average_gradients(model)
        optimizer.step()

    if job.rank == 0:
        images, labels = make_batch(500)
        accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
        print(f"accuracy {accuracy:.3f} after {STEPS} steps on {job.size} ranks")


if __name__ == "__main__":
    main()
