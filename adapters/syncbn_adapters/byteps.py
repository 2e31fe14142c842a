"""Synchronised batch norm over released BytePS, with an allgather built on `push_pull`."""

from typing import TYPE_CHECKING

from ._runtimes.byteps import BytePS
from ._torch.api import AdapterLayer, names_for


class SyncBatchNorm(AdapterLayer):
    _runtime = BytePS()


globals().update(names_for(SyncBatchNorm))
if TYPE_CHECKING:
    from ._torch.names import *  # noqa: F403
