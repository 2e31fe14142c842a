"""The environment variables. They are read when a layer is built or a group is needed, never at import."""

from __future__ import annotations

import difflib
import functools
import math
import os
from typing import Literal, NamedTuple, Union

Scope = Union[Literal["node", "global"], int]

_VARIABLES = (
    "BYTEPS_SYNC_BN_GLOBAL",
    "BYTEPS_SKIP_SYNC_BN",
    "SYNCBN_NODE",
    "SYNCBN_TIMEOUT",
    "SYNCBN_TRANSPORT",
    "SYNCBN_KERNELS",
    "SYNCBN_DEBUG",
    "SYNCBN_SCOPE",
)
_RAW_VARIABLES = tuple(map(os.fsencode, _VARIABLES))
_OUR_PREFIXES = ("SYNCBN_", "BYTEPS_SYNC_BN", "BYTEPS_SKIP_SYNC")
_OF_BUILDS = ("SYNCBN_CFLAGS", "SYNCBN_CACHE")
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")
_MOST_DIGITS = 9  # of a group's size, which must fit in a set-up note


class Settings(NamedTuple):
    """MXNet's pickles hold these by position, so a new field goes last and has a default."""

    sync_globally: bool | None  # None: unset
    skip: bool
    node: str
    timeout: float
    transport: str
    kernels: str
    debug: bool
    scope: Scope | None = None

    @property
    def chosen_scope(self) -> Scope | None:
        """That of a layer which was given none, if a variable says."""
        if self.scope is not None or self.sync_globally is None:
            return self.scope
        return "global" if self.sync_globally else "node"

    def shared(self) -> dict[str, str]:
        """The variables on which all ranks must agree, in one spelling."""
        return {
            "BYTEPS_SYNC_BN_GLOBAL": "unset" if self.sync_globally is None else str(int(self.sync_globally)),
            "SYNCBN_SCOPE": str(self.chosen_scope or "unset"),
            "BYTEPS_SKIP_SYNC_BN": str(int(self.skip)),
            "SYNCBN_TIMEOUT": f"{self.timeout:g}",
            "SYNCBN_TRANSPORT": self.transport,
            "SYNCBN_KERNELS": self.kernels,
            "SYNCBN_DEBUG": str(int(self.debug)),
        }


def read_settings() -> Settings:
    # The public allgather asks on every call, and eight os.environ.get() calls take longer than its exchange.
    raw = getattr(os.environ, "_data", None) if os.supports_bytes_environ else None
    return _parse(*(map(os.environ.get, _VARIABLES) if raw is None else map(raw.get, _RAW_VARIABLES)))


def find_misspellings() -> list[str]:
    """A warning for each variable that looks like one of ours and is none."""
    return [
        f"syncbn ignores the variable {name}, which it does not know. "
        f"Did you mean {difflib.get_close_matches(name, _VARIABLES, cutoff=0)[0]}?"
        for name in sorted(os.environ)
        if name.startswith(_OUR_PREFIXES) and name not in _VARIABLES + _OF_BUILDS
    ]


@functools.lru_cache(maxsize=16)
def _parse(*values: str | bytes | None) -> Settings:
    texts = (os.fsdecode(value or "") for value in values)
    sync_globally, skip, node, timeout, transport, kernels, debug, scope = map(_Variable, _VARIABLES, texts)
    settings = Settings(
        sync_globally=sync_globally.flag(),
        skip=bool(skip.flag()),
        node=node.given.strip(),
        timeout=timeout.seconds(1800.0),
        transport=transport.choice("auto", "runtime"),
        kernels=kernels.choice("auto", "native", "aten", "portable"),
        debug=bool(debug.flag()),
        scope=scope.scope(),
    )
    by_flag = "global" if settings.sync_globally else "node"
    if settings.sync_globally is not None and settings.chosen_scope != by_flag:
        raise ValueError(
            f"SYNCBN_SCOPE={scope.given!r} contradicts BYTEPS_SYNC_BN_GLOBAL={sync_globally.given!r}, which asks for "
            f"{by_flag} scope; unset one of them"
        )
    return settings


class _Variable:
    def __init__(self, name: str, given: str) -> None:
        self._name = name
        self.given = given
        self._text = self.given.strip().lower()

    def _invalid(self, remedy: str) -> ValueError:
        return ValueError(f"{self._name}={self.given!r} is not understood; set it to {remedy}, or unset it")

    def flag(self) -> bool | None:
        if self._text and self._text not in _TRUE + _FALSE:
            raise self._invalid("1/0, true/false, yes/no or on/off")
        return self._text in _TRUE if self._text else None

    def choice(self, *choices: str) -> str:
        if self._text and self._text not in choices:
            raise self._invalid("one of " + ", ".join(choices))
        return self._text or choices[0]

    def scope(self) -> Scope | None:
        if not self._text:
            return None
        if self._text == "node":
            return "node"
        if self._text == "global":
            return "global"
        if not self._text.isdecimal() or len(self._text) > _MOST_DIGITS:
            raise self._invalid("node, global or a number of consecutive ranks")
        return int(self._text) or "global"

    def seconds(self, default: float) -> float:
        try:
            seconds = float(self._text or default)
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise self._invalid("a positive number of seconds")
        return seconds
