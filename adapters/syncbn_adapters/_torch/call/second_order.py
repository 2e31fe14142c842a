"""The backward pass for `create_graph=True`, in operations that autograd can differentiate again."""

from __future__ import annotations

import torch
from torch import Tensor

from syncbn_core import GradientSums, local_gradient_sums
from syncbn_core.arrays import Channels, at_least_one, widen
from syncbn_core.backward import apply_gradient_factors, gradient_factors
from syncbn_core.moments import inverse_std

from ..common.activation import activate, pull_back
from ..common.inputs import Gradients, Inputs
from ..step.base import Kept
from ..step.passes.portable import beside
from .group_sum import GroupSum
from .record import CallRecord


def differentiable_backward(
    record: CallRecord,
    inputs: Inputs,
    bias: Tensor | None,
    statistics: Kept,
    y: Tensor | None,
    dy: Tensor,
    needs: tuple[bool, ...],
) -> Gradients:
    """`bias` is the parameter itself, whereas that of `inputs` has the values that it had in forward."""
    x, weight, _, residual, mask, activation = inputs[:6]
    needs_input, needs_weight, needs_bias, needs_residual = needs[:4]
    count, mean, invstd, _, drift = beside(x, record.step.as_rows(statistics))
    channels = Channels(x, 1, mask)
    centred = channels.keep(widen(x) - channels.spread(mean))
    if x.dtype == torch.float64:  # `drift` is the mean of `centred`, which is zero but for rounding to float32
        drift = torch.zeros_like(mean)
    if needs_input:
        # The saved statistics are constants. Take them again as functions of x; about the saved mean nothing cancels.
        totals = GroupSum.apply(channels.sum(centred), channels.sum(centred * centred), record)
        drift, spread = (total / at_least_one(count) for total in totals)
        invstd = inverse_std(spread - drift * drift, record.plan.eps)
    gain = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
    if activation is not None:
        with torch.no_grad():
            z = record.step.activations_input(inputs, statistics, y).detach()
        if activation.is_curved:
            # The values stay those of forward, so that none changes sides at a kink. This gives them their history.
            traced = channels.keep(centred - channels.spread(drift)) * channels.spread(invstd * gain)
            traced = channels.keep(traced if bias is None else traced + channels.spread(bias))
            traced = traced if residual is None else traced + residual
            z = z + (traced - traced.detach()).to(z.dtype)
            [dy] = torch.autograd.grad(activate(z, *activation), z, dy, create_graph=True)
        else:
            dy = pull_back(dy, z, *activation)
    sums = local_gradient_sums(dy, centred, drift, mask=mask)
    dx = None
    if needs_input:
        # The weight goes in before the sum, so that its second derivative is this rank's share too.
        of_group = GradientSums(*GroupSum.apply(sums.dy * gain, sums.dy_centred * gain, record))
        weighted = channels.keep(widen(dy)) * channels.spread(gain)
        factors = gradient_factors(of_group, count, invstd, invstd)
        dx = apply_gradient_factors(weighted, centred, drift, factors, channels).to(x.dtype)
    return (
        dx,
        sums.dy_centred * invstd if needs_weight else None,
        sums.dy if needs_bias else None,
        dy if needs_residual else None,
    )
