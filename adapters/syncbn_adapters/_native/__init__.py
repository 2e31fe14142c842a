"""The optional C extension: CPU kernels and the shared-memory exchange. `_extension.pyi` describes its functions.

module.c            the functions that Python sees
arguments.c         reads and checks what they share
channel_calls.c     the per-channel work, around the maths that the build traces from syncbn_core
kernel_calls.c      the passes' arguments, checked
passes.c            the four passes over the activations, cut into parts and tiles
threads.c           runs the parts
pages.c             gets the pages of a fresh output in bulk
loops.h             the loops over one tile, compiled for every dtype (dtypes.h) and instruction set (isa_*.c)
exchange.c          the shared-memory protocol
exchange_calls.c    its Python side
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["MISSING", "extension"]

MISSING = ""
"""Why `extension` is None, and the remedy. Empty when the extension is present."""

if TYPE_CHECKING:
    from . import _extension as extension
else:
    try:
        extension = importlib.import_module("._extension", __name__)
    except ImportError as error:
        extension = None
        MISSING = (
            f"syncbn's C extension is not available ({error}). Install gcc or clang and Python's headers, "
            "then reinstall syncbn with pip's --force-reinstall --no-deps --no-cache-dir."
        )
