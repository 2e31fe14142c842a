"""The two dense layouts that the fast kernels know: channels first and channels last, for any number of axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import extension
from .compat import is_lazy_zero
from .inputs import Inputs

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}  # as our kernels know them

Sizes = tuple[int, int, int]

_NO_DISPATCH = Tensor.__torch_dispatch__

if extension is not None and hasattr(Tensor, "__dlpack_c_exchange_api__"):  # from torch 2.10 or so
    extension.use_dlpack(Tensor.__dlpack_c_exchange_api__, (Tensor, torch.nn.Parameter), Tensor.is_neg)


def kind_of(inputs: Inputs) -> object:
    """All that the checks and the choice of a step depend on. The batch and the spatial sizes are not among it.

    It is read at each call, since `.to()` and FSDP change a tensor in place.
    """
    x, weight, bias, residual, mask, _, running, _, _, _ = inputs
    mean, var, counter, _ = running or (None, None, None, None)
    tensors = x, residual, mask, weight, bias, mean, var, counter
    if extension is not None and (x.is_cpu or x.is_cuda) and (quickly := extension.kind_of(*tensors)):
        return quickly
    shape = x.shape
    return (
        (len(shape), shape[1:2], 0 in shape, is_channels_last(x)),
        residual is None or residual.shape == shape,
        mask is None or mask.shape == shape[:1] + shape[2:],
        *(t if t is None else (t.shape, t.stride()) for t in tensors[3:]),
        *(t if t is None else (type(t), t.dtype, t.device, t.layout, t.is_neg(), is_lazy_zero(t)) for t in tensors),
    )


def holds_its_values(tensor: Tensor) -> bool:
    """Whether its memory is what it stands for. torch negates and zeroes lazily, and a subclass may wrap another."""
    return type(tensor).__torch_dispatch__ is _NO_DISPATCH and not tensor.is_neg() and not is_lazy_zero(tensor)


def is_plain_vector(values: Tensor) -> bool:
    """Whether our kernels can read and write it through its address."""
    is_ordinary = type(values) in (Tensor, torch.nn.Parameter) and values.dtype in DTYPE_CODES
    return is_ordinary and values.is_contiguous() and holds_its_values(values)


def dtype_code(tensor: Tensor | None) -> int:
    return 0 if tensor is None else DTYPE_CODES[tensor.dtype]


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def has_float64(x: Tensor) -> bool:
    """Whether its device is known to."""
    return x.is_cpu or x.is_cuda


def is_channels_last(x: Tensor) -> bool:
    """Also true of a slice of a channels-last tensor, so that its copy stays channels-last."""
    if x.is_contiguous() or x.dim() < 3:
        return False
    strides = x.stride()
    if strides[1] == 1:
        return True
    spatial = [stride for size, stride in zip(x.shape[2:], strides[2:]) if size > 1]
    return bool(spatial) and 0 < strides[1] < min(spatial)


def dense_strides(x: Tensor, channels_last: bool | None = None) -> list[int]:
    """Those of a new tensor with the shape of `x`, and by default with its layout."""
    strides, step = [0] * x.dim(), 1
    innermost_first = list(reversed(range(x.dim())))
    if is_channels_last(x) if channels_last is None else channels_last:
        innermost_first.insert(0, innermost_first.pop(-2))
    for axis in innermost_first:
        strides[axis] = step
        step = step * torch.sym_max(x.shape[axis], 1)
    return strides


def arranged(tensor: Tensor, channels_last: bool) -> Tensor:
    """`tensor` itself if it is dense in that layout, or else a copy that is."""
    if not channels_last:
        return tensor.contiguous()
    if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


class Dense:
    """Tensors with the dtype and layout of `x`, of any size, as our kernels see them: [outer, channels, inner]."""

    def __init__(self, x: Tensor) -> None:
        self.channels_last, self._dtype = is_channels_last(x), x.dtype
        # Of tensors that have one shape, and need no arranging. Where it gives None, `arrange` must be asked.
        self.sizes_of: Callable[..., Sizes | None] = lambda *_: None
        if extension is not None:
            self.sizes_of = functools.partial(extension.dense_sizes, self.channels_last, DTYPE_CODES[x.dtype])

    def arrange(self, x: Tensor, *alike: Tensor | None) -> tuple[Sizes, list[Any]]:
        """Their sizes, and each as it is if it is dense in this dtype and layout, or else a copy that is."""
        if (sizes := self.sizes_of(x, *alike)) is not None:
            return sizes, [x, *alike]
        if others := {tuple(tensor.shape) for tensor in alike if tensor is not None and tensor.shape != x.shape}:
            raise reshaped(f"shapes {tuple(x.shape)} and {others.pop()} should be the same")
        return self.sizes_for(x.shape), [tensor if tensor is None else self._arranged(tensor) for tensor in (x, *alike)]

    def sizes_for(self, shape: Sequence[int]) -> Sizes:
        outer, channels, inner = shape[0], shape[1], math.prod(shape[2:])
        return (outer * inner, channels, 1) if self.channels_last else (outer, channels, inner)

    def _arranged(self, tensor: Tensor) -> Tensor:
        is_readable = tensor.dtype is self._dtype and holds_its_values(tensor)
        if is_readable and (tensor.movedim(1, -1) if self.channels_last else tensor).is_contiguous():
            return tensor
        strides = dense_strides(tensor, self.channels_last)
        copy = torch.empty_strided(tensor.shape, strides, dtype=self._dtype, device=tensor.device)
        return copy.copy_(tensor.detach())


def reshaped(sign: str) -> RuntimeError:
    """A plan does not know the sizes, and a kernel would read past the end."""
    return RuntimeError(
        f"a tensor that batch norm saved for backward has changed its shape: {sign}. Do not assign to its .data before "
        "backward, and let a saved-tensor hook return the shape that it was given."
    )


def dense_mask(mask: Tensor) -> Tensor:
    if holds_its_values(mask):
        return mask.contiguous()
    return torch.empty(mask.shape, dtype=torch.bool, device=mask.device).copy_(mask)


def laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    return arranged(result, is_channels_last(x))
