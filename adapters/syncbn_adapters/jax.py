"""Synchronised batch norm for JAX and Flax NNX. Only `SyncBatchNorm` needs Flax, and loads it when first named."""

from __future__ import annotations

from typing import TYPE_CHECKING

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "jax":
        raise
    raise ImportError("syncbn_adapters.jax needs JAX; install it with: pip install 'syncbn[jax]'") from error

from ._jax.function import sync_batch_norm
from ._jax.scope import axis_index_groups

if TYPE_CHECKING:
    from ._jax.module import SyncBatchNorm

__all__ = ["SyncBatchNorm", "axis_index_groups", "sync_batch_norm"]

# Pickles then name the public path.
sync_batch_norm.__module__ = axis_index_groups.__module__ = __name__


def __getattr__(name: str) -> type[SyncBatchNorm]:
    if name != "SyncBatchNorm":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._jax.module import SyncBatchNorm

    return SyncBatchNorm
