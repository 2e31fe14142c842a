"""What `F.pad` with zeros has made of a dense tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Sides = tuple[tuple[int, int, int], ...]  # for each axis: the zeros before, the tensor's own length, the zeros after


class Padding(NamedTuple):
    pad: tuple[int, ...]  # its argument
    sides: Sides
    strides: tuple[int, ...]
    inner_strides: tuple[int, ...]

    @staticmethod
    def of(padded: Tensor, pad: tuple[int, ...], shape: Sequence[int], strides: tuple[int, ...]) -> Padding | None:
        """None if `padded` cannot be a whole tensor of this shape with that around it."""
        sides = _sides(pad, shape, padded.shape)
        return None if sides is None else Padding(pad, sides, padded.stride(), strides)


@functools.lru_cache
def _sides(pad: tuple[int, ...], shape: Sequence[int], padded_shape: Sequence[int]) -> Sides | None:
    widths = [*pad, *[0] * (2 * len(shape) - len(pad))]  # from the last axis to the first
    sides = tuple(zip(widths[-2::-2], shape, widths[::-2]))
    return sides if min(widths) >= 0 and tuple(map(sum, sides)) == padded_shape else None


@functools.lru_cache
def in_memory_order(padding: Padding, channels_last: bool) -> Sides | None:
    """The outermost axis first, and none of length one. None if the padded tensor has another layout."""
    axes = list(zip(padding.sides, padding.strides))
    if channels_last:
        axes.append(axes.pop(1))
    axes, step = [(sides, stride) for sides, stride in axes if sum(sides) > 1], 1
    for sides, stride in reversed(axes):
        if stride != step:
            return None
        step *= sum(sides)
    return tuple(sides for sides, _ in axes)
