"""Fine-tunes timm's pretrained ResNet-18 on scikit-learn's digits, with DDP and torch's SyncBatchNorm.

It needs timm and scikit-learn, and downloads 47 MB of weights. torch's own layer refuses to run it on CPU.
"""

import argparse
import os

import timm
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

TEST_IMAGES = 357  # of 1,797
IMAGES_PER_RANK = 8


def digits() -> tuple[Tensor, Tensor]:
    """In one random order, enlarged to 32 px."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images = torch.from_numpy(data.images).float()[order, None] / 8 - 1
    return nn.functional.interpolate(images, 32, mode="bilinear"), torch.from_numpy(data.target)[order]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--output", default="resnet18-digits.pt", help="where to save the state_dict")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=10)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model).to(device)
    replica = DistributedDataParallel(model)

    images, labels = (tensor.to(device) for tensor in digits())
    per_step = size * IMAGES_PER_RANK
    steps = (len(labels) - TEST_IMAGES) // per_step
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=options.epochs * steps)
    for _ in range(options.epochs):
        order = TEST_IMAGES + torch.randperm(len(labels) - TEST_IMAGES)
        for batch in order[: steps * per_step].view(steps, size, IMAGES_PER_RANK)[:, rank]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(replica(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()

    if rank == 0:
        with torch.no_grad():
            predictions = model.eval()(images[:TEST_IMAGES]).argmax(1)
        print(f"accuracy {(predictions == labels[:TEST_IMAGES]).float().mean():.3f}")
        torch.save(model.state_dict(), options.output)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
