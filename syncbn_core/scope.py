"""From flags and arguments to groups of ranks."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence
from typing import Literal, Union

from .settings import Scope as Scope
from .settings import Settings

Ranks = tuple[int, ...]
# "auto" is only ever a runtime's default: the node, or all ranks where every node has one.
ScopeInForce = Union[Scope, Literal["auto"]]

_CHOICES = "pass 'node', 'global' or a number of consecutive ranks (0 for all)"


def check_scope(scope: object) -> Scope:
    """`scope` in its one spelling, or an error."""
    if isinstance(scope, str):
        if scope not in ("node", "global"):
            raise ValueError(f"unknown scope {scope!r}; {_CHOICES}")
        return "node" if scope == "node" else "global"
    if isinstance(scope, bool) or not isinstance(scope, numbers.Integral):
        raise TypeError(f"scope={scope!r} is a {type(scope).__name__}; {_CHOICES}")
    if scope < 0:
        raise ValueError(f"scope={scope} is negative; {_CHOICES}")
    return int(scope) or "global"


def resolve_scope(scope: Scope | None, settings: Settings, default: ScopeInForce = "global") -> ScopeInForce:
    """The skip flag wins over an argument, an argument over the other variables, and those over the `default`."""
    if settings.skip:
        return 1
    if scope is not None:
        return check_scope(scope)
    return settings.chosen_scope or default


def check_divides(scope: ScopeInForce, world_size: int, source: str = "scope") -> None:
    """`source` is the argument or variable that gave the scope."""
    if isinstance(scope, int) and world_size % scope:
        sizes = ", ".join(str(size) for size in range(1, world_size + 1) if world_size % size == 0)
        raise ValueError(f"{source}={scope} does not divide the job's {world_size} ranks; choose one of {sizes}")


def settle(scope: ScopeInForce, nodes: Sequence[Hashable]) -> Scope:
    """What it comes to on these nodes."""
    if scope == "auto":
        return "node" if len(set(nodes)) < len(nodes) else "global"
    return scope


def partition(scope: ScopeInForce, nodes: Sequence[Hashable]) -> list[Ranks]:
    """All groups of the job, by lowest rank. `nodes[rank]` names each rank's node."""
    check_divides(scope, len(nodes))
    scope = settle(scope, nodes)
    groups: dict[Hashable, list[int]] = {}
    for rank, node in enumerate(nodes):
        key = rank // scope if isinstance(scope, int) else node if scope == "node" else None
        groups.setdefault(key, []).append(rank)
    return [tuple(ranks) for ranks in groups.values()]


def find_surprise(scope: ScopeInForce, groups: Sequence[Ranks], settings: Settings) -> str | None:
    """A warning if node scope leaves every rank of a job alone."""
    if scope != "node" or len(groups) == 1 or any(len(group) > 1 for group in groups):
        return None
    # Advise the variable that is in use, since the other would contradict it.
    variable = "BYTEPS_SYNC_BN_GLOBAL=1" if settings.scope is None else "SYNCBN_SCOPE=global"
    return (
        f"nothing is synchronised: the scope is the node, and each of this job's {len(groups)} nodes has one rank. "
        f"Set {variable} or pass scope='global'. If that is intended, pass scope=1."
    )
