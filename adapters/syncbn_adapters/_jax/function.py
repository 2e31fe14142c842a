"""Batch norm over a named axis, and its derivative."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syncbn_core import (
    GradientSums,
    Moments,
    input_gradient,
    local_gradient_sums,
    local_moments,
    merge_moments,
    normalize,
    reduce_gradient_sums,
)
from syncbn_core.arrays import Array, Channels, at_least_one, widen
from syncbn_core.moments import inverse_std, local_remainder, merge_remainders

from .peers import Groups, Peers, find_peers, vary_like


def sync_batch_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    axis_name: Hashable | None,
    axis_index_groups: Groups | None = None,
    mask: Array | None = None,
    axis: int = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array]:
    """Normalise `x` with the statistics of all its shards along `axis_name`, and return (y, mean, var).

        y = (x - mean) / sqrt(var + eps) * scale + bias

    `axis` holds the channels. `scale` and `bias` have one value for each, or are None. `axis_name` is an axis of
    `shard_map`, `pmap` or `vmap`, a tuple of them, or None for `x` alone; `axis_index_groups` divides it into groups.
    `mask` has the shape of `x` without `axis` and is True where a value counts; elsewhere `y` is zero.

    `y` has the dtype of `x`. `mean` and `var`, the biased variance, are float32 or better.
    """
    y, moments = batch_norm(x, scale, bias, find_peers(axis_name, axis_index_groups), mask, axis, eps)
    return y, moments.mean, moments.variance


def batch_norm(
    x: Array, scale: Array | None, bias: Array | None, peers: Peers, mask: Array | None, axis: int, eps: float
) -> tuple[Array, Moments]:
    x, scale, bias, mask = _check_arguments(x, scale, bias, mask, axis, eps)
    y, moments, _ = _differentiable(peers, axis, float(eps), x, scale, bias, mask)
    return y, moments


@contextmanager
def usual_promotion() -> Iterator[None]:
    """The core mixes ranks and dtypes as NumPy does, however strict the user is with their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@usual_promotion()
def _forward(
    peers: Peers, axis: int, eps: float, x: Array, scale: Array | None, bias: Array | None, mask: Array | None
) -> tuple[Array, Moments, Array]:
    """The output, the group's moments, and what rounding has cost their mean."""
    local = local_moments(x, axis=axis, mask=mask)
    # No channel is singled out for the count, since the channels may be sharded.
    vectors = [local.count + jnp.zeros_like(local.mean), local.mean, local.m2]
    counts, means, m2s, remainders = peers.allgather([*vectors, local_remainder(x, local, axis=axis, mask=mask)])
    parts = Moments(counts.max(1), means, m2s)
    moments = merge_moments(parts)
    y = normalize(x, moments.mean, moments.variance, scale, bias, eps=eps, axis=axis, mask=mask)
    return y, moments, merge_remainders(parts, remainders, moments)


@usual_promotion()
def _forward_with_tangent(
    peers: Peers, axis: int, eps: float, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[tuple[Array, Moments, Array], tuple[Array, Moments, Array]]:
    """The Jacobian of batch norm in its input is symmetric, so the core's backward pass also carries a tangent forward.

    JAX transposes it for reverse mode, and sums the gradient of a replicated weight where it must. One rule thus serves
    both modes and every order, which a custom_vjp would not.
    """
    x, scale, _, mask = primals
    y, moments, remainder = _differentiable(peers, axis, eps, *primals)
    dx, dscale, dbias, _ = tangents
    # The checkpoints make backward keep the input, rather than widened and centred copies of it.
    local = jax.checkpoint(partial(local_gradient_sums, axis=axis))(dx, x, moments.mean, mask=mask)
    sums = reduce_gradient_sums(GradientSums(*peers.allgather(local)))
    # Cast together, since each cast of a replicated value becomes a collective in reverse mode.
    varying_sums = GradientSums(*vary_like(local.dy, jnp.stack(sums)))
    tangent = jax.checkpoint(partial(_output_tangent, axis, eps))
    dy = tangent(x, scale, mask, moments, remainder, varying_sums, dx, dscale, dbias)
    dmoments = Moments(jnp.zeros_like(moments.count), sums.dy / at_least_one(moments.count), 2 * sums.dy_centred)
    return (y, moments, remainder), (dy, dmoments, jnp.zeros_like(remainder))


def _output_tangent(
    axis: int,
    eps: float,
    x: Array,
    scale: Array | None,
    mask: Array | None,
    moments: Moments,
    remainder: Array,
    sums: GradientSums,
    dx: Array,
    dscale: Array | None,
    dbias: Array | None,
) -> Array:
    wide = widen(x)
    dy = input_gradient(dx, wide, moments, sums, scale, eps=eps, axis=axis, mask=mask)
    if dscale is not None:
        slip = remainder * inverse_std(moments.variance, eps) * dscale
        dy += normalize(wide, moments.mean, moments.variance, dscale, -slip, eps=eps, axis=axis, mask=mask)
    if dbias is not None:
        channels = Channels(x, axis, mask)
        dy += channels.keep(channels.spread(widen(dbias)))
    return dy.astype(x.dtype)


_differentiable = jax.custom_jvp(_forward, nondiff_argnums=(0, 1, 2))
_differentiable.defjvp(_forward_with_tangent)


def _check_arguments(x: Any, scale: Any, bias: Any, mask: Any, axis: Any, eps: Any) -> tuple[Array, ...]:
    check_options(axis, eps)
    x = _floating("x", x)
    mask = jnp.asarray(mask) if isinstance(mask, np.ndarray) else mask
    Channels(x, axis, mask)
    vectors = []
    for name, vector in (("scale", scale), ("bias", bias)):
        if vector is not None:
            vector = _floating(name, vector)
            if vector.shape != (x.shape[axis],):
                raise ValueError(
                    f"{name} has shape {vector.shape}, but x of shape {x.shape} has {x.shape[axis]} channels on axis "
                    f"{axis}; give it one value for each channel, or pass the right axis="
                )
        vectors.append(vector)
    return (x, *vectors, mask)


def check_options(axis: object, eps: object) -> None:
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis={axis!r} is not an int; pass the one axis that holds the channels, static under jit")
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real):
        raise TypeError(f"epsilon must be a Python number, static under jit, got {eps!r}")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"epsilon must be finite and not negative, got {eps!r}; the usual value is 1e-5")


def _floating(name: str, array: Any) -> Array:
    if not hasattr(array, "dtype"):
        raise TypeError(f"{name} must be an array, got {type(array).__name__}; wrap it in jax.numpy.asarray()")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must be a real floating-point array, got {array.dtype}; cast it to float32 first")
    return jnp.asarray(array)
