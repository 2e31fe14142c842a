"""Synchronised batch norm over torch.distributed, on any backend and device."""

from typing import TYPE_CHECKING

from ._torch.api import AdapterLayer, names_for

# isort: split
from ._runtimes.torch_distributed import TorchDistributed  # second, as `_torch` says what to do if torch is missing


class SyncBatchNorm(AdapterLayer):
    _runtime = TorchDistributed()


globals().update(names_for(SyncBatchNorm))
if TYPE_CHECKING:
    from ._torch.names import *  # noqa: F403
