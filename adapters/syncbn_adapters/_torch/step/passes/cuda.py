"""One launch a pass, through the kernels that only CUDA builds of torch have. Not for masks or empty batches."""

from __future__ import annotations

from typing import final

import torch
from torch import Tensor

from syncbn_core import GradientSums, Moments
from syncbn_core.backward import GradientFactors

from ...common.compat import has_one_pass_backward
from ...common.layout import Dense, working_dtype
from ..cuda.moments import MomentsKernel
from .aten import AtenPasses
from .portable import PortablePasses, beside, refined_mean


@final
class CudaPasses(PortablePasses):
    """For input like `x`."""

    kernel_set = "aten"

    def __init__(self, x: Tensor, moments_kernel: MomentsKernel | None) -> None:
        self._dense = Dense(x)
        self._dtype = working_dtype(x)
        self.moments_kernel = moments_kernel
        self._units: tuple[Tensor, Tensor] | None = None

    def moments(self, x: Tensor, mask: Tensor | None) -> Moments:
        if self.moments_kernel is not None:
            return self.moments_kernel.moments(x)
        count = x.numel() // x.shape[1]
        mean, variance = torch.batch_norm_update_stats(self._dense.arrange(x)[0], None, None, 0.0)
        return Moments(count, refined_mean(x, None, mean, count), variance * count)

    def normalize(self, x: Tensor, mask: Tensor | None, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        if not self._dense.fits_input:
            [x] = self._dense.arrange(x)
        if mean.dtype is not self._dtype:
            mean, scale = beside(x, mean), beside(x, scale)
        if shift is not None and (shift.dtype is not self._dtype or not shift.is_contiguous()):
            shift = beside(x, shift).contiguous()  # the kernel may read it through a bare pointer
        y = torch.batch_norm_elemt(x, None, shift, mean, scale, 0.0)
        return self._dense.arrange(y)[0] if self._dense.channels_last else y

    def gradient_sums(self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor) -> tuple[GradientSums, Tensor]:
        dy, x = self._dense.arrange(dy, x)
        if mean.dtype is not self._dtype:
            mean = beside(x, mean)
        # The fourth argument, invstd, matters only to the weight gradient, which is not asked for.
        return GradientSums(*torch.batch_norm_backward_reduce(dy, x, mean, mean, None, True, False, False)[:2]), dy

    def input_gradient(
        self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor, factors: GradientFactors
    ) -> Tensor:
        if not has_one_pass_backward():
            return AtenPasses().input_gradient(dy, x, mask, mean, factors)
        [x] = self._dense.arrange(x)
        scale, mean_dy, slope = factors
        if mean.dtype is not self._dtype or slope.dtype is not self._dtype:
            mean, scale, mean_dy, slope = (beside(x, vector) for vector in (mean, *factors))
        # With an invstd and a count of one, the kernel applies the core's factors as they are.
        ones, count = self._units or self._make_units(mean)
        dx = torch.batch_norm_backward_elemt(dy, x, mean, ones, scale, mean_dy, slope, count)
        return self._dense.arrange(dx)[0] if self._dense.channels_last else dx

    def _make_units(self, like: Tensor) -> tuple[Tensor, Tensor]:
        key = (like.shape[0], like.dtype, like.device)
        self._units = _units.get(key)
        units = self._units or (torch.ones_like(like), like.new_ones(1, dtype=torch.int32))
        if not torch.cuda.is_current_stream_capturing():  # a capture records the fill without running it
            self._units = _units[key] = units
        return units


# Kept for good, since a captured graph may read them long after its plan has gone.
_units: dict[tuple[int, torch.dtype, torch.device], tuple[Tensor, Tensor]] = {}
