"""Synchronised batch norm over released BytePS, with an allgather built on `push_pull`."""

from ._runtimes.byteps import BytePS
from ._torch import layer
from ._torch.api import AdapterLayer, Api
from ._torch.convert.fuse import fuse
from ._torch.convert.model import revert
from ._torch.describe import describe
from ._torch.unsynced import unsynced

__all__ = ["SyncBatchNorm", "allgather", "convert", "describe", "fuse", "merge_running_stats", "revert", "unsynced"]


class SyncBatchNorm(AdapterLayer):
    __doc__ = layer.SyncBatchNorm.__doc__
    _runtime = BytePS()


_api = Api(SyncBatchNorm)
allgather = _api.allgather
convert = _api.convert
merge_running_stats = _api.merge_running_stats
