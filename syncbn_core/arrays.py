"""The few array operations that NumPy, torch and JAX spell differently."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

Array = Any  # NumPy, torch or JAX; they have no common base class


def namespace(array: Array) -> Any:
    """The module whose `where`, `isfinite` and `stack` take this array."""
    if isinstance(array, (np.ndarray, np.generic)):
        return np
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return torch
    raise TypeError(f"expected a NumPy, torch or JAX array, got {type(array).__name__}; wrap it in numpy.asarray()")


def cast(array: Array, dtype: Any) -> Array:
    if array.dtype == dtype:
        return array
    return array.astype(dtype) if hasattr(array, "astype") else array.to(dtype)


def widen(array: Array) -> Array:
    """The array in a dtype fit for sums."""
    xp = namespace(array)
    if "float" not in str(array.dtype):
        raise TypeError(f"batch norm needs a floating-point array, got {array.dtype}; cast it to float32 first")
    # NumPy adds along a leading axis one row at a time, which is too coarse in float32.
    return cast(array, xp.float64 if xp is np or array.dtype == xp.float64 else xp.float32)


def at_least_one(count: Array) -> Array:
    """A count that is safe to divide by, with no branch on its value."""
    return count + (count == 0)


class Channels:
    """Where the channels of an activation lie, and which of its positions count."""

    def __init__(self, x: Array, axis: int, mask: Array | None = None) -> None:
        self._xp = namespace(x)
        shape = tuple(x.shape)
        if len(shape) < 2 or not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"expected an array with a batch axis and its channels on axis {axis}, got shape {shape}; "
                "add the batch axis or pass the right axis="
            )
        self._axis = axis = axis % len(shape)
        self._others = tuple(other for other in range(len(shape)) if other != axis)
        self._vector_shape = tuple(size if index == axis else 1 for index, size in enumerate(shape))
        self._positions = shape[:axis] + shape[axis + 1 :]
        self._mask = None
        if mask is not None:
            check_mask(mask, self._positions)
            self._mask = mask.reshape((*shape[:axis], 1, *shape[axis + 1 :]))

    def count(self, like: Array) -> Array:
        """How many values each channel has, as a scalar with the dtype and device of the vector `like`."""
        if self._mask is None:
            count = math.prod(self._positions)
            return like.new_full((), count) if hasattr(like, "new_full") else self._xp.asarray(count, like.dtype)
        return cast(self._mask.sum(), like.dtype)

    def spread(self, vector: Array) -> Array:
        """A per-channel vector, shaped to broadcast over the activation."""
        channels = self._vector_shape[self._axis]
        if tuple(vector.shape) != (channels,):
            raise ValueError(
                f"expected one value for each of the {channels} channels on axis {self._axis}, "
                f"got shape {tuple(vector.shape)}; check axis= and the layer's width"
            )
        return vector.reshape(self._vector_shape)

    def keep(self, values: Array) -> Array:
        """Zero at masked positions. It selects rather than multiplies, since padding may hold NaN."""
        return values if self._mask is None else self._xp.where(self._mask, values, 0)

    def sum(self, values: Array) -> Array:
        return values.sum(self._others)


def check_mask(mask: Array, positions: tuple[int, ...]) -> None:
    if "bool" not in str(getattr(mask, "dtype", "")):
        found = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(f"mask must be a boolean array (True = counts), got {found}; pass `mask != 0`")
    if tuple(mask.shape) != positions:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; give it the input's shape without the channel axis, {positions}"
        )
