"""Synchronised batch norm over PyTorch/XLA's collectives, inside the lazy graph."""

from ._runtimes.xla import Xla
from ._torch import layer
from ._torch.api import AdapterLayer, Api
from ._torch.convert.fuse import fuse
from ._torch.convert.model import revert
from ._torch.describe import describe
from ._torch.unsynced import unsynced

__all__ = ["SyncBatchNorm", "allgather", "convert", "describe", "fuse", "merge_running_stats", "revert", "unsynced"]


class SyncBatchNorm(AdapterLayer):
    __doc__ = layer.SyncBatchNorm.__doc__
    _runtime = Xla()


_api = Api(SyncBatchNorm)
allgather = _api.allgather
convert = _api.convert
merge_running_stats = _api.merge_running_stats
