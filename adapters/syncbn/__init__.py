"""Synchronised batch norm for torch, on whichever runtime the script initialises.

It has every torch adapter's names, and `patch`. torch is imported when one of the former is first used.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from syncbn_adapters import __version__ as __version__
from syncbn_adapters._patch import patch as patch
from syncbn_adapters._patch import unpatch as unpatch

from ._hidden import hidden_extension as _hidden_extension
from ._hidden import refuse_apex_without_its_extension as _refuse_apex

_refuse_apex(sys._getframe())

if TYPE_CHECKING:
    from syncbn_adapters._torch.names import *  # noqa: F403

    from ._adapter import SyncBatchNorm as SyncBatchNorm
else:

    def __getattr__(name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            names = importlib.import_module("syncbn._adapter").NAMES
            globals().update(names, __all__=sorted([*names["__all__"], "patch", "unpatch"]))
        if name not in globals() and not name.startswith("_") and hasattr(_hidden_extension(), name):
            globals()[name] = getattr(_hidden_extension(), name)
        if name not in globals():
            raise AttributeError(f"module 'syncbn' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
