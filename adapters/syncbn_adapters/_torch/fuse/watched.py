"""A fused layer's output, until its first use.

It is an ordinary tensor with the layer's values and history, so whatever gets past `__torch_function__`, as TorchScript
and C++ do, gets the right ones. Only its class is ours, and the first use gives torch's back.

| First use | Then |
|---|---|
| a look at its shape or the like; an operation that does nothing | it is still watched |
| an activation | they are joined: see `join.py` |
| a sum with a tensor like it | the sum is watched, and an activation of that keeps a recipe in place of its input |
| anything else | torch runs it |
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from ..common import compat
from ..common.activation import Activation
from ..common.calls import as_called, name_of
from .join import join
from .operations import MAY_DO_NOTHING, READ_NO_VALUES, as_activation, is_sum
from .saved import offer, recipe_of
from .source import Source

UNSEEN = "nothing in Python"


class Watched(Tensor):
    _syncbn_watch: Watch

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compat.is_compiling():  # an eager layer's output has entered a graph
            compat.let_graphs_take(Watched)
            with compat.without_subclass_overrides():
                return function(*args, **kwargs)
        function = as_called(function)
        name = name_of(function)
        activation = as_activation(name, args[1:], kwargs)
        if activation is not None:
            tensors = [args[0] if args else kwargs["input"]]
        elif name in READ_NO_VALUES and len(types) == 1 and "out" not in kwargs:
            tensors = []
        else:
            tensors = list({id(tensor): tensor for tensor in _watched_among((args, kwargs))}.values())
        if not tensors:  # or they are in something that we cannot open
            with compat.without_subclass_overrides():
                return function(*args, **kwargs)
        tensor, watch = tensors[0], _end_watch(tensors[0])
        for other in tensors[1:]:
            _end_watch(other).pass_over(other, name)

        def run() -> Any:
            return function(*args, **kwargs)

        if isinstance(watch, _Unused) and watch.is_fresh and _runs_plainly(tensor):
            if activation is not None:
                return watch.activate(tensor, run, *activation)
            if name in MAY_DO_NOTHING:
                return watch.outlast(tensor, run, name)
            if isinstance(watch, Output) and is_sum(name, args, kwargs):
                return watch.add(tensor, run, args[1] if args[0] is tensor else args[0])
        watch.pass_over(tensor, name)
        return run()


def _watched_among(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if type(value) is Watched:
            yield value
        elif isinstance(value, (list, tuple, dict)):
            yield from _watched_among(value.values() if isinstance(value, dict) else value)


def _end_watch(tensor: Tensor) -> Watch:
    tensor.__class__ = Tensor
    watch: Watch = vars(tensor).pop("_syncbn_watch")
    watch.end(tensor)
    return watch


def _runs_plainly(tensor: Tensor) -> bool:
    """A tracer or a dispatch mode is to see the program's own operations."""
    is_observed = compat.dispatch_modes() or compat.is_tracing() or compat.is_under_a_transform()
    return not is_observed and (torch.is_grad_enabled() or not tensor.requires_grad)


class Watch:
    """Of a tensor that has been joined out of place. Whoever uses it again may want its gradient."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def begin(self, tensor: Tensor) -> Tensor:
        vars(tensor)["_syncbn_watch"] = self
        tensor.__class__ = Watched
        return tensor

    def end(self, tensor: Tensor) -> None:
        self.source.is_seen = True

    def pass_over(self, tensor: Tensor, name: str) -> None:
        """torch is about to run the operation of this name on it."""


class _Unused(Watch):
    is_fresh: bool  # whether it still had its values when the watch ended
    _reports: bool  # to `describe`; a recomputation does not

    def begin(self, tensor: Tensor) -> Tensor:
        self._version, self._shows_writes = compat.version(tensor), compat.watch_for_writes(tensor)
        return super().begin(tensor)

    def end(self, tensor: Tensor) -> None:
        is_written = self._shows_writes and compat.end_watch_for_writes(tensor)
        self.is_fresh = not is_written and compat.version(tensor) == self._version

    def outlast(self, tensor: Tensor, run: Callable[[], Any], name: str) -> Any:
        result = run()
        self.is_fresh = compat.version(tensor) == self._version
        if result is tensor and self.is_fresh:
            return self.begin(tensor)
        self.pass_over(tensor, name)
        return result

    def activate(self, tensor: Tensor, run: Callable[[], Any], activation: Activation, in_place: bool) -> Any:
        raise NotImplementedError

    def _report(self, taken_by: str, activation: Activation | None = None) -> None:
        if self._reports:
            self.source.fusion.note(taken_by, activation)


class Call(Protocol):
    """A call's record, or that of the first call if a checkpoint is repeating it."""

    was_joined: bool


