"""Batch norm as Gluon defines it, on NumPy copies of MXNet's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from syncbn_core import (
    GradientSums,
    Moments,
    input_gradient,
    local_gradient_sums,
    local_moments,
    normalize,
    update_running_stats,
)
from syncbn_core.arrays import Array, widen
from syncbn_core.moments import inverse_std


def plain(activation: Any) -> Any:
    """A copy in the plain memory layout, as is its gradient. Wrap every activation that enters or leaves a CustomOp.

    Given one in oneDNN's layout, as convolutions make, a CustomOp silently reads wrong values.
    """
    # Unlike arithmetic, this never runs in place, which would keep the layout.
    return activation.as_nd_ndarray().swapaxes(0, 0)


def read(array: Any) -> Array:
    # Outside NumPy shape semantics, as on the engine's threads, MXNet takes a size of zero to mean unknown.
    return array.asnumpy() if array.size else np.empty(array.shape, array.dtype)


def write(array: Any, values: Array, request: str = "write") -> None:
    if request != "null" and array.size:
        array.as_nd_ndarray()[:] = values + read(array) if request == "add" else values


def quiet() -> np.errstate:
    """For arithmetic on a batch that may hold inf or NaN, which shows in the output as in MXNet's own operators."""
    return np.errstate(all="ignore")


class Formula(NamedTuple):
    axis: int
    eps: float
    momentum: float  # the weight of the old value
    fix_gamma: bool

    def check_input(self, layer: object, shape: Sequence[int], dtype: Any, width: int) -> None:
        """`width` is the layer's, or below one if the input is to decide it."""
        shape = tuple(shape)
        if len(shape) < 2 or not -len(shape) <= self.axis < len(shape):
            raise ValueError(
                f"{layer} needs a batch axis and channels on axis {self.axis}, got shape {shape}; "
                "add the batch axis or pass the right axis="
            )
        if width > 0 and shape[self.axis] != width:
            raise ValueError(
                f"{layer} has {width} channels, but its input of shape {shape} has {shape[self.axis]} on axis "
                f"{self.axis}; check in_channels= and axis="
            )
        if np.dtype(dtype).kind != "f":
            raise TypeError(f"{layer} needs float16, float32 or float64 input, got {np.dtype(dtype)}; cast it first")

    def moments(self, x: Array) -> Moments:
        return local_moments(x, axis=self.axis)

    def output(self, x: Array, moments: Moments, gamma: Array, beta: Array) -> Array:
        return normalize(x, moments.mean, moments.variance, self._weight(gamma), beta, eps=self.eps, axis=self.axis)

    def update(self, running_mean: Any, running_var: Any, moments: Moments) -> None:
        # The core divides M2 by count - 1; this makes that the biased variance, which Gluon tracks.
        biased = Moments(moments.count, moments.mean, moments.variance * (moments.count - 1))
        mean, var = update_running_stats(read(running_mean), read(running_var), biased, 1 - self.momentum)
        write(running_mean, mean)
        write(running_var, var)

    def sums(self, dy: Array, x: Array, moments: Moments) -> GradientSums:
        return local_gradient_sums(dy, x, moments.mean, axis=self.axis)

    def gradients(
        self, dy: Array, x: Array, gamma: Array, moments: Moments, local: GradientSums, total: GradientSums
    ) -> tuple[Array, Array, Array]:
        """That of the input, and this shard's share of those of gamma and beta."""
        dx = input_gradient(dy, x, moments, total, self._weight(gamma), eps=self.eps, axis=self.axis)
        dgamma = np.zeros_like(gamma) if self.fix_gamma else local.dy_centred * inverse_std(moments.variance, self.eps)
        return dx, dgamma, local.dy

    def _weight(self, gamma: Array) -> Array | None:
        return None if self.fix_gamma else gamma


def running_moments(running_mean: Any, running_var: Any) -> Moments:
    """Moments with the running mean and variance."""
    return Moments(np.float64(1), widen(read(running_mean)), widen(read(running_var)))


def no_sums(like: GradientSums) -> GradientSums:
    """The group's sums in prediction mode, where the statistics do not depend on the input."""
    return GradientSums(np.zeros_like(like.dy), np.zeros_like(like.dy))
