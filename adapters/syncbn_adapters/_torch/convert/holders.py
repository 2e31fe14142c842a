"""The class that `fuse` gives a module which holds a norm and its activation: its own, but running them as a chain."""

from __future__ import annotations

import functools
import inspect
from types import FunctionType
from typing import Any

from torch import nn

from .chains import Chain, run_chain
from .rewrite import RUN_CHAIN, Site, rewrite

Roles = tuple[tuple[str, str], ...]  # children's names, each with a role of `rewrite`

# A class with one of these cares about its identity or about its subclasses.
_PARTICULAR = ("__new__", "__reduce__", "__reduce_ex__", "__init_subclass__")


def unfused_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_unfused_class", type(module))


def is_sequential(cls: type[nn.Module]) -> bool:
    return cls.forward is nn.Sequential.forward


@functools.cache
def holder_class(plain: Any, roles: Roles) -> Any:
    """`plain` itself where it has no chain, or may not be subclassed."""
    if any(name in vars(base) for base in plain.__mro__[:-1] for name in _PARTICULAR):
        return plain
    members: dict[str, Any] = {}
    sites: list[Site] = []
    for name in dir(plain):
        method = inspect.getattr_static(plain, name, None)
        if isinstance(method, FunctionType):
            new, found = rewrite(method, dict(roles))
            members.update({name: new} if found else {})
            sites += found
    if is_sequential(plain):
        members["forward"] = _run_in_sequence
    if not members:
        return plain

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank_holder, (plain, roles), *object.__reduce_ex__(module, 2)[2:]

    members.update({RUN_CHAIN: staticmethod(run_chain)}, __reduce_ex__=reduce, _unfused_class=plain, _sites=sites)
    # Libraries find blocks by their class's name.
    members.update(__module__=plain.__module__, __qualname__=plain.__qualname__, __doc__=plain.__doc__)
    return type(plain)(plain.__name__, (plain,), members)


def _run_in_sequence(self: nn.Sequential, input: Any) -> Any:
    return run_chain(list(self), input)


def blank_holder(plain: Any, roles: Roles) -> Any:
    """Pickles of format 3 call this, so it must keep its name and its module."""
    return plain.__new__(holder_class(plain, roles))


def chains_of(module: Any, cls: Any) -> list[Chain]:
    """Those that `module` runs if it has this class."""
    if "forward" in vars(module):
        return []
    chains: list[Chain] = [list(module)] if cls.forward is _run_in_sequence else []
    for site in cls._sites if hasattr(cls, RUN_CHAIN) else ():
        calls: list[Any] = [getattr(module, call, None) if isinstance(call, str) else call for call in site]
        chains.append(calls)
    return chains
