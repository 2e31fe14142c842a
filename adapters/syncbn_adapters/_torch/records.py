"""What the parts of one training step hand to each other."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from syncbn_core.arrays import Array


class Running(NamedTuple):
    """A layer's buffers, and how a batch moves them."""

    mean: Tensor
    var: Tensor
    counter: Tensor | None
    momentum: float | None  # None: the cumulative average


class Statistics(NamedTuple):
    """The group's batch statistics, which is all that backward keeps beside the input."""

    count: Array
    mean: Array
    invstd: Array
    scale: Array  # weight * invstd
