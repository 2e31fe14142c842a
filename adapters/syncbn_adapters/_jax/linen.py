"""The Flax Linen module."""

from __future__ import annotations

import jax.numpy as jnp

from syncbn_core.arrays import Array, Channels

from .peers import Peers, find_peers
from .step import check_layer, run_layer, with_batch_axis

try:
    from flax import linen
except ModuleNotFoundError as error:
    if error.name != "flax":
        raise
    raise ImportError(
        "syncbn_adapters.jax.LinenSyncBatchNorm needs Flax; install it with: pip install 'syncbn[jax]'"
    ) from error


class LinenSyncBatchNorm(linen.BatchNorm):  # type: ignore[misc]
    """`linen.BatchNorm`, with its arguments and variables, but exact under masks, on empty shards and at a large mean.

    As in Flax, `momentum` weights the old value and `var` follows the biased variance. Unlike there, masked positions
    give zero, and a batch that is not finite or has fewer than two values leaves `mean` and `var` alone.
    """

    __module__ = "syncbn_adapters.jax"

    def __post_init__(self) -> None:
        check_layer(self)
        super().__post_init__()

    @linen.compact  # type: ignore[untyped-decorator]
    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None) -> Array:
        """`mask` is Flax's: broadcastable to `x`, and True or not zero where a value counts."""
        evaluating = linen.merge_param("use_running_average", self.use_running_average, use_running_average)
        batch, axis = with_batch_axis(x, self.axis)
        Channels(batch, axis)
        shape = (batch.shape[axis],)

        stored_dtype = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, stored_dtype)
        var = self.variable("batch_stats", "var", jnp.ones, shape, stored_dtype)
        running = mean.value, var.value
        if any(vector.shape != shape for vector in running):
            raise ValueError(
                f"the batch_stats of layer {'/'.join(self.path)!r} have shapes {running[0].shape} and "
                f"{running[1].shape}, but its input of shape {x.shape} has {shape[0]} channels on axis {self.axis}; "
                "check axis=, and that the variables are this model's and have no leading axis of devices"
            )
        scale = self.param("scale", self.scale_init, shape, self.param_dtype) if self.use_scale else None
        bias = self.param("bias", self.bias_init, shape, self.param_dtype) if self.use_bias else None

        initializing = self.is_initializing()  # which must work where the axis is not bound
        peers = None
        if not evaluating:
            peers = Peers() if initializing else find_peers(self.axis_name, self.axis_index_groups)
        # As in Flax, a narrow dtype rounds the output and not the input.
        dtype = linen.dtypes.canonicalize_dtype(x, scale, bias, dtype=self.dtype)
        batch = jnp.asarray(batch, jnp.result_type(x, dtype))
        mask = None if mask is None else jnp.asarray(mask, bool)
        y, updated = run_layer(
            batch, mask, scale, bias, running, peers=peers, axis=axis, momentum=self.momentum, eps=self.epsilon
        )
        if not evaluating and not initializing:
            mean.value, var.value = updated
        return y.reshape(x.shape).astype(dtype)


# Linen names a layer's variables after its class, so checkpoints open both ways only if this one is BatchNorm_0 too.
# Pickles go by __qualname__, which stays.
LinenSyncBatchNorm.__name__ = linen.BatchNorm.__name__
