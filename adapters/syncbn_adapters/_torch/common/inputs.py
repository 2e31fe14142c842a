"""What the parts of one training step hand to each other."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .activation import Activation

Gradients = tuple["Tensor | None", "Tensor | None", "Tensor | None", "Tensor | None"]  # input, weight, bias, residual


class Running(NamedTuple):
    """A layer's buffers, and how a batch moves them."""

    mean: Tensor
    var: Tensor
    counter: Tensor | None
    momentum: float | None  # None: the cumulative average


class Activated(NamedTuple):
    """What backward works an activation's input out from, beside the layer's input and statistics."""

    y: Tensor | None  # if given, it stands in for that input
    bias: Tensor | None  # as it was in forward
    residual: Tensor | None
    activation: Activation


def kept_for(activation: Activation | None, y: Tensor, residual: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The `y` and `residual` of `Activated`. The output is the better one to keep: the next layer keeps it anyway."""
    if activation is None or residual is None:
        return None, None
    return (y, None) if activation.shows_in_output else (None, residual)


class Statistics(NamedTuple):
    """The group's batch statistics, which is all that backward keeps beside the input.

    They travel as the rows of one tensor, which is float64 beside CPU input.
    """

    counts: Tensor  # the same for every channel
    mean: Tensor
    invstd: Tensor
    scale: Tensor  # weight * invstd
    # What torch's kernels lose of the mean by taking it as float32. It is tiny, but the weight gradient has it once for
    # each value of a channel.
    mean_remainder: Tensor


STATISTICS_ROWS = len(Statistics._fields)
