"""One call of a Flax layer, as a pure function that the NNX and Linen modules share."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from syncbn_core import Moments, normalize, update_running_stats
from syncbn_core.arrays import Array, check_mask

from .function import batch_norm, check_options, usual_promotion
from .peers import Peers

Running = tuple[Array, Array]  # the mean and the biased variance


def check_layer(layer: Any) -> None:
    check_options(layer.axis, layer.epsilon)
    # A scheduled momentum is traced, and has no value to check. Comparing an array under jit would trace it too.
    if not isinstance(layer.momentum, jax.core.Tracer) and not 0 <= np.asarray(layer.momentum) <= 1:
        raise ValueError(f"momentum={layer.momentum!r} is the weight of the old statistics; keep it within 0 to 1")


def with_batch_axis(x: Array, axis: int) -> tuple[Array, int]:
    """Flax takes one example without, as vmap hands it over."""
    return (x[None], -1) if x.ndim == 1 and axis in (0, -1) else (x, axis)


@usual_promotion()
def run_layer(
    x: Array,
    mask: Array | None,
    scale: Array | None,
    bias: Array | None,
    running: Running,
    *,
    peers: Peers | None,
    axis: int,
    momentum: float,
    eps: float,
) -> tuple[Array, Running]:
    """The output and the new running statistics. `peers` is None in evaluation; `mask` broadcasts to `x`."""
    axis %= x.ndim
    step = partial(_evaluate, axis, eps) if peers is None else partial(_train, peers, momentum, axis, eps)
    if mask is None:
        return step(x, None, scale, bias, running)
    mask = _broadcast_mask(mask, x.shape, axis)
    if mask.shape[axis] == 1:
        return step(x, mask.squeeze(axis), scale, bias, running)
    return _for_each_channel(step, axis, x, mask, scale, bias, running)


def _evaluate(
    axis: int, eps: float, x: Array, mask: Any, scale: Any, bias: Any, running: Running
) -> tuple[Array, Running]:
    return normalize(x, *running, scale, bias, eps=eps, axis=axis, mask=mask), running


def _train(
    peers: Peers, momentum: float, axis: int, eps: float, x: Array, mask: Any, scale: Any, bias: Any, running: Running
) -> tuple[Array, Running]:
    y, moments = batch_norm(x, scale, bias, peers, mask, axis, eps)
    # The core divides M2 by count - 1; this makes that the biased variance, which Flax tracks.
    biased = Moments(moments.count, moments.mean, moments.variance * (moments.count - 1))
    mean, var = (vector + jnp.zeros_like(moments.mean, vector.dtype) for vector in running)  # sharded as the channels
    return y, update_running_stats(mean, var, lax.stop_gradient(biased), 1 - momentum)


def _broadcast_mask(mask: Array, shape: tuple[int, ...], axis: int) -> Array:
    """The mask in the input's shape, but still of one channel if that is all it had."""
    check_mask(mask, getattr(mask, "shape", ()))
    padded = (1,) * (len(shape) - mask.ndim) + mask.shape
    if len(padded) > len(shape) or any(size not in (1, wanted) for size, wanted in zip(padded, shape)):
        raise ValueError(
            f"mask of shape {mask.shape} does not broadcast to the input's {shape}; "
            f"if it lacks the feature axis, pass jnp.expand_dims(mask, {axis})"
        )
    return jnp.broadcast_to(mask, (*shape[:axis], padded[axis], *shape[axis + 1 :]))


def _for_each_channel(
    step: Any, axis: int, x: Array, mask: Array, scale: Any, bias: Any, running: Running
) -> tuple[Array, Running]:
    """Run each channel as a layer of width one, since its own mask gives it its own count. It is still one gather."""
    vectors = jax.tree.map(lambda vector: vector[:, None], (scale, bias, running))
    y, updated = jax.vmap(step, (axis, axis, 0, 0, 0), (axis, 0))(jnp.expand_dims(x, axis + 1), mask, *vectors)
    return y.squeeze(axis + 1), jax.tree.map(jnp.ravel, updated)
