"""A tensor that tells of its next use.

It is an ordinary tensor with its own values and history, so whatever gets past `__torch_function__`, as TorchScript and
C++ do, gets the right ones. Only its class is ours, and any use but a look at its shape or the like gives torch's back.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from ..common import compat
from ..common.calls import as_called, name_of
from .operations import READ_NO_VALUES

Run = functools.partial[Any]  # the program's call, with its arguments
_WATCH = "_syncbn_watch"  # among the tensor's attributes


class Watch:
    def begin(self, tensor: Tensor) -> Tensor:
        compat.let_graphs_take(Watched)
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


class OnNextUse(Watch):
    def __init__(self, action: Callable[[Tensor], None]) -> None:
        self._action = action

    def end(self, tensor: Tensor) -> None:
        self._action(tensor)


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
    function, kwargs = as_called(caller, function, args, kwargs)
    name = name_of(function)
    is_a_look = name in READ_NO_VALUES and len(types) == 1 and "out" not in kwargs
    tensors = [] if is_a_look else list(_watched_among((*args, *kwargs.values())))
    if not tensors:  # or they are in something that we cannot open
        with compat.without_subclass_overrides():
            return function(*args, **kwargs)
    watch = _end_watch(tensors[0])
    for other in tensors[1:]:
        _end_watch(other).pass_over(other, name)
    return watch.use(tensors[0], name, functools.partial(function, *args, **kwargs))


def _watched_among(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if type(value) is Watched:
            yield value
        elif isinstance(value, (list, tuple, dict)):
            yield from _watched_among(value.values() if isinstance(value, dict) else value)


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


def plain_for_hooks(layer: Any, output: Any) -> None:
    """As a fused layer returns. A forward hook may go by the class of what it is given, as DeepSpeed's do."""
    if type(output) is Watched and compat.shows_output_to_hooks(layer):
        _give_up(output, "a forward hook")
