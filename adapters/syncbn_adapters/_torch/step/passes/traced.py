"""The forward passes as a compiler is given them. The backward ones are those of `portable.py`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from syncbn_core.arrays import Channels, at_least_one, widen

from ...common.inputs import Statistics
from .portable import PortablePasses


def take_moments(x: Tensor, mask: Tensor | None) -> Tensor:
    return sums_about_the_mean(x, Channels(x, 1, mask))


def sums_about_the_mean(x: Tensor, channels: Any) -> Tensor:
    """Three rows: a rough mean, and the sums of d and d**2 for d = x - that mean. The last two take one pass."""
    x = channels.keep(widen(x))
    total = channels.sum(x)
    centre = total / at_least_one(channels.count(total))
    offsets = channels.keep(x - channels.spread(centre))
    return torch.stack([centre, channels.sum(offsets), channels.sum(offsets * offsets)])


def normalize(x: Tensor, mask: Tensor | None, statistics: Statistics, bias: Tensor | None) -> Tensor:
    _, mean, _, scale, remainder = statistics
    if x.dtype != torch.float64:
        bias = -remainder * scale if bias is None else bias - remainder * scale
    return PortablePasses().normalize(x, mask, mean, scale, bias)
