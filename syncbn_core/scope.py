"""From flags and arguments to groups of ranks."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence

from .settings import Scope as Scope
from .settings import Settings

Ranks = tuple[int, ...]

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


def resolve_scope(scope: Scope | None, settings: Settings) -> Scope:
    """The scope in force: the skip flag wins over an argument, and an argument over the other variables."""
    if settings.skip:
        return 1
    if scope is not None:
        return check_scope(scope)
    return settings.default_scope


def check_divides(scope: Scope, world_size: int, source: str = "scope") -> None:
    """`source` is the argument or variable that gave the scope."""
    if isinstance(scope, int) and world_size % scope:
        sizes = ", ".join(str(size) for size in range(1, world_size + 1) if world_size % size == 0)
        raise ValueError(f"{source}={scope} does not divide the job's {world_size} ranks; choose one of {sizes}")


def partition(scope: Scope, nodes: Sequence[Hashable]) -> list[Ranks]:
    """All groups of the job, by lowest rank. `nodes[rank]` names each rank's node."""
    check_divides(scope, len(nodes))
    groups: dict[Hashable, list[int]] = {}
    for rank, node in enumerate(nodes):
        key = rank // scope if isinstance(scope, int) else node if scope == "node" else None
        groups.setdefault(key, []).append(rank)
    return [tuple(ranks) for ranks in groups.values()]


def find_surprise(groups: Sequence[Ranks], argument: Scope | None, settings: Settings, frameworks: str) -> str | None:
    """A warning if node scope's groups may not be what the user expects."""
    if len(groups) == 1:
        return None
    if all(len(group) == 1 for group in groups):
        # Advise the variable that is in use, since the other would contradict it.
        variable = "BYTEPS_SYNC_BN_GLOBAL=1" if settings.scope is None else "SYNCBN_SCOPE=global"
        return (
            f"nothing is synchronised: the scope is the node, and each of this job's {len(groups)} nodes has one rank. "
            f"Set {variable} or pass scope='global'. If that is intended, pass scope=1."
        )
    if argument is not None or settings.chooses_scope:
        return None
    return (
        f"syncbn synchronises within each of this job's {len(groups)} nodes (node scope), whereas {frameworks} "
        "layer would span all ranks. Set BYTEPS_SYNC_BN_GLOBAL=1 for that, or =0 to keep this, or pass scope=."
    )
