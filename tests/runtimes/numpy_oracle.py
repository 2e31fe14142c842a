"""Textbook float64 batch norm on the joined batch, for runtimes without torch. It shares no code with syncbn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}
TOLERANCE_AT_LARGE_MEAN = 2e-3


class Expected(NamedTuple):
    """Lists have an entry for each shard. The variance is the biased one."""

    y: list[Any]
    dx: list[Any]
    dscale: list[Any]
    dbias: list[Any]
    mean: Any
    var: Any


def batch_norm(
    xs: Sequence[Any], dys: Sequence[Any], scale: Any, bias: Any, *, axis: int, masks: Any = None, eps: float = 1e-5
) -> Expected:
    xs, dys = ([np.moveaxis(np.asarray(array, np.float64), axis, -1) for array in arrays] for arrays in (xs, dys))
    scale, bias = np.asarray(scale, np.float64), np.asarray(bias, np.float64)
    if masks is None:
        masks = [np.ones(x.shape[:-1], bool) for x in xs]
    x, dy = (np.concatenate([array[mask] for array, mask in zip(arrays, masks)]) for arrays in (xs, dys))
    ends = np.cumsum([mask.sum() for mask in masks])[:-1]

    mean, var = x.mean(0), x.var(0)
    unit = (x - mean) / np.sqrt(var + eps)
    dx = scale / np.sqrt(var + eps) * (dy - dy.mean(0) - unit * (dy * unit).mean(0))

    def unjoin(rows: Any) -> list[Any]:
        shards = [np.zeros(shard.shape) for shard in xs]
        for shard, mask, part in zip(shards, masks, np.split(rows, ends)):
            shard[mask] = part
        return [np.moveaxis(shard, -1, axis) for shard in shards]

    def shares(rows: Any) -> list[Any]:
        return [part.sum(0) for part in np.split(rows, ends)]

    return Expected(unjoin(unit * scale + bias), unjoin(dx), shares(dy * unit), shares(dy), mean, var)


def assert_close(actual: Any, expected: Any, tolerance: float = TOLERANCE["float32"]) -> None:
    """The largest difference, over the largest expected value or 1. NaN fails."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    error = np.abs(actual - expected).max(initial=0) / np.abs(expected).max(initial=1)
    assert error <= tolerance, f"off by {error:.3g}, allowed {tolerance:g}"
