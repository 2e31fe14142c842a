"""The Flax NNX module."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from syncbn_core import Moments, normalize, update_running_stats
from syncbn_core.arrays import Array, Channels, check_mask

from .function import batch_norm, check_options
from .peers import find_peers

try:
    from flax import nnx
except ModuleNotFoundError as error:
    if error.name != "flax":
        raise
    raise ImportError(
        "syncbn_adapters.jax.SyncBatchNorm needs Flax; install it with: pip install 'syncbn[jax]'"
    ) from error


class SyncBatchNorm(nnx.BatchNorm):  # type: ignore[misc]
    """`nnx.BatchNorm`, with its arguments and state, but exact under masks, on empty shards and at a large mean.

    As in Flax, `momentum` weights the old value and `var` follows the biased variance. Unlike there, masked positions
    give zero, and a batch that is not finite or has fewer than two values leaves `mean` and `var` alone.
    """

    __module__ = "syncbn_adapters.jax"

    def __init__(self, num_features: int, **options: Any) -> None:
        super().__init__(num_features, **options)
        check_options(self.axis, self.epsilon)
        if not 0 <= self.momentum <= 1:
            raise ValueError(f"momentum={self.momentum!r} is the weight of the old statistics; keep it within 0 to 1")

    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None) -> Array:
        """`mask` is Flax's: boolean, broadcastable to `x`, and True where a value counts."""
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None:
            raise ValueError(
                "use_running_average is not set; call train() or eval(), or pass it to the constructor or the call"
            )
        running = self.mean[...], self.var[...]
        scale, bias = (None if weight is None else weight[...] for weight in (self.scale, self.bias))
        # The running statistics help to choose the dtype, as in Flax, but are not rounded to it.
        x, _, _, scale, bias = self.promote_dtype((x, *running, scale, bias), dtype=self.dtype)
        self._check_input(x)
        axis = self.axis % x.ndim
        step = partial(self._evaluate if use_running_average else self._train, axis)
        if mask is not None:
            mask = _broadcast_mask(mask, x.shape, axis)
        if mask is None or mask.shape[axis] == 1:
            y, updated = step(x, None if mask is None else mask.squeeze(axis), scale, bias, running)
        else:
            y, updated = _for_each_channel(step, axis, x, mask, scale, bias, running)
        if not use_running_average:
            self.mean[...], self.var[...] = updated
        return y

    def _check_input(self, x: Array) -> None:
        Channels(x, self.axis)
        if x.shape[self.axis] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm has num_features={self.num_features}, but its input of shape {x.shape} has "
                f"{x.shape[self.axis]} on axis {self.axis}; check num_features and axis="
            )

    def _evaluate(self, axis: int, x: Array, mask: Any, scale: Any, bias: Any, running: Any) -> tuple[Array, Any]:
        mean, var = running
        return normalize(x, mean, var, scale, bias, eps=self.epsilon, axis=axis, mask=mask), running

    def _train(self, axis: int, x: Array, mask: Any, scale: Any, bias: Any, running: Any) -> tuple[Array, Any]:
        peers = find_peers(self.axis_name, self.axis_index_groups)
        y, moments = batch_norm(x, scale, bias, peers, mask, axis, self.epsilon)
        # The core divides M2 by count - 1; this makes that the biased variance, which Flax tracks.
        biased = Moments(moments.count, moments.mean, moments.variance * (moments.count - 1))
        mean, var = running
        return y, update_running_stats(mean, var, lax.stop_gradient(biased), 1 - self.momentum)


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
    step: Any, axis: int, x: Array, mask: Array, scale: Any, bias: Any, running: Any
) -> tuple[Array, Any]:
    """Run each channel as a layer of width one, since its own mask gives it its own count. It is still one gather."""
    vectors = jax.tree.map(lambda vector: vector[:, None], (scale, bias, running))
    y, updated = jax.vmap(step, (axis, axis, 0, 0, 0), (axis, 0))(jnp.expand_dims(x, axis + 1), mask, *vectors)
    return y.squeeze(axis + 1), jax.tree.map(jnp.ravel, updated)
