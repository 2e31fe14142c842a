"""The backward pass: two sums per channel, their reduce across ranks, and the input gradient.

With n values in the group, s = 1 / sqrt(variance + eps) and c = x - mean:

    grad_input  = weight * s * (dy - sum(dy) / n - c * s**2 * sum(dy * c) / n)      sums over the whole group
    grad_weight = s * sum(dy * c)        grad_bias = sum(dy)                        sums over this rank
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .arrays import Array, Channels, at_least_one, cast, widen
from .moments import Moments, inverse_std, stack_fields


class GradientSums(NamedTuple):
    """Per channel, sum(dy) and sum(dy * (x - mean))."""

    dy: Array
    dy_centred: Array


class GradientFactors(NamedTuple):
    """grad_input = scale * (dy - mean_dy - slope * (x - mean)), per channel."""

    scale: Array
    mean_dy: Array
    slope: Array


def local_gradient_sums(dy: Array, x: Array, mean: Array, *, axis: int = 1, mask: Array | None = None) -> GradientSums:
    """One rank's sums, given the group's `mean`.

    Its share of the bias gradient is `.dy`, and of the weight gradient `.dy_centred / sqrt(variance + eps)`.
    """
    _check_same_shape(dy, x)
    channels = Channels(x, axis, mask)
    dy = channels.keep(widen(dy))
    centred = channels.keep(widen(x) - channels.spread(mean))
    return GradientSums(channels.sum(dy), channels.sum(dy * centred))


def reduce_gradient_sums(parts: GradientSums | Sequence[GradientSums]) -> GradientSums:
    """The group's sums, from one `GradientSums` for each rank or a single one with a leading rank axis."""
    if not isinstance(parts, GradientSums):
        parts = GradientSums(*stack_fields(parts))
    if parts.dy.ndim != 2:
        raise ValueError(
            f"expected sums of shape (ranks, channels), got {tuple(parts.dy.shape)}; pass a list of GradientSums"
        )
    return GradientSums(parts.dy.sum(0), parts.dy_centred.sum(0))


def gradient_factors(sums: GradientSums, count: Array, invstd: Array, scale: Array) -> GradientFactors:
    """The input gradient's coefficients, from the group's sums and `scale` = weight * invstd."""
    share = 1 / at_least_one(count)
    return GradientFactors(scale, share * sums.dy, share * sums.dy_centred * invstd * invstd)


def apply_gradient_factors(dy: Array, x: Array, mean: Array, factors: GradientFactors, channels: Channels) -> Array:
    spread = channels.spread
    centred = channels.keep(widen(x) - spread(mean))
    dx = (channels.keep(widen(dy)) - spread(factors.mean_dy) - centred * spread(factors.slope)) * spread(factors.scale)
    return cast(channels.keep(dx), x.dtype)


def input_gradient(
    dy: Array,
    x: Array,
    moments: Moments,
    sums: GradientSums,
    weight: Array | None = None,
    *,
    eps: float = 1e-5,
    axis: int = 1,
    mask: Array | None = None,
) -> Array:
    """The gradient of this rank's input, from the group's `moments` and the group's `sums`."""
    _check_same_shape(dy, x)
    invstd = inverse_std(moments.variance, eps)
    factors = gradient_factors(sums, moments.count, invstd, invstd if weight is None else invstd * weight)
    return apply_gradient_factors(dy, x, moments.mean, factors, Channels(x, axis, mask))


def _check_same_shape(dy: Array, x: Array) -> None:
    if tuple(dy.shape) != tuple(x.shape):
        raise ValueError(f"dy has shape {tuple(dy.shape)} but x has {tuple(x.shape)}; pass the gradient of the output")
