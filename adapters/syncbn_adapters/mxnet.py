"""Synchronised batch norm for MXNet's Gluon: across the processes of an MPI job, or the contexts of one process."""

try:
    import mxnet  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "mxnet":
        raise
    raise ImportError("syncbn_adapters.mxnet needs MXNet; install it with: pip install 'syncbn[mxnet]'") from error

from ._mxnet.block import SyncBatchNorm
from ._mxnet.cross_device import cross_device_batch_norm

__all__ = ["SyncBatchNorm", "cross_device_batch_norm"]

# Pickles then name the public path.
SyncBatchNorm.__module__ = cross_device_batch_norm.__module__ = __name__
