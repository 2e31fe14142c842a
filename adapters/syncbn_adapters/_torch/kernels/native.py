"""The extension's kernels, for CPU tensors without a mask. They see dense memory as [outer, channels, inner]."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from syncbn_core import GradientSums, Moments
from syncbn_core.arrays import Array
from syncbn_core.backward import GradientFactors

from ..._native import extension
from .base import Kernels
from .layout import DTYPE_CODES, dense, holds_its_values, written_out
from .recycle import pool

_Plan = tuple[int, int, int, int, int]


def _dense(x: Tensor) -> tuple[Tensor, _Plan]:
    """`x`, copied only if it has gaps, and how to walk it."""
    x, outer, channels, inner = dense(x)
    return x, (DTYPE_CODES[x.dtype], outer, channels, inner, torch.get_num_threads())


def _matching(tensor: Tensor, x: Tensor) -> Tensor:
    """`tensor` with its elements where those of the dense `x` are."""
    if holds_its_values(tensor) and (tensor.stride() == x.stride() or (tensor.is_contiguous() and x.is_contiguous())):
        return tensor
    return written_out(tensor, x)


def _memory(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes


class NativeKernels(Kernels):
    name = "native"

    def moments(self, x: Tensor, mask: Tensor | None) -> Moments:
        x, plan = _dense(x)
        _, outer, channels, inner, _ = plan
        mean, m2 = np.empty(channels), np.empty(channels)
        extension.moments(plan, _memory(x), mean, m2)
        return Moments(outer * inner, mean, m2)

    def normalize(
        self,
        x: Tensor,
        mask: Tensor | None,
        mean: Array,
        scale: Array,
        shift: Array | None,
        residual: Tensor | None,
        relu: bool,
    ) -> Tensor:
        x, plan = _dense(x)
        residual = None if residual is None else _matching(residual, x)
        y = pool.empty_like(x, forward=True)
        added = None if residual is None else _memory(residual)
        extension.normalize(plan, _memory(x), added, _memory(y), mean, scale, shift, relu)
        return y

    def gradient_sums(
        self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Array, relu_output: Tensor | None
    ) -> tuple[GradientSums, Tensor]:
        x, plan = _dense(x)
        dy = _matching(dy, x)
        sums = GradientSums(np.empty(plan[2]), np.empty(plan[2]))
        if relu_output is None:
            extension.gradient_sums(plan, _memory(dy), _memory(x), None, None, mean, *sums)
            return sums, dy
        y, gated = _matching(relu_output, x), pool.empty_like(x, forward=False)
        extension.gradient_sums(plan, _memory(dy), _memory(x), _memory(y), _memory(gated), mean, *sums)
        return sums, gated

    def input_gradient(
        self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Array, factors: GradientFactors, reuse_dy: bool
    ) -> Tensor:
        x, plan = _dense(x)
        dy = _matching(dy, x)
        dx = dy if reuse_dy else pool.empty_like(x, forward=False)
        extension.input_gradient(plan, _memory(dy), _memory(x), _memory(dx), mean, *factors)
        return dx
