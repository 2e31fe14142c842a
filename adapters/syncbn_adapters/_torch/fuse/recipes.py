"""Making a tensor again in the backward pass: activation(norm(x) + addend), from what autograd keeps anyway."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..common import compat
from ..common.activation import Activation
from ..common.inputs import Inputs, replaced
from ..common.layout import working_dtype
from ..common.padding import Padding
from .source import Source, versions_of
from .spared import counters


class Recipe:
    """It gives the bits that the forward pass had, since a backward pass may compare them, as that of `amax` does."""

    # Of the tensor, once it has been offered.
    mark: tuple[Any, ...]
    _checksum: int | Tensor

    _takers = _taken = 0
    _made: Tensor | None = None  # until all have taken it, so that a chain of recipes is made once
    _kept: Tensor | None = None  # the tensor itself after all
    _kept_version = -1
    _late_answers: tuple[tuple[Tensor, Any], ...] = ()

    def __init__(
        self, source: Source, addend: Recipe | Tensor | None, activation: Activation | None, in_one_pass: bool
    ) -> None:
        assert source.held is not None
        x, mask, self._versions = source.held
        self._layer, self._fusion, self._passes = source.layer, source.fusion, source.passes
        self._inputs, self._statistics = source.inputs(x.detach(), mask), source.statistics
        self._addend, self._activation = addend, activation
        if isinstance(addend, Tensor):  # which the backward pass may have no other use for
            self._addend_was = compat.version(addend), self._passes.checksum(addend)
        self.depth: int = 1 + addend.depth if isinstance(addend, Recipe) else 1
        # Forward took them one by one, rounding each, and after a sum it took torch's activation.
        is_torchs = addend is not None and activation is not None and activation.is_curved
        self._in_one_pass = in_one_pass or (x.dtype == working_dtype(x) and not is_torchs)

    def without_activation(self) -> Recipe:
        twin = copy.copy(self)
        twin._activation, twin._in_one_pass = None, self._inputs.x.dtype == working_dtype(self._inputs.x)
        return twin

    def describe(self, tensor: Tensor) -> None:
        self.mark, self._checksum = mark_of(tensor), self._passes.checksum(tensor)

    def keeper(self, version: int) -> Callable[[Tensor], None]:
        """What to call if the program goes on using the tensor. A write to it then shows, as if torch had saved it."""
        self._kept_version, alive = version, weakref.ref(self)

        def keep(tensor: Tensor) -> None:
            if (recipe := alive()) is not None:
                recipe._kept = tensor.detach()

        return keep

    def begins_with(self, total: Tensor, residual: Tensor) -> bool:
        """Whether this is what the activation would be given."""
        inputs = replaced(self._inputs, residual=residual.detach())
        return self._rules_out(self._passes.differs(inputs, self._statistics, total), total)

    def has_values_of(self, tensor: Tensor, padding: Padding | None = None) -> bool:
        """A write through `.data` or a pointer leaves no other trace."""
        checksum = self._passes.checksum(tensor) if padding is None else self._passes.checksum_within(tensor, padding)
        return self._rules_out(checksum != self._checksum, tensor)

    def _rules_out(self, differs: bool | Tensor, tensor: Tensor) -> bool:
        """Whether there is no difference, or any that there is will be found before the recipe is used."""
        fusion = self._fusion
        if isinstance(differs, Tensor):
            differs = differs.any() if differs.dim() else differs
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

        @compat.never_compiled
        def unpack(_: None) -> Tensor:
            made = self._take() if padding is None else self._passes.pad(self._take(), padding)
            return made if (made.shape, made.stride(), 0) == view else made.as_strided(*view)

        for counter in counters:
            counter.add(self, saved)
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
        return self._kept if self._kept is not None and compat.version(self._kept) == self._kept_version else made

    def _make(self) -> Tensor:
        self._check()
        addend = self._addend._take() if isinstance(self._addend, Recipe) else self._addend
        inputs = Inputs(self._inputs.x, None, self._inputs.bias, addend, self._inputs.mask, self._activation)
        return (self._passes.step.apply if self._in_one_pass else self._passes.apply_one_by_one)(
            inputs, self._statistics
        )

    def _check(self) -> None:
        if self._versions != versions_of(self._inputs.x, self._inputs.mask):
            self._refuse_if(True)
        if isinstance(addend := self._addend, Tensor):
            version, checksum = self._addend_was
            self._refuse_if(compat.version(addend) != version)
            differs = self._passes.checksum(addend) != checksum
            if isinstance(differs, Tensor) and differs.is_cuda and compat.current_backward() != compat.NO_BACKWARD:
                compat.after_backward(functools.partial(self._refuse_if, differs))  # an answer now would stall it
            else:
                self._refuse_if(differs)
        for differs, done in self._late_answers:
            done.synchronize()
            if differs:
                self._fusion.was_written_to = True
                raise RuntimeError(
                    f"the output of {self._layer} was written to through .data or a pointer, as it was not in earlier "
                    "steps, and fuse had let it go before the device told of that. Run the step again: from now on "
                    "such an output is kept."
                )

    def _refuse_if(self, differs: bool | Tensor) -> None:
        if differs.any() if isinstance(differs, Tensor) else differs:
            raise RuntimeError(
                f"the input, mask or residual of {self._layer} has been modified by an inplace operation, or through "
                ".data or a pointer, so its output cannot be made again for the backward pass. Change a clone instead."
            )


def _forget(saved: Tensor) -> None:
    return None


def mark_of(tensor: Tensor) -> tuple[Any, ...]:
    return compat.version(tensor), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
