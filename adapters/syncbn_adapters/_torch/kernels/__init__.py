"""The three kernel sets, and the choice among them."""

from __future__ import annotations

import functools
import warnings

from torch import Tensor

from ... import _native
from .aten import AtenKernels, CudaKernels
from .base import Kernels
from .native import NativeKernels
from .portable import PortableKernels

_NATIVE, _ATEN, _CUDA, _PORTABLE = NativeKernels(), AtenKernels(), CudaKernels(), PortableKernels()


def check_available(choice: str) -> None:
    if choice == "native" and _native.extension is None:
        raise ValueError(f"SYNCBN_KERNELS=native cannot be met: {_native.MISSING} Or unset SYNCBN_KERNELS.")


def select_kernels(choice: str, x: Tensor, mask: Tensor | None) -> Kernels:
    """The set that SYNCBN_KERNELS asks for, or the next one down that can take this input."""
    if mask is not None or choice == "portable":
        return _PORTABLE
    on_cpu = x.is_cpu
    if on_cpu and choice != "aten":
        if _native.extension is not None:
            return _NATIVE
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
