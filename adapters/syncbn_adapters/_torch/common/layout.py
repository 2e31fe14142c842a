"""The two dense layouts that the fast kernels know: channels first and channels last, for any number of axes."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._native import extension
from .compat import is_lazy_zero
from .inputs import Inputs

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}  # as our kernels know them

_NO_DISPATCH = Tensor.__torch_dispatch__

if extension is not None and hasattr(Tensor, "__dlpack_c_exchange_api__"):  # from torch 2.10 or so
    extension.use_dlpack(Tensor.__dlpack_c_exchange_api__, (Tensor, torch.nn.Parameter), Tensor.is_neg)


def kind_of(inputs: Inputs) -> object:
    """All that the checks and the choice of a step depend on. `.to()` and FSDP change a tensor in place."""
    x, weight, bias, residual, mask, _, running, eps, _, _ = inputs
    mean, var, counter, _ = running or (None, None, None, None)
    tensors = x, weight, bias, residual, mask, mean, var, counter
    quickly = extension.signature(*tensors) if extension is not None and (x.is_cpu or x.is_cuda) else None
    return eps, quickly or tuple(
        t if t is None else (type(t), t.shape, t.stride(), t.dtype, t.device, t.layout, t.is_neg(), is_lazy_zero(t))
        for t in tensors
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


def dense_strides(x: Tensor) -> list[int]:
    """Those of a new tensor in the layout of `x`."""
    strides, step = [0] * x.dim(), 1
    innermost_first = list(reversed(range(x.dim())))
    if is_channels_last(x):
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
    """The memory of tensors like `x` as our kernels see it: [outer, channels, inner], with no gaps."""

    def __init__(self, x: Tensor) -> None:
        outer, channels = x.shape[:2]
        count = x.numel() // channels
        self.channels_last = is_channels_last(x)
        self.sizes = (count, channels, 1) if self.channels_last else (outer, channels, count // outer if outer else 0)
        self._dtype = x.dtype
        self._strides = tuple(dense_strides(x))
        self.fits_input = self._fits(x)
        if self.fits_input:
            self._strides = x.stride()
        # The extension's signature of two tensors that need no arranging, which is quicker to compare.
        self.usual_pair = (self.fits_input and extension is not None and extension.signature(x, x)) or b""

    def arrange(self, *tensors: Tensor) -> list[Tensor]:
        """Each as it is if it has this layout, and otherwise a copy that has."""
        arranged = []
        for tensor in tensors:
            is_usual = tensor.stride() == self._strides and tensor.dtype is self._dtype and type(tensor) is Tensor
            if not (is_usual and not tensor.is_neg() and not is_lazy_zero(tensor)) and not self._fits(tensor):
                copy = torch.empty_strided(tensor.shape, self._strides, dtype=self._dtype, device=tensor.device)
                tensor = copy.copy_(tensor)
            arranged.append(tensor)
        return arranged

    def _fits(self, tensor: Tensor) -> bool:
        """The stride of an axis of size one means nothing."""
        alike = (size == 1 or own == wanted for size, own, wanted in zip(tensor.shape, tensor.stride(), self._strides))
        return tensor.dtype is self._dtype and holds_its_values(tensor) and all(alike)


def dense_mask(mask: Tensor) -> Tensor:
    if holds_its_values(mask):
        return mask.contiguous()
    return torch.empty(mask.shape, dtype=torch.bool, device=mask.device).copy_(mask)


def laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    return arranged(result, is_channels_last(x))
