"""What the first use of a fused layer's output leads to.

| First use | Then |
|---|---|
| an operation that does nothing | it is still watched |
| an activation | they are joined: see `join.py` |
| a sum with a tensor like it | the sum is watched, and an activation of that keeps a recipe in place of its input |
| anything else | torch runs it |

Two rules hold for all of them. What was seen earlier is not trusted: at the moment of use, the tensor must still have
the history and the values that it began with. And where somebody else is looking, torch runs the program's own call.
"""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from typing import Any, final

import torch
from torch import Tensor

from ..common import compat
from ..common.activation import Activation
from .join import Record, join
from .operations import MAY_DO_NOTHING, Activating, as_activation, is_sum
from .recipes import Recipe
from .saved import has_offer, offer, recipe_of
from .source import Source
from .watched import OnNextUse, Run, Watch

UNSEEN = "nothing in Python"


class _Unused(Watch, ABC):
    def __init__(self, tensor: Tensor, source: Source, reports: bool, may_mark: bool) -> None:
        # A Function that returns a tensor gives that very object its own history, as a reentrant checkpoint does. The
        # node tells the history, since those of a layer and of a sum have only one output.
        self._source, self._began_with = source, (compat.history_of(tensor), threading.get_ident())
        self._reports = reports  # to `describe`; a recomputation does not
        self._is_marked = may_mark and compat.watch_for_writes(tensor)
        self._is_unchanged = False  # as the watch ends; unless it was marked, its values are yet to be compared

    def end(self, tensor: Tensor) -> None:
        was_written_to = self._is_marked and compat.end_watch_for_writes(tensor)
        now = compat.history_of(tensor), threading.get_ident()
        self._is_unchanged = not was_written_to and now == self._began_with

    def pass_over(self, tensor: Tensor, name: str) -> None:
        self._report(name if self._is_unchanged else f"{name}, after a change or in another thread")
        if self._is_unchanged and self._source.fusion.recompute and not compat.is_observed():
            offer(self._source, tensor, self._recipe(tensor, None))

    def use(self, tensor: Tensor, name: str, run: Run) -> Any:
        is_recorded = (torch.is_grad_enabled() or not tensor.requires_grad) and not torch.is_inference_mode_enabled()
        if is_recorded and self._is_unchanged and not compat.is_observed():
            if (activating := as_activation(name, run.args[1:], run.keywords)) is not None:
                return self._activate(tensor, run, activating)
            if name in MAY_DO_NOTHING:
                return self._outlast(tensor, run, name)
            if is_sum(name, run.args, run.keywords):
                return self._add(tensor, run, name)
        return super().use(tensor, name, run)

    def _outlast(self, tensor: Tensor, run: Run, name: str) -> Any:
        result = run()
        self._is_unchanged = compat.history_of(tensor) == self._began_with[0]
        if result is tensor and self._is_unchanged:
            self._is_marked = self._is_marked and compat.watch_for_writes(tensor)
            return self.begin(tensor)
        self.pass_over(tensor, name)
        return result

    def _add(self, tensor: Tensor, run: Run, name: str) -> Any:
        return super().use(tensor, name, run)

    @abstractmethod
    def _activate(self, tensor: Tensor, run: Run, activating: Activating) -> Any: ...

    @abstractmethod
    def _recipe(self, tensor: Tensor, activation: Activation | None) -> Recipe | None:
        """For this activation of it, if its values are those that a recipe would begin with."""

    def _report(self, taken_by: str, activation: Activation | None = None) -> None:
        if self._reports:
            self._source.fusion.note(taken_by, activation)


