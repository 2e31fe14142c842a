"""A layer's name in its model, found as it first trains. Only the Python stack leads from a layer to its model."""

from __future__ import annotations

import collections
import functools
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from torch import nn

from syncbn_core.message import Identity

from ..common import compat


class Position(NamedTuple):
    name: str
    keys: tuple[str, ...]  # from the model down, with those of its wrappers
    has_a_namesake: bool  # `convert` gave another layer of the model the same name, as if called for each head


class LayerIdentity(Identity):
    """The user's name comes first, then the one from `convert`. One that was found is not stored with the layer."""

    __slots__ = ("_in_wrapper", "_is_known_to_peers", "_is_users", "from_convert")

    def __init__(self, users: str | None, from_convert: str | None, origin: str) -> None:
        super().__init__(users or from_convert, origin)
        self._is_users, self.from_convert = bool(users), from_convert
        self._in_wrapper: Position | None = None
        self._is_known_to_peers = False

    def introduce(self, has_peers: bool) -> None:
        # A rank may make other calls by itself, and through other modules. Those must not change what its peers know.
        if self._is_users or (self._is_known_to_peers and not has_peers):
            return
        self._is_known_to_peers = has_peers
        running = next(filter(None, (_position_in(module, self) for module in _running_modules())), None)
        found = _outermost(running, self._in_wrapper)
        if found is None or not found.name or (self.from_convert and not found.has_a_namesake):
            self.name, self.is_found = self.from_convert, False
        else:
            self.name, self.is_found = found.name, True

    def __str__(self) -> str:
        if self.name is None and not compat.is_compiling():  # an error may come before its first message
            self.introduce(False)
        return super().__str__()


def name_from_wrapper(model: nn.Module) -> None:
    """Its layers then have their names even where the program calls one part of it, or a compiled function."""
    for identity, position in _positions(model).items():
        identity._in_wrapper = _outermost(position, identity._in_wrapper)


def _outermost(*positions: Position | None) -> Position | None:
    return max(filter(None, positions), key=lambda position: len(position.name), default=None)


def modules_by_name(model: nn.Module) -> Iterator[tuple[str, tuple[str, ...], nn.Module]]:
    """Each module once, with the name that it would have without wrappers, and with its keys."""
    pending: list[tuple[str, tuple[str, ...], nn.Module]] = [("", (), model)]
    seen = set()
    while pending:
        name, keys, module = entry = pending.pop()
        if module in seen:
            continue
        seen.add(module)
        yield entry
        children = [(key, child) for key, child in compat.children_of(module).items() if child is not None]
        # DDP, DeepSpeed and most others keep a model under this key. Further in, it may be anybody's.
        wraps = len(children) == 1 and (not name or isinstance(module, nn.parallel.DistributedDataParallel))
        for key, child in reversed(children):
            is_hidden = key in compat.KEYS_OF_WRAPPERS or (wraps and key == "module")
            pending.append((name if is_hidden else f"{name}.{key}" if name else key, (*keys, key), child))


def _identity_of(module: object) -> LayerIdentity | None:
    return getattr(getattr(module, "__dict__", {}).get("_syncbn"), "identity", None)


def _positions(model: nn.Module) -> dict[LayerIdentity, Position]:
    layers = [(own, name, keys) for name, keys, module in modules_by_name(model) if (own := _identity_of(module))]
    uses = collections.Counter(own.from_convert for own, _, _ in layers)
    return {own: Position(name, keys, uses[own.from_convert] > 1) for own, name, keys in layers}


_known: weakref.WeakKeyDictionary[nn.Module, dict[LayerIdentity, Position]] = weakref.WeakKeyDictionary()


def _position_in(model: nn.Module, identity: LayerIdentity) -> Position | None:
    """One walk serves all layers of a model, unless that has changed since."""
    position = _known.get(model, {}).get(identity)
    if position is None or _identity_of(_module_at(model, position.keys)) is not identity:
        _known[model] = _positions(model)
    return _known[model].get(identity)


def _module_at(model: nn.Module, keys: tuple[str, ...]) -> nn.Module | None:
    child = compat.children_of(model).get(keys[0]) if keys else model
    return _module_at(child, keys[1:]) if keys and child is not None else child


def _running_modules() -> Iterator[nn.Module]:
    """Those of which any method is running, from the outermost in."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_a_modules_method(frame.f_code):
            frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        owner = frame.f_locals.get(frame.f_code.co_varnames[0])
        if isinstance(owner, nn.Module) and compat.is_built(owner):
            yield owner


@functools.lru_cache(maxsize=1024)
def _is_a_modules_method(code: CodeType) -> bool:
    """To read any other frame's locals would keep them alive, the first batch among them, until its function ends."""
    classes = [nn.Module]
    seen: set[type] = set()
    while classes and code.co_argcount:
        cls = classes.pop()
        for owner in set(cls.__mro__) - seen:
            seen.add(owner)
            method = vars(owner).get(code.co_name)
            if inspect.isfunction(method) and getattr(inspect.unwrap(method), "__code__", None) == code:
                return True
        classes += type.__subclasses__(cls)
    return False
