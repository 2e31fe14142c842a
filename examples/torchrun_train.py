"""DDP training with synchronised batch norm.

torchrun --nproc-per-node 2 examples/torchrun_train.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from syncbn import convert, revert


def make_batch(size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images, of which those labelled 1 are brighter."""
    labels = torch.randint(2, (size,))
    return (torch.randn(size, 3, 8, 8) + labels.view(-1, 1, 1, 1)).to(device), labels.to(device)


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    ).to(device)
    convert(model)
    replica = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        images, labels = make_batch(2, device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(replica(images), labels).backward()
        optimizer.step()

    if dist.get_rank() == 0:
        images, labels = make_batch(500, device)
        predictions = revert(model).eval()(images).argmax(1)
        print(f"accuracy {(predictions == labels).float().mean():.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
