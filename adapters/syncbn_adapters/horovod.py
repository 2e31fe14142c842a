"""Synchronised batch norm over Horovod, with its Gloo or MPI controller. Elastic jobs work too."""

from ._runtimes.horovod import Horovod
from ._torch.api import AdapterLayer, Api
from ._torch.call.modes import unsynced
from ._torch.convert.fuse import fuse
from ._torch.convert.model import revert
from ._torch.layer import module as layer
from ._torch.tools.describe import describe
from ._torch.tools.masked import masked
from ._torch.tools.uneven import absent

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
    _runtime = Horovod()


_api = Api(SyncBatchNorm)
allgather = _api.allgather
convert = _api.convert
merge_running_stats = _api.merge_running_stats
recalibrate = _api.recalibrate
timings = _api.timings
until_all_done = _api.until_all_done
