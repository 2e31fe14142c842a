"""Eval mode: torch's own kernel with the running statistics, wherever that is right."""

from __future__ import annotations

import torch
from torch import Tensor

import syncbn_core

from ..common.compat import CPU_LACKS_HALF, is_compiling
from ..common.inputs import Running
from ..common.layout import dense_strides, is_channels_last, laid_out_like, working_dtype


def evaluate(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float, mask: Tensor | None
) -> Tensor:
    # torch's kernel wants its four vectors in one dtype, which mixed precision does not give it.
    dtype = working_dtype(x)
    weight, bias, mean, var = (
        vector if vector is None or vector.dtype == dtype else vector.to(dtype)
        for vector in (weight, bias, running.mean, running.var)
    )
    has_kernel = x.is_cuda or x.is_meta or (x.is_cpu and not (CPU_LACKS_HALF and x.dtype == torch.float16))
    tracing = torch.jit.is_tracing()
    if mask is not None or not has_kernel or not (tracing or x.numel()):
        return laid_out_like(x, syncbn_core.normalize(x, mean, var, weight, bias, eps=eps, mask=mask))
    arguments = weight, bias, mean, var, False, 0.0, eps, torch.backends.cudnn.enabled
    if tracing or is_compiling() or not _confuses_torchs_kernel(x):
        return torch.batch_norm(x, *arguments)
    # With fewer axes there is only one way to read the strides.
    if is_channels_last(x):
        rows = x.movedim(1, -1)
        return torch.batch_norm(rows.flatten(0, -2), *arguments).view(rows.shape).movedim(-1, 1)
    return torch.batch_norm(x.flatten(2).contiguous(), *arguments).view(x.shape)


def _confuses_torchs_kernel(x: Tensor) -> bool:
    """It knows channels-last only for 4 or 5 axes, and only by strides that an axis of size one need not have.

    On CPU its backward pass then reads the input and the upstream gradient in different layouts, with no error.
    """
    if x.dim() < 3:
        return False
    if is_channels_last(x) and (x.dim() not in (4, 5) or list(x.stride()) != dense_strides(x)):
        return True
    return x.is_cpu and 1 in x.shape and torch.is_grad_enabled()  # the gradient's strides are yet to be seen
