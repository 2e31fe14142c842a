"""Synchronised batch norm over PyTorch/XLA's collectives, inside the lazy graph."""

from typing import TYPE_CHECKING

from ._runtimes.xla import Xla
from ._torch.api import AdapterLayer, names_for


class SyncBatchNorm(AdapterLayer):
    _runtime = Xla()


globals().update(names_for(SyncBatchNorm))
if TYPE_CHECKING:
    from ._torch.names import *  # noqa: F403
