"""The step in which `until_all_done` repeats a batch, and the checks that the absence was that batch's.

A loop cannot tell that it has been left, or that something reads ahead of the training. But the loss of a repeated
batch has weight zero, so a gradient in an absent step, or a zero weight outside one, shows that they have come apart.
"""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from syncbn_core import SyncError
from syncbn_core.message import Identity

from ..common import compat
from ..common.checks import is_recorded_by_xla
from .modes import Absence, this_thread

_READING_AHEAD = "Put whatever reads ahead inside, as in until_all_done(prefetch(loader))."


class StandIn(Absence):
    """The absence that lasts from one item of the loop to the next."""


class NoWeight(float):
    """The weight of a repeated batch."""

    _step: StandIn

    def __new__(cls, step: StandIn) -> NoWeight:
        weight = super().__new__(cls)
        weight._step = step
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        steps = [argument._step for argument in args if isinstance(argument, cls)]
        is_astray = any(not step.saw_a_call and step not in this_thread.blocks for step in steps)
        if is_astray and any(isinstance(argument, Tensor) and argument.requires_grad for argument in args):
            raise SyncError(
                "a batch that until_all_done repeated has been trained on after the loop had moved on, or in another "
                f"thread, and so has entered the statistics twice. {_READING_AHEAD}"
            )

        def plain(argument: Any) -> Any:
            if type(argument) in (list, tuple):
                return type(argument)(map(plain, argument))
            return 0.0 if isinstance(argument, cls) else argument

        return function(*plain(args), **{name: plain(value) for name, value in (kwargs or {}).items()})

    def __mul__(self, factor: Any) -> Any:
        """A scaled weight is still this step's."""
        return self if isinstance(factor, numbers.Real) else NotImplemented

    __rmul__ = __truediv__ = __mul__

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (0.0,)


class _ExpectNoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, like: Tensor, layer: Identity | None) -> Tensor:
        ctx.layer, ctx.shape, ctx.dtype = layer, leaf.shape, leaf.dtype
        return torch.zeros_like(like)

    @staticmethod
    @compat.not_compiled_alone
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None]:
        if torch.is_grad_enabled():  # as for a gradient penalty, whose weight is yet to come
            return None, None, None
        has_gradient = (dy.isfinite() & (dy != 0)).any()
        if ctx.layer is None:
            return torch.where(has_gradient, math.nan, 0.0).to(ctx.dtype).expand(ctx.shape), None, None
        if has_gradient:
            raise SyncError(
                f"{ctx.layer} got a gradient in a step for which until_all_done has made this rank absent. Multiply "
                "every loss by the loop's weight. If the loop has been left, delete what still holds its iterator, "
                f"such as a progress bar or the result of enumerate(). {_READING_AHEAD}"
            )
        return None, None, None


def zeros_that_expect_no_gradient(like: Tensor, x: Tensor, weight: Tensor | None, layer: Identity | None) -> Tensor:
    """Without a `layer` to name, and on XLA, the host cannot read the graph, so the check gives NaN and no error.

    It hangs on the weight where it can, so that a pass for the input's gradient alone, as in an attack, is spared.
    """
    leaf = weight if weight is not None and weight.requires_grad else x
    zeros: Tensor = _ExpectNoGradient.apply(leaf, like, None if is_recorded_by_xla(x) else layer)
    return zeros