class Output(_Unused):
    def __init__(self, source: Source, port: Tensor, call: Call, is_repeat: bool) -> None:
        self.source, self._port, self._call, self._reports = source, port, call, not is_repeat
        self._next_node = compat.next_node_number()
        # Or a recomputation would not save the input that its forward's activation expects.
        self._may_join, call.was_joined = call.was_joined or not is_repeat, False
        self._report(UNSEEN)

    def pass_over(self, tensor: Tensor, name: str) -> None:
        self._report(name if self.is_fresh else f"a change in place, {name}")
        if self.is_fresh:
            offer(self.source, tensor, None, None)

    def activate(self, tensor: Tensor, run: Callable[[], Any], activation: Activation, in_place: bool) -> Any:
        source, is_next = self.source, compat.next_node_number() == self._next_node
        may_be_checkpointed = compat.saved_tensor_hooks(True) is not None
        # With no node between them, a forward and its recomputation are sure to mean the same activation.
        if not self._may_join or (may_be_checkpointed and not is_next):
            self.pass_over(tensor, activation.name)
            return run()
        self._call.was_joined = True
        self._report(activation.name, activation)
        if may_be_checkpointed and tensor.requires_grad:
            # A checkpoint knows saved tensors by their order, and its recomputation may not join. So take the turn of
            # the one tensor that each of torch's activations saves.
            tensor.new_empty(0).requires_grad_().relu()
        y = join(source, tensor, self._port, activation, in_place, is_next)
        offer(source, y, None, activation)
        if not in_place:
            Watch(source).begin(tensor)
        return y

    def add(self, z: Tensor, run: Callable[[], Any], residual: Tensor) -> Any:
        self._report("add")
        is_ordinary = type(residual) is Tensor and residual.layout == torch.strided and not residual.is_inference()
        if not is_ordinary or residual is z or (residual.shape, residual.dtype) != (z.shape, z.dtype):
            return run()
        watch, total = _Sum(self.source, self._reports, residual), run()
        return total if total is residual or total.stride() != z.stride() else watch.begin(total)


class _Sum(_Unused):
    """torch's own operations run, so a checkpoint and the other ranks see no difference."""

    def __init__(self, source: Source, reports: bool, residual: Tensor) -> None:
        self.source, self._reports = source, reports
        self._residual, self._residuals_version = residual, compat.version(residual)

    def _can_be_made(self) -> bool:
        return self.is_fresh and compat.version(self._residual) == self._residuals_version

    def pass_over(self, tensor: Tensor, name: str) -> None:
        self._report(f"add, {name}")
        if self._can_be_made():
            offer(self.source, tensor, self._residual, None)

    def activate(self, tensor: Tensor, run: Callable[[], Any], activation: Activation, in_place: bool) -> Any:
        y = run()
        # These keep only their output, which the next layer needs too. The others keep their input.
        is_joined = activation.name == "relu" or (activation.name == "leaky_relu" and in_place)
        if self._can_be_made():
            recipe = None if is_joined or y.grad_fn is None else recipe_of(self.source, self._residual, None)
            if recipe is not None:
                for slot, saved in compat.saved_as_they_are(y.grad_fn):
                    recipe.replace(slot, saved)
                    is_joined = True
            offer(self.source, y, self._residual, activation)
        self._report(f"add, {activation.name}", activation if is_joined else None)
        return y
