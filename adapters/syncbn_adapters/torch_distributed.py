"""Synchronised batch norm over torch.distributed, on any backend and device."""

from ._torch import layer
from ._torch.api import AdapterLayer, Api
from ._torch.convert.fuse import fuse
from ._torch.convert.model import revert
from ._torch.describe import describe
from ._torch.masked import masked
from ._torch.uneven import absent
from ._torch.unsynced import unsynced

# isort: split
from ._runtimes.torch_distributed import TorchDistributed  # second, as `_torch` says what to do if torch is missing

__all__ = [
    "SyncBatchNorm",
    "absent",
    "allgather",
    "convert",
    "describe",
    "fuse",
    "masked",
    "merge_running_stats",
    "recalibrate",
    "revert",
    "timings",
    "unsynced",
    "until_all_done",
]


class SyncBatchNorm(AdapterLayer):
    __doc__ = layer.SyncBatchNorm.__doc__
    _runtime = TorchDistributed()


_api = Api(SyncBatchNorm)
allgather = _api.allgather
convert = _api.convert
merge_running_stats = _api.merge_running_stats
recalibrate = _api.recalibrate
timings = _api.timings
until_all_done = _api.until_all_done
