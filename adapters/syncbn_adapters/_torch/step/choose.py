"""Which kind of step serves which inputs."""

from __future__ import annotations

import functools
import warnings

import torch

from ... import _native
from ..common.inputs import Inputs
from ..common.layout import is_plain_vector
from .base import Step
from .cuda_check import checked_module
from .cuda_step import CudaStep
from .native import NativeStep
from .passes.aten import AtenPasses

_HAS_EXTENSION = _native.extension is not None


def check_available(choice: str) -> None:
    if choice == "native" and _native.extension is None:
        raise ValueError(f"SYNCBN_KERNELS=native cannot be met: {_native.MISSING} Or unset SYNCBN_KERNELS.")


def compiles_with_extension(choice: str) -> bool:
    """Whether a compiled graph leaves the sums over CPU tensors to `choose_step`."""
    return choice not in ("aten", "portable") and _HAS_EXTENSION


def choose_step(choice: str, inputs: Inputs) -> Step:
    """With the kernel set that SYNCBN_KERNELS asks for, or the next one down that can take these tensors."""
    x = inputs.x
    if choice not in ("aten", "portable") and (x.is_cpu or x.is_cuda) and _are_plain(inputs):
        if x.is_cuda and checked_module(x.get_device()) is not None:
            return CudaStep(inputs, checked_module)
        if x.is_cpu and _native.extension is not None:
            return NativeStep(inputs)
        if x.is_cpu:
            _say_what_is_missing()
    suits_aten = choice != "portable" and (x.is_cpu or x.is_cuda) and inputs.mask is None and x.numel() > 0
    return Step(x.device, x.dtype, AtenPasses() if suits_aten else None)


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
