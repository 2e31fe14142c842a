"""`moments` as eager autograd sees it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..call.record import CallRecord
from ..common import compat
from ..common.checks import refuse_batched_gradient
from .exchange import add_up, merge
from .local import Axes, input_gradient, take_sums


class EagerMoments(torch.autograd.Function):
    """Gives the means, variances and counts as rows."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, dims: list[int], record: CallRecord, needs_grad: bool
    ) -> Tensor:
        rows = merge(record, take_sums(x, Axes(x, dims, mask)), needs_grad)
        ctx.save_for_backward(x, mask, rows)
        ctx.dims, ctx.record = dims, record
        return rows

    @staticmethod
    @compat.never_compiled
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, rows = ctx.saved_tensors
        refuse_batched_gradient(ctx.record.state.identity, upstream)
        upstream = torch.zeros_like(upstream[:2]) if ctx.record.absent else upstream[:2]
        if torch.is_grad_enabled():  # so that every rank joins the next backward pass, whatever its own loss is
            upstream = torch.where(upstream.new_ones((), dtype=torch.bool), upstream, rows[:2])
        dx = input_gradient(x, Axes(x, ctx.dims, mask), rows[0], rows[2].detach(), add_up(ctx.record, upstream))
        return dx, None, None, None, None
