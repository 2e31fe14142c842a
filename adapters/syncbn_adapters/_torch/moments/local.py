"""The two passes over this rank's tensor, in ordinary operations.

With n values in the group, and G the upstream gradients summed over its ranks:

    dx = (G_mean + 2 * G_variance * (x - mean)) / n
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from syncbn_core.arrays import at_least_one, widen

from ..step.passes.traced import sums_about_the_mean


class Axes:
    """As the core's `Channels`, where the channels are all axes but `dims`, flattened."""

    def __init__(self, x: Tensor, dims: Sequence[int], mask: Tensor | None) -> None:
        self._dims, self._mask, self._sizes = list(dims), mask, x.shape
        self._spread = [1 if axis in self._dims else size for axis, size in enumerate(x.shape)]
        self.remaining = [size for axis, size in enumerate(x.shape) if axis not in self._dims]

    def count(self, like: Tensor) -> Tensor:
        if self._mask is None:
            return torch.full_like(like, math.prod([self._sizes[axis] for axis in self._dims]))
        mask = self._mask.reshape([1] * (len(self._sizes) - self._mask.dim()) + list(self._mask.shape))
        mask = mask.expand([size if axis in self._dims else -1 for axis, size in enumerate(self._sizes)])
        return mask.sum(self._dims, keepdim=True).expand(self._spread).reshape(-1).to(like.dtype)

    def spread(self, vector: Tensor) -> Tensor:
        return vector.reshape(self._spread)

    def keep(self, values: Tensor) -> Tensor:
        return values if self._mask is None else torch.where(self._mask, values, 0)

    def sum(self, values: Tensor) -> Tensor:
        return values.sum(self._dims).reshape(-1)


def take_sums(x: Tensor, axes: Axes) -> Tensor:
    """Four rows: the counts, and those of `sums_about_the_mean`."""
    rows = sums_about_the_mean(x, axes)
    return torch.cat([axes.count(rows[0])[None], rows])


def input_gradient(x: Tensor, axes: Axes, mean: Tensor, count: Tensor, upstream: Tensor) -> Tensor:
    """`upstream` has the group's two sums as rows."""
    shift, slope = (upstream / at_least_one(count)).unbind()
    centred = axes.keep(widen(x) - axes.spread(mean))
    return axes.keep(centred * axes.spread(2 * slope) + axes.spread(shift)).to(x.dtype)
