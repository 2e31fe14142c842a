"""Sums over a group in a backward pass, which autograd can differentiate again."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor

from syncbn_core import GradientSums
from syncbn_core.message import Direction, Identity

from ..._sync.group import Envelope, Group
from ..common import compat
from ..step.base import Step
from .profiling import profiled


class Sender(Protocol):
    """The call whose backward pass this is."""

    @property
    def group(self) -> Group: ...

    @property
    def step(self) -> Step: ...

    def envelope(self, direction: Direction) -> Envelope: ...


def _sum_over_group(first: Tensor, second: Tensor, sender: Sender, direction: Direction) -> tuple[Tensor, Tensor]:
    sums = sender.step.add_up(sender.envelope(direction), GradientSums(first, second))
    return sums[0].to(first.dtype, copy=True), sums[1].to(first.dtype, copy=True)


class GroupSum(torch.autograd.Function):
    """Two vectors summed over the group. Every rank's loss uses the sums, so the gradient is the same operation."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, sender: Sender, again: bool = False) -> tuple[Tensor, Tensor]:
        ctx.sender = sender
        direction = Direction.SECOND_BACKWARD if again else Direction.BACKWARD_WITH_CREATE_GRAPH
        return _sum_over_group(first, second, sender, direction)

    @staticmethod
    @compat.never_compiled
    def backward(ctx: Any, first: Tensor, second: Tensor) -> tuple[Tensor | None, ...]:
        return (*GroupSum.apply(first, second, ctx.sender, True), None, None)


def packed(values: Tensor, width: int) -> Tensor:
    """As a message's two vectors."""
    return torch.cat([values.reshape(-1), values.new_zeros(2 * width - values.numel())]).view(2, width)


def add_up(values: Tensor, width: int, sender: Sender, caller: Identity | str) -> Tensor:
    """A tensor that fits a message of this width, summed over the group."""
    first, second = packed(values, width)
    if torch.is_grad_enabled():
        sums = profiled(GroupSum.apply, sender.group, caller, "backward")(first, second, sender)
    else:
        sums = profiled(_sum_over_group, sender.group, caller, "backward")(first, second, sender, Direction.BACKWARD)
    return torch.cat(sums)[: values.numel()].view(values.shape)
