"""A tensor that tells of its next use.

It is an ordinary tensor with its own values and history, so whatever gets past `__torch_function__`, as TorchScript and
C++ do, gets the right ones. Only its class is ours, and any use but a look at its shape or the like gives torch's back.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor

from ..common import compat
from ..common.calls import as_called
from .operations import READ_NO_VALUES

Run = functools.partial[Any]  # the program's call, with its arguments
_WATCH = "_syncbn_watch"  # among the tensor's attributes


class Watch:
    def begin(self, tensor: Tensor) -> Tensor:
        _let_graphs_take_it("torch._dynamo" in sys.modules)
        vars(tensor)[_WATCH] = self
        tensor.__class__ = Watched
        return tensor

    def end(self, tensor: Tensor) -> None:
        """One of the next two follows."""

    def pass_over(self, tensor: Tensor, name: str) -> None:
        """torch is about to run the operation of this name on it."""

    def use(self, tensor: Tensor, name: str, run: Run) -> Any:
        """The operation's result. Only the first of the watched tensors among its arguments is asked."""
        self.pass_over(tensor, name)
        return run()


class OnNextUse(functools.partial[None], Watch):
    """A function and its arguments but for the last, which is the tensor."""

    end = functools.partial.__call__


@functools.cache
def _let_graphs_take_it(_has_dynamo: bool) -> None:
    compat.let_graphs_take(Watched)


class Watched(Tensor):
    @classmethod
    @compat.not_compiled_alone
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.is_compiling():  # an eager layer's output has entered a graph
            compat.let_graphs_take(Watched)
            with compat.without_subclass_overrides():
                return function(*args, **(kwargs or {}))
        return _dispatch(sys._getframe(1), function, types, args, kwargs or {})


@compat.never_compiled
def _dispatch(caller: FrameType, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    function, name, kwargs = as_called(caller, function, args, kwargs)
    is_a_look = name in READ_NO_VALUES and len(types) == 1 and "out" not in kwargs
    tensors = [] if is_a_look else _watched_among((*args, *kwargs.values()))
    if not tensors:  # or they are in something that we cannot open
        with compat.without_subclass_overrides():
            return function(*args, **kwargs)
    watch = _end_watch(tensors[0])
    for other in tensors[1:]:
        _end_watch(other).pass_over(other, name)
    return watch.use(tensors[0], name, functools.partial(function, *args, **kwargs))


def _watched_among(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if type(value) is Watched:
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += _watched_among(value.values() if isinstance(value, dict) else value)
    return found


_NO_WATCH = Watch()


def _end_watch(tensor: Tensor) -> Watch:
    """Of threads that use it at once, only one gets its watch."""
    tensor.__class__ = Tensor
    watch: Watch = vars(tensor).pop(_WATCH, _NO_WATCH)
    watch.end(tensor)
    return watch


@compat.never_compiled
def _give_up(tensor: Tensor, name: str) -> None:
    _end_watch(tensor).pass_over(tensor, name)


def make_plain_for_a_hook(output: Any) -> None:
    """As a fused layer returns. A forward hook may go by the class of what it is given, as DeepSpeed's do."""
    if type(output) is Watched:
        _give_up(output, "a forward hook")
