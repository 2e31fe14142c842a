"""Train a small CNN with Horovod, with batch norm synchronised over all ranks.

    horovodrun -np 2 python examples/horovod_train.py

Each rank sees two images a step, too few for statistics of its own.
"""

from __future__ import annotations

import horovod.torch as hvd
import torch
from torch import Tensor, nn

from syncbn_adapters.horovod import convert

STEPS, IMAGES_PER_RANK = 60, 2


def make_batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Noise, a little brighter in class 1."""
    labels = torch.randint(2, (size,), device=device)
    return torch.randn(size, 1, 8, 8, device=device) + labels.view(-1, 1, 1, 1), labels


def main() -> None:
    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.local_rank())
        torch.cuda.set_device(device)
    torch.manual_seed(hvd.rank())

    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    )
    model = convert(model).to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

    for _ in range(STEPS):
        images, labels = make_batch(IMAGES_PER_RANK, device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    if hvd.rank() == 0:
        images, labels = make_batch(500, device)
        accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
        print(f"accuracy {accuracy:.3f} after {STEPS} steps on {hvd.size()} ranks")


if __name__ == "__main__":
    main()
