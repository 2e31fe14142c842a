"""The Flax NNX module."""

from __future__ import annotations

from typing import Any

from syncbn_core.arrays import Array, Channels

from .peers import find_peers
from .step import check_layer, run_layer, with_batch_axis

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
        check_layer(self)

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
        batch, axis = with_batch_axis(x, self.axis)
        self._check_input(batch, axis)
        peers = None if use_running_average else find_peers(self.axis_name, self.axis_index_groups)
        y, updated = run_layer(
            batch, mask, scale, bias, running, peers=peers, axis=axis, momentum=self.momentum, eps=self.epsilon
        )
        if not use_running_average:
            self.mean[...], self.var[...] = updated
        return y.reshape(x.shape)

    def _check_input(self, x: Array, axis: int) -> None:
        Channels(x, axis)
        if x.shape[axis] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm has num_features={self.num_features}, but its input of shape {x.shape} has "
                f"{x.shape[axis]} on axis {axis}; check num_features and axis="
            )
