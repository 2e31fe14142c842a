"""Making a tensor again in the backward pass: activation(norm(x) + addend), from what autograd keeps anyway."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..common import compat
from ..common.activation import Activation, activate
from ..common.inputs import Inputs
from ..common.layout import working_dtype
from ..common.padding import Padding
from .source import Source, versions_of


class Recipe:
    """It gives the bits that the forward pass had, since a backward pass may compare them, as that of `amax` does."""

    # Of the tensor, once it has been offered.
    mark: tuple[Any, ...]
    _checksum: int | Tensor

    _takers = _taken = 0
    _made: Tensor | None = None  # until all have taken it, so that a chain of recipes is made once
    _late_answers: tuple[tuple[Tensor, Any], ...] = ()

    def __init__(
        self, source: Source, addend: Recipe | Tensor | None, activation: Activation | None, in_one_pass: bool
    ) -> None:
        assert source.held is not None
        x, mask, self._versions = source.held
        self._layer, self._fusion, self._step = source.layer, source.fusion, source.step
        self._inputs, self._statistics = source.inputs(x, mask), source.statistics
        self._addend, self._activation = addend, activation
        self._addends_version = compat.version(addend) if isinstance(addend, Tensor) else None
        self.depth: int = 1 + addend.depth if isinstance(addend, Recipe) else 1
        # Forward took them one by one, rounding each, and after a sum it took torch's activation.
        is_torchs = addend is not None and activation is not None and activation.is_curved
        self._in_one_pass = in_one_pass or (x.dtype == working_dtype(x) and not is_torchs)

    def describe(self, tensor: Tensor) -> None:
        self.mark, self._checksum = mark_of(tensor), self._step.checksum(tensor)

    def has_values_of(self, tensor: Tensor, padding: Padding | None = None) -> bool:
        """A write through `.data` or a pointer leaves no other trace."""
        checksum = self._step.checksum(tensor) if padding is None else self._step.checksum_within(tensor, padding)
        fusion, differs = self._fusion, checksum != self._checksum
        if isinstance(differs, Tensor):
            differs = differs.any()
            if tensor.is_cuda and fusion.has_stepped and not fusion.was_written_to:  # an answer now would stall it
                answer, done = differs.to("cpu", non_blocking=True), torch.cuda.Event()
                done.record(torch.cuda.current_stream(tensor.device))
                self._late_answers += ((answer, done),)
                return True
        if differs:
            fusion.was_written_to = True
        return not differs

    def replace(self, slot: Any, saved: Tensor, padding: Padding | None = None) -> None:
        """`saved` is the tensor, or that with zeros around it, or a view of either."""
        view = saved.shape, saved.stride(), saved.storage_offset()

        def unpack(_: None) -> Tensor:
            made = self._take() if padding is None else self._step.pad(self._take(), padding)
            return made if (made.shape, made.stride(), 0) == view else made.as_strided(*view)

        self._add_taker()
        slot.register_hooks(_forget, unpack)

    def _add_taker(self) -> None:
        self._takers += 1
        if self._takers == 1 and isinstance(self._addend, Recipe):
            self._addend._add_taker()

    def _take(self) -> Tensor:
        made = self._make() if self._made is None else self._made
        self._taken += 1
        self._made = made if self._taken % self._takers else None
        return made

    def _make(self) -> Tensor:
        self._check()
        step, inputs, activation = self._step, self._inputs, self._activation
        addend = self._addend._take() if isinstance(self._addend, Recipe) else self._addend
        if self._in_one_pass:
            return step.normalize(
                Inputs(inputs.x, None, inputs.bias, addend, inputs.mask, activation), self._statistics
            )
        z = step.normalize(inputs, self._statistics)
        if addend is None:
            return z if activation is None else step.activate(z, activation, True)
        return z.add_(addend) if activation is None else activate(z.add_(addend), *activation, True)

    def _check(self) -> None:
        addends_version = compat.version(self._addend) if isinstance(self._addend, Tensor) else None
        if (self._versions, self._addends_version) != (versions_of(self._inputs.x, self._inputs.mask), addends_version):
            raise RuntimeError(
                f"the input, mask or residual of {self._layer} has been modified by an inplace operation, so its "
                "output cannot be made again for the backward pass. Change a clone instead."
            )
        for differs, done in self._late_answers:
            done.synchronize()
            if differs:
                self._fusion.was_written_to = True
                raise RuntimeError(
                    f"the output of {self._layer} was written to through .data or a pointer, as it was not in earlier "
                    "steps, and fuse(recompute=True) had let it go before the device told of that. Run the step again: "
                    "from now on such an output is kept."
                )


def _forget(saved: Tensor) -> None:
    return None


def mark_of(tensor: Tensor) -> tuple[Any, ...]:
    return compat.version(tensor), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
