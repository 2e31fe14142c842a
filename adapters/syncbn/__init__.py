"""Synchronised batch norm for torch, on whichever runtime the script initialises.

It has every torch adapter's names, and `patch`. torch is imported when one of the former is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from syncbn_adapters import __version__ as __version__
from syncbn_adapters._patch import patch as patch
from syncbn_adapters._patch import unpatch as unpatch

if TYPE_CHECKING:
    from syncbn_adapters._torch.names import *  # noqa: F403

    from ._adapter import SyncBatchNorm as SyncBatchNorm
else:

    def __getattr__(name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            names = importlib.import_module("syncbn._adapter").NAMES
            globals().update(names, __all__=sorted([*names["__all__"], "patch", "unpatch"]))
        if name not in globals():
            raise AttributeError(f"module 'syncbn' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
