"""The choice among the three kernel sets, and the two that torch runs. The native one is in `native_step`."""

from __future__ import annotations

import functools
import warnings

from torch import Tensor

from ... import _native
from .aten import AtenKernels, CudaKernels
from .base import Kernels
from .portable import PortableKernels

_ATEN, _CUDA, _PORTABLE = AtenKernels(), CudaKernels(), PortableKernels()


def check_available(choice: str) -> None:
    if choice == "native" and _native.extension is None:
        raise ValueError(f"SYNCBN_KERNELS=native cannot be met: {_native.MISSING} Or unset SYNCBN_KERNELS.")


def select_kernels(choice: str, x: Tensor, mask: Tensor | None) -> Kernels | None:
    """The set that SYNCBN_KERNELS asks for, or the next one down that can take this input. None is the native set."""
    if mask is not None or choice == "portable":
        return _PORTABLE
    on_cpu = x.is_cpu
    if on_cpu and choice != "aten":
        if _native.extension is not None:
            return None
        _say_what_is_missing()
    if not x.numel():
        return _PORTABLE
    return _ATEN if on_cpu else _CUDA if x.is_cuda else _PORTABLE


@functools.cache
def _say_what_is_missing() -> None:
    warnings.warn(
        f"syncbn uses torch's slower CPU kernels: {_native.MISSING} Set SYNCBN_KERNELS=aten to choose them yourself.",
        stacklevel=2,
    )
