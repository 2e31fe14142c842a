"""What a reducer does, in the core's own functions, on arrays of any kind."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from syncbn_core import GradientSums, Moments, merge_moments, reduce_gradient_sums, update_running_stats
from syncbn_core.arrays import Array, cast, namespace
from syncbn_core.backward import GradientFactors, gradient_factors
from syncbn_core.message import VECTORS, read_gradient_sums, read_moments
from syncbn_core.moments import CentredSums, cumulative_momentum, inverse_std, is_usable

from ...._sync.group import Envelope
from ...common.inputs import Inputs, Running, Statistics
from ..passes.portable import widened

Reduced = tuple["GradientFactors | None", "Tensor | None", "Tensor | None"]


class Reducer(ABC):
    """NumPy's warnings are off in here: a non-finite batch is the loss scaler's business."""

    def __init__(self, input_dtype: torch.dtype) -> None:
        self._in_float64 = input_dtype == torch.float64

    @abstractmethod
    def _array(self, tensor: Tensor) -> Array:
        """Its values, with no gradient."""

    @abstractmethod
    def _tensor(self, array: Array) -> Tensor: ...

    @abstractmethod
    def _own(self, count: Tensor | int, first: Tensor, second: Tensor) -> tuple[Array, Array, Array]:
        """This rank's part of a message, in the message's dtype."""

    @abstractmethod
    def _exchange(self, envelope: Envelope, count: Array, first: Array, second: Array) -> Array:
        """The group's messages, one a row, or the one that merges them."""

    def reduce_moments(self, envelope: Envelope, sums: CentredSums, inputs: Inputs) -> Tensor:
        """The rows of the group's `Statistics`. It moves the buffers."""
        weight, running, eps = inputs.weight, inputs.running, inputs.eps
        own = Moments(*self._own(*widened(sums).moments))
        with np.errstate(all="ignore"):
            moments, remainder = self._merge(envelope, own, functools.partial(sums.remainder, own.mean))
            if running is not None:
                self._move(running, moments)
            mean, xp = moments.mean, namespace(moments.mean)
            invstd = inverse_std(moments.variance, eps)
            scale = invstd if weight is None else cast(invstd * self._array(weight), mean.dtype)
            count = xp.broadcast_to(moments.count, mean.shape)
            return self._tensor(xp.stack(Statistics(count, mean, invstd, scale, remainder)))

    def _merge(self, envelope: Envelope, moments: Moments, remainder: Callable[[], Tensor]) -> tuple[Moments, Array]:
        """The group's moments, and what their mean loses as float32. `remainder` gives that for this rank's."""
        if not envelope.group.alone:
            moments = merge_moments(read_moments(self._exchange(envelope, *moments), len(moments.mean)))
        return moments, moments.mean - cast(moments.mean, namespace(moments.mean).float32)

    def merge_by_channel(self, envelope: Envelope, own: Tensor, channels: int) -> Moments:
        zero, *vectors = self._own(0, *own)
        xp, is_alone = namespace(vectors[0]), envelope.group.alone
        rows = xp.concatenate(vectors)[None] if is_alone else self._exchange(envelope, zero, *vectors)[:, VECTORS:]
        with np.errstate(all="ignore"):
            merged = merge_moments(Moments(*(rows[:, n * channels : (n + 1) * channels] for n in range(3))))
        return Moments(*map(self._tensor, merged))

    def _move(self, running: Running, moments: Moments) -> None:
        counter, momentum = running.counter, running.momentum
        if momentum is None:
            momentum = 0.0 if counter is None else cumulative_momentum(cast(self._array(counter), moments.mean.dtype))
        moved = update_running_stats(self._array(running.mean), self._array(running.var), moments, momentum)
        for buffer, values in zip((running.mean, running.var), moved):
            # Where eval mode has torch's kernel, that may have saved the buffers. It too leaves their version alone.
            (buffer.data if buffer.is_cpu or buffer.is_cuda else buffer).copy_(self._tensor(values))
        if counter is not None:
            counter.add_(self._tensor(is_usable(moments)).to(counter.dtype))

    def sum_over_group(self, envelope: Envelope, local: GradientSums) -> tuple[Tensor, Tensor]:
        first, second = self._summed(envelope, local)
        return self._tensor(first), self._tensor(second)

    def _summed(self, envelope: Envelope, local: GradientSums) -> GradientSums:
        zero, *sums = self._own(0, *local)
        if envelope.group.alone:
            return GradientSums(*sums)
        with np.errstate(all="ignore"):
            return reduce_gradient_sums(read_gradient_sums(self._exchange(envelope, zero, *sums), len(local.dy)))

    def reduce_gradients(
        self,
        envelope: Envelope | None,
        local: GradientSums,
        statistics: Statistics,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Reduced:
        """The factors of the input gradient, if there is an `envelope`, and the gradients of the parameters given."""
        factors = dweight = None
        if envelope is not None:
            count, invstd = self._array(statistics.counts), self._array(statistics.invstd)
            with np.errstate(all="ignore"):
                _, mean_dy, slope = gradient_factors(self._summed(envelope, local), count, invstd, None)
            factors = GradientFactors(statistics.scale, self._tensor(mean_dy), self._tensor(slope))
        if weight is not None:
            centred = local.dy_centred
            if centred.dtype == torch.float32:
                centred = centred - statistics.mean_remainder * local.dy
            dweight = cast(centred * statistics.invstd, weight.dtype)
        return factors, dweight, None if bias is None else cast(local.dy, bias.dtype)
