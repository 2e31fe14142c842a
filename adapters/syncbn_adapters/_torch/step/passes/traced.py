"""The forward passes as a compiler is given them. The backward ones are those of `portable.py`."""

from __future__ import annotations

from typing import Any, final

import torch
from torch import Tensor

from syncbn_core import Moments
from syncbn_core.arrays import Channels, at_least_one, widen

from ...common.inputs import Statistics
from ...common.layout import has_float64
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


def moments_of_sums(count: Tensor | int, centre: Tensor, offsets: Tensor, squares: Tensor) -> Moments:
    offset = offsets / at_least_one(count)
    return Moments(count, centre + offset, (squares - offset * offsets).clamp(min=0))


def normalize(x: Tensor, mask: Tensor | None, statistics: Statistics, bias: Tensor | None) -> Tensor:
    _, mean, _, scale, remainder = statistics
    if x.dtype != torch.float64:
        bias = -remainder * scale if bias is None else bias - remainder * scale
    return PortablePasses().normalize(x, mask, mean, scale, bias)


@final
class KnownMoments(PortablePasses):
    """Stands for the first pass, with the rows that `take_moments` has given."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows.double() if has_float64(rows) else rows

    def moments(self, x: Tensor, mask: Tensor | None) -> Moments:
        return moments_of_sums(x.numel() // x.shape[1] if mask is None else mask.sum(), *self._rows)

    def remainder(self, x: Tensor, mask: Tensor | None, moments: Moments) -> Tensor:
        remainder: Tensor = self._rows[0] - moments.mean + self._rows[1] / at_least_one(moments.count)
        return remainder
