"""Other people's networks, plain and fused: `python -m benchmarks.networks`. It needs timm and torchvision."""

from __future__ import annotations

import functools

import timm
from torchvision.models import mobilenet_v3_small, resnet50

from .cpu import run_work
from .figures import Row, memory_table
from .launch import hardware, on_ranks, under_allocator
from .rows import Work, four_ways

_NETWORKS = {
    "timm's efficientnet_b0": functools.partial(timm.create_model, "efficientnet_b0"),
    "torchvision's mobilenet_v3_small": mobilenet_v3_small,
    "torchvision's resnet50": resnet50,
}


def _measure(title: str) -> Row:
    work = Work(title, functools.partial(four_ways, _NETWORKS[title]))
    return on_ranks(functools.partial(run_work, work, rounds=21, seconds=20))[0]


if __name__ == "__main__":
    with under_allocator("kept") as starter:
        print(hardware(), memory_table(starter.map(_measure, _NETWORKS)), sep="\n\n")
