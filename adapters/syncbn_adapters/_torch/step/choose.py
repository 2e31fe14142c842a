"""What is worked out once for each kind of call: its checks, its step and its group."""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor

from syncbn_core.collective import World

from ... import _native
from ..._sync.group import Group
from ..common.inputs import Running
from ..common.layout import is_plain_vector
from .base import Step
from .cuda.moments import MomentsKernel
from .cuda.nvrtc import launcher
from .native import NativeStep
from .passes.aten import AtenPasses
from .passes.cuda import CudaPasses
from .passes.portable import PortablePasses
from .reducers.cuda import CudaReducer
from .reducers.device import DeviceReducer
from .reducers.host import HostReducer
from .tensor import TensorStep


class Plan:
    __slots__ = ("group", "on_host", "step", "world")

    def __init__(self, step: Step, world: World | None, on_host: bool) -> None:
        self.on_host = on_host
        self.step = step
        self.world = world
        self.group: Group | None = None  # until a call synchronises, since finding it may take every rank


def check_available(choice: str) -> None:
    if choice == "native" and _native.extension is None:
        raise ValueError(f"SYNCBN_KERNELS=native cannot be met: {_native.MISSING} Or unset SYNCBN_KERNELS.")


def choose_step(
    choice: str, x: Tensor, masked: bool, weight: Tensor | None, bias: Tensor | None, running: Running | None
) -> Step:
    """With the kernel set that SYNCBN_KERNELS asks for, or the next one down that can take these tensors."""
    suits_torchs_kernels = choice != "portable" and not masked and x.numel() > 0
    suits_our_kernels = choice != "portable" and _are_plain(x, weight, bias, running)
    if x.is_cpu:
        if suits_our_kernels and choice != "aten":
            if _native.extension is not None:
                return NativeStep(x, weight, bias, running)
            _say_what_is_missing()
        return TensorStep(AtenPasses() if suits_torchs_kernels else PortablePasses(), HostReducer(x.dtype))
    if not x.is_cuda or choice == "portable":
        return TensorStep(PortablePasses(), DeviceReducer(x.dtype))
    launch = launcher(x.get_device())
    kernel = MomentsKernel(x, launch) if launch and suits_torchs_kernels and MomentsKernel.takes(x) else None
    return TensorStep(
        CudaPasses(x, kernel) if suits_torchs_kernels else PortablePasses(),
        CudaReducer(x, launch, kernel) if launch and suits_our_kernels else DeviceReducer(x.dtype),
    )


def _are_plain(x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running | None) -> bool:
    mean, var, counter, _ = running or (None, None, None, None)
    if counter is not None and (counter.dtype, counter.device, counter.numel()) != (torch.int64, x.device, 1):
        return False
    return all(vector is None or is_plain_vector(vector) for vector in (weight, bias, mean, var))


@functools.cache
def _say_what_is_missing() -> None:
    warnings.warn(
        f"syncbn uses torch's slower CPU kernels: {_native.MISSING} Set SYNCBN_KERNELS=aten to choose them yourself.",
        stacklevel=2,
    )
