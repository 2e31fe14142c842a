"""Synchronised batch norm over Horovod, with its Gloo or MPI controller. Elastic jobs work too."""

from typing import TYPE_CHECKING

from ._runtimes.horovod import Horovod
from ._torch.api import AdapterLayer, names_for


class SyncBatchNorm(AdapterLayer):
    _runtime = Horovod()


globals().update(names_for(SyncBatchNorm))
if TYPE_CHECKING:
    from ._torch.names import *  # noqa: F403
