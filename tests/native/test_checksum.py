"""No simple edit of a tensor leaves its checksum as it was, in the extension or in torch's operations."""

import random

import pytest
import torch

from syncbn_adapters._torch.common.inputs import Inputs
from syncbn_adapters._torch.fuse.passes import OutputPasses
from syncbn_adapters._torch.step.choose import choose_step

# Edits cancel most readily where the sizes are powers of two, and the values few.
SHAPES = [(2, 3, 8, 8), (2, 4, 16, 16), (4, 64, 4, 4), (3, 5, 7, 1), (2, 2, 64, 64), (256, 2, 1, 1)]
CONTENTS = [torch.clone, torch.relu, torch.sign, torch.round, lambda y: y[:, :, :1, :1].expand_as(y)]


def some_places(draw, y):
    """An even number, evenly spaced in memory."""
    count, step = 2 ** draw.randint(1, 5), 2 ** draw.randint(0, 8)
    return ((draw.randrange(y.numel()) + step * torch.arange(count)) % y.numel()).unique()


def edit(draw, y):
    memory, places = y.as_strided([y.numel()], [1]), some_places(draw, y)
    one, other = draw.sample(range(y.shape[1]), 2)
    factor, axis = draw.choice([-1, 0, 2, 0.5, 1.5, -2]), draw.randrange(4)
    draw.choice(
        [
            y.neg_,
            lambda: y.mul_(factor),
            lambda: y[:, one].mul_(factor),
            lambda: (y[:, one].mul_(2), y[:, other].div_(2)),
            lambda: (y[:, one].add_(1), y[:, other].sub_(1)),
            lambda: y.index_copy_(1, torch.tensor([one, other]), y[:, [other, one]]),
            lambda: y.copy_(y.flip(axis)),
            lambda: y.copy_(y.roll(1, axis)),
            lambda: y[:2, :2].copy_(y[:2, :2].flip(0, 1)),
            lambda: y[:2, :2, 0, 0].add_(torch.tensor([[1, -1], [-1, 1]])),  # every row's and column's sum stays
            lambda: memory.index_copy_(0, places, memory[places] * factor),
            lambda: memory.index_copy_(0, places, memory[places.flip(0)]),
        ]
    )()


def check(kernels, dtype, device="cpu"):
    draw, generator, edited = random.Random(0), torch.Generator().manual_seed(0), 0
    for _ in range(40):
        layout = draw.choice([torch.contiguous_format, torch.channels_last])
        values = draw.choice(CONTENTS)(torch.randn(draw.choice(SHAPES), generator=generator))
        y = values.to(dtype).contiguous(memory_format=layout)
        step = choose_step(kernels, Inputs(y.to(device), None, None, None, None, None))
        checksum = OutputPasses.of(step, y.to(device).device).checksum
        before = torch.as_tensor(checksum(y.to(device)))
        assert torch.equal(torch.as_tensor(checksum(y.to(device, copy=True))), before)
        for _ in range(30):
            edit(draw, changed := y.clone())
            if not torch.equal(changed, y):
                edited += 1
                assert not torch.equal(torch.as_tensor(checksum(changed.to(device))), before)
    assert edited > 900


every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)


@every_dtype
def test_in_the_extension(instruction_set, dtype):
    check("native", dtype)


@every_dtype
def test_in_torchs_operations(dtype):
    check("aten", dtype)
