"""Train a small CNN with BytePS, with batch norm synchronised over all ranks.

    export DMLC_ROLE=worker DMLC_NUM_WORKER=1 DMLC_WORKER_ID=0 NVIDIA_VISIBLE_DEVICES=0,1
    BYTEPS_SYNC_BN_GLOBAL=1 bpslaunch python examples/byteps_train.py

Each rank sees two images a step, too few for statistics of its own. Without the flag, each node pools its own ranks.
"""

from __future__ import annotations

import time

import byteps.torch as bps
import torch
from torch import Tensor, nn

from syncbn_adapters.byteps import convert, merge_running_stats

STEPS, IMAGES_PER_RANK = 60, 2


def release_gil_in_waits() -> None:
    """BytePS waits while it holds the GIL, which its own threads need on current torch. syncbn's waits do not."""
    wait = bps.c_lib.byteps_torch_wait_and_clear

    def poll_then_wait(handle: int) -> None:
        while not bps.poll(handle):
            time.sleep(1e-4)
        wait(handle)

    bps.c_lib.byteps_torch_wait_and_clear = poll_then_wait


def make_batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Noise, a little brighter in class 1."""
    labels = torch.randint(2, (size,), device=device)
    return torch.randn(size, 1, 8, 8, device=device) + labels.view(-1, 1, 1, 1), labels


def main() -> None:
    release_gil_in_waits()
    bps.init()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", bps.local_rank())
        torch.cuda.set_device(device)
    torch.manual_seed(bps.rank())

    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    )
    model = convert(model).to(device)
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = bps.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

    for _ in range(STEPS):
        images, labels = make_batch(IMAGES_PER_RANK, device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    merge_running_stats(model)  # under node scope, each node has kept running statistics of its own
    if bps.rank() == 0:
        images, labels = make_batch(500, device)
        accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
        print(f"accuracy {accuracy:.3f} after {STEPS} steps on {bps.size()} ranks")


if __name__ == "__main__":
    main()