@final
class OutputWatch(_Unused):
    def __init__(
        self,
        z: Tensor,
        source: Source,
        made_from: tuple[Tensor, Tensor | None],
        hooks: object,
        record: Record,
        is_repeat: bool,
    ) -> None:
        """`made_from` has the layer's input and mask, which it saved under these `hooks`."""
        # On the host the mark is not safe, and there the values can be compared without a wait.
        super().__init__(z, source, not is_repeat, z.is_cuda and z.requires_grad)
        self._made_from = made_from if z.requires_grad else None
        self._hooks, self._next_node = hooks, compat.next_node_number()
        # Or a recomputation would not save the input that its forward's activation expects.
        self._record, self._may_join, record.may_join_again = record, record.may_join_again or not is_repeat, False
        if not is_repeat:
            source.fusion.taken_by, source.fusion.activation = UNSEEN, None

    def _has_its_values(self, z: Tensor) -> bool:
        """C++ and TorchScript can write to it and leave no other trace."""
        source = self._source
        assert self._made_from is not None
        return self._is_marked or not source.passes.differs(source.inputs(*self._made_from), source.statistics, z)

    def _recipe(self, tensor: Tensor, activation: Activation | None) -> Recipe | None:
        recipe = recipe_of(self._source, None, activation)
        return recipe if recipe is not None and self._has_its_values(tensor) else None

    def _can_save_less(self) -> bool:
        """Hooks get what torch's activation would give them, but for those of the checkpoint that the layer ran in."""
        hooks = compat.saved_tensor_hooks(True)
        if hooks is None or hooks != self._hooks:
            return hooks is self._hooks
        # With no node between them, a forward and its recomputation are sure to mean the same activation.
        return compat.are_a_checkpoints(hooks) and self._may_join and compat.next_node_number() == self._next_node

    def _activate(self, tensor: Tensor, run: Run, activating: Activating) -> Any:
        source, (activation, in_place, keeps_its_output) = self._source, activating
        if not tensor.requires_grad or keeps_its_output:
            recipe = self._recipe(tensor, activation) if source.fusion.recompute else None
            y = run()
        elif (can_save_less := self._can_save_less()) and self._has_its_values(tensor):
            recipe = recipe_of(source, None, activation) if source.fusion.recompute else None
            y = join(source, self._record, tensor, activation, in_place, run)
        else:
            self._report(f"{activation.name}, {'after a change' if can_save_less else 'under saved-tensor hooks'}")
            return run()
        self._report(activation.name, activation)
        if recipe is not None:
            offer(source, y, recipe)
        return y

    def _add(self, tensor: Tensor, run: Run, name: str) -> Any:
        self._report("add")
        residual = run.args[run.args[0] is tensor]
        is_ordinary = type(residual) is Tensor and residual.layout == torch.strided and not residual.is_inference()
        if not is_ordinary or residual is tensor or (residual.shape, residual.dtype) != (tensor.shape, tensor.dtype):
            return run()
        version, total = compat.version(residual), run()
        if total is residual or type(total) is not Tensor or total.stride() != tensor.stride():
            return total
        return _SumWatch(total, self._source, self._reports, self._is_marked, residual, version).begin(total)


@final
class _SumWatch(_Unused):
    """torch's own operations run, so a checkpoint and the other ranks see no difference."""

    def __init__(
        self, total: Tensor, source: Source, reports: bool, may_mark: bool, residual: Tensor, version: int
    ) -> None:
        super().__init__(total, source, reports, may_mark)
        self._residual, self._residuals_version = weakref.ref(residual), version
        # A residual is of use if a node keeps it, or if it has a recipe. Only the latter needs us to keep it till then.
        self._until_used = residual if source.held is not None and has_offer(residual) else None

    def _report(self, taken_by: str, activation: Activation | None = None) -> None:
        super()._report(f"add, {taken_by}", activation)

    def _recipe(self, tensor: Tensor, activation: Activation | None) -> Recipe | None:
        residual = self._residual()
        if residual is None or compat.version(residual) != self._residuals_version:
            return None
        recipe = recipe_of(self._source, residual, activation)
        # A mark vouches for the sum, and a residual's recipe for the residual.
        if recipe is None or (self._is_marked and recipe.depth > 1):
            return recipe
        return recipe if recipe.begins_with(tensor, residual) else None

    def _activate(self, tensor: Tensor, run: Run, activating: Activating) -> Any:
        source, (activation, _, is_joined) = self._source, activating
        recipe = self._recipe(tensor, activation) if source.fusion.recompute or not is_joined else None
        y = run()
        if recipe is not None and not is_joined:
            of_sum = recipe.without_activation()
            for slot, saved in compat.saved_as_they_are(y.grad_fn):
                of_sum.replace(slot, saved)
                is_joined = True
            if is_joined and y is not tensor:
                OnNextUse(of_sum.keeper(compat.version(tensor))).begin(tensor)
        self._report(activation.name, activation if is_joined else None)
        offer(source, y, recipe if source.fusion.recompute else None)
        return y
