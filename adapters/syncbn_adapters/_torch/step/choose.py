"""Which kind of step serves which inputs."""

from __future__ import annotations

import functools
import warnings

import torch

from ... import _native
from ..common.inputs import Inputs
from ..common.layout import is_plain_vector
from .base import Step
from .cuda.moments import MomentsKernel
from .cuda.nvrtc import launcher
from .cuda_check import kernels_are_right
from .native import NativeStep
from .passes.aten import AtenPasses
from .passes.cuda import CudaPasses
from .passes.portable import PortablePasses
from .reducers.cuda import CudaReducer
from .reducers.device import DeviceReducer
from .reducers.host import HostReducer
from .tensor import TensorStep

_HAS_EXTENSION = _native.extension is not None


def check_available(choice: str) -> None:
    if choice == "native" and _native.extension is None:
        raise ValueError(f"SYNCBN_KERNELS=native cannot be met: {_native.MISSING} Or unset SYNCBN_KERNELS.")


def compiles_with_extension(choice: str) -> bool:
    """Whether a compiled graph leaves the sums over CPU tensors to `choose_step`. If not, that gives a `TensorStep`."""
    return choice not in ("aten", "portable") and _HAS_EXTENSION


def choose_step(choice: str, inputs: Inputs) -> Step:
    """With the kernel set that SYNCBN_KERNELS asks for, or the next one down that can take these tensors."""
    x = inputs.x
    suits_torchs_kernels = choice != "portable" and inputs.mask is None and x.numel() > 0
    suits_our_kernels = choice != "portable" and _are_plain(inputs)
    if x.is_cpu:
        if suits_our_kernels and choice != "aten":
            if _native.extension is not None:
                return NativeStep(inputs)
            _say_what_is_missing()
        return TensorStep(AtenPasses() if suits_torchs_kernels else PortablePasses(), HostReducer(x.dtype))
    if not x.is_cuda or choice == "portable" or not kernels_are_right(x.get_device()):
        return TensorStep(PortablePasses(), DeviceReducer(x.dtype))
    launch = launcher(x.get_device())
    kernel = MomentsKernel(x, launch) if launch and suits_torchs_kernels and MomentsKernel.takes(x) else None
    return TensorStep(
        CudaPasses(x, kernel) if suits_torchs_kernels else PortablePasses(),
        CudaReducer(x, launch) if launch and suits_our_kernels else DeviceReducer(x.dtype),
    )


def _are_plain(inputs: Inputs) -> bool:
    x, weight, bias = inputs[:3]
    mean, var, counter, _ = inputs.running or (None, None, None, None)
    if counter is not None and (counter.dtype, counter.device, counter.numel()) != (torch.int64, x.device, 1):
        return False
    return all(vector is None or is_plain_vector(vector) for vector in (weight, bias, mean, var))


@functools.cache
def _say_what_is_missing() -> None:
    warnings.warn(
        f"syncbn uses torch's slower CPU kernels: {_native.MISSING} Set SYNCBN_KERNELS=aten to choose them yourself.",
        stacklevel=2,
    )
