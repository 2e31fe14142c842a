"""The per-channel half of a step for CPU tensors through the extension: what `host` does, in one call each way."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from syncbn_core import GradientSums, Moments
from syncbn_core.arrays import Array
from syncbn_core.backward import GradientFactors
from syncbn_core.message import HEADER_WORDS, VECTORS

from .._group import Call, Group
from .._native import extension
from . import host
from .host import pool_sums
from .records import Running, Statistics, is_plain_vector

__all__ = ["parameter_gradient", "pool_gradients", "pool_moments", "pool_sums", "vector"]

_NO_HEADER = np.zeros(HEADER_WORDS)


def _memory(values: Tensor | None) -> tuple[int, int, int] | None:
    return None if values is None else (values.data_ptr(), values.nbytes, values.itemsize)


def vector(values: Tensor | Array) -> Array:
    if type(values) is np.ndarray:
        return values
    if not is_plain_vector(values):
        return host.vector(values)
    widened = np.empty(values.shape)
    extension.widen((values.data_ptr(), values.nbytes, values.itemsize), widened.size, widened)
    return widened


def parameter_gradient(sums: Tensor | Array, factors: Array | None, parameter: Tensor) -> Tensor:
    if not is_plain_vector(parameter):
        return host.parameter_gradient(sums, factors, parameter)
    gradient = torch.empty_like(parameter)
    extension.narrow(vector(sums), factors, len(sums), (gradient.data_ptr(), gradient.nbytes, gradient.itemsize))
    return gradient


def _gather(group: Group, call: Call | None, count: float, first: Array, second: Array) -> Array:
    width = len(first)
    message = np.empty(VECTORS + 2 * width)
    extension.pack(_NO_HEADER if call is None else call.words, count, vector(first), vector(second), width, message)
    return message[None] if call is None else group.exchange(call, message)


def pool_moments(
    group: Group,
    call: Call | None,
    x: Tensor,
    local: Moments,
    weight: Tensor | None,
    running: Running | None,
    eps: float,
) -> Statistics:
    if running is not None and not running.is_plain():
        return host.pool_moments(group, call, x, local, weight, running, eps)
    if weight is not None and not is_plain_vector(weight):
        weight = torch.from_numpy(host.vector(weight))
    mean, var, counter, momentum = running or (None, None, None, None)
    width = len(local.mean)
    rows = _gather(group, call, float(local.count), local.mean, local.m2)
    out = np.empty((3, width))
    tensors = _memory(weight), _memory(mean), _memory(var), _memory(counter)
    count = extension.pool_moments(rows, len(rows), width, *tensors, momentum, eps, out)
    return Statistics(count, out[0], out[1], out[2])


def pool_gradients(group: Group, call: Call | None, local: GradientSums, statistics: Statistics) -> GradientFactors:
    if group.is_large:
        return host.pool_gradients(group, call, local, statistics)
    width = len(local.dy)
    rows = _gather(group, call, 0.0, *local)
    out = np.empty((2, width))
    extension.pool_gradients(rows, len(rows), width, statistics.count, statistics.invstd, out)
    return GradientFactors(statistics.scale, out[0], out[1])
