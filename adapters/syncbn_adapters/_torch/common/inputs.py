"""What the parts of one call hand to each other."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .activation import Activation

Gradients = tuple["Tensor | None", "Tensor | None", "Tensor | None", "Tensor | None"]  # input, weight, bias, residual


class Running(NamedTuple):
    """A layer's buffers, and how a batch moves them."""

    mean: Tensor
    var: Tensor
    counter: Tensor | None
    momentum: float | None  # None: the cumulative average


class Inputs(NamedTuple):
    """All that a call is given: y = activation((x - mean) / sqrt(var + eps) * weight + bias + residual)."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    mask: Tensor | None
    activation: Activation | None
    running: Running | None = None
    eps: float = 0.0
    training: bool = True  # if false it uses `running`, or without that this rank's batch
    values_seen: Tensor | None = None  # to which a step adds those of a channel that its mask keeps


def replaced(inputs: Inputs, **changes: Any) -> Inputs:
    """As `_replace`, which torch 2.6 cannot compile."""
    values: list[Any] = [changes.get(name, inputs[place]) for place, name in enumerate(_FIELDS)]
    return Inputs(*values)


_FIELDS = Inputs._fields


def kept_for(inputs: Inputs, y: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The output or the residual, if backward needs one to work the activation's input out.

    The output is the better one to keep: the next layer keeps it anyway.
    """
    if inputs.activation is None or inputs.residual is None:
        return None, None
    return (y, None) if inputs.activation.shows_in_output else (None, inputs.residual)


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
