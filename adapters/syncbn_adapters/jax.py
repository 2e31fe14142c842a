"""Synchronised batch norm for JAX, Flax NNX and Flax Linen. Only the two modules need Flax, and load it when named."""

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
    from ._jax.linen import LinenSyncBatchNorm
    from ._jax.module import SyncBatchNorm

__all__ = ["LinenSyncBatchNorm", "SyncBatchNorm", "axis_index_groups", "sync_batch_norm"]

# Pickles then name the public path.
sync_batch_norm.__module__ = axis_index_groups.__module__ = __name__


def __getattr__(name: str) -> type[SyncBatchNorm | LinenSyncBatchNorm]:
    if name == "SyncBatchNorm":
        from ._jax.module import SyncBatchNorm

        return SyncBatchNorm
    if name == "LinenSyncBatchNorm":
        from ._jax.linen import LinenSyncBatchNorm

        return LinenSyncBatchNorm
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
