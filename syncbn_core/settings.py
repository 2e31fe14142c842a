"""The environment variables. They are read when a layer is built or a group is needed, never at import."""

from __future__ import annotations

import functools
import math
import os
from typing import NamedTuple

_VARIABLES = (
    "BYTEPS_SYNC_BN_GLOBAL",
    "BYTEPS_SKIP_SYNC_BN",
    "SYNCBN_NODE",
    "SYNCBN_TIMEOUT",
    "SYNCBN_TRANSPORT",
    "SYNCBN_KERNELS",
    "SYNCBN_DEBUG",
)
_RAW_VARIABLES = tuple(map(os.fsencode, _VARIABLES))
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


class Settings(NamedTuple):
    sync_globally: bool | None  # None: nobody chose, which means node scope
    skip: bool
    node: str
    timeout: float
    transport: str
    kernels: str
    debug: bool

    def shared(self) -> dict[str, str]:
        """The variables on which all ranks must agree, in one spelling."""
        return {
            "BYTEPS_SYNC_BN_GLOBAL": str(int(bool(self.sync_globally))),
            "BYTEPS_SKIP_SYNC_BN": str(int(self.skip)),
            "SYNCBN_TIMEOUT": f"{self.timeout:g}",
            "SYNCBN_TRANSPORT": self.transport,
            "SYNCBN_KERNELS": self.kernels,
            "SYNCBN_DEBUG": str(int(self.debug)),
        }


def read_settings() -> Settings:
    # The public allgather asks on every call, and seven os.environ.get() calls take longer than its exchange.
    raw = getattr(os.environ, "_data", None) if os.supports_bytes_environ else None
    return _parse(*(map(os.environ.get, _VARIABLES) if raw is None else map(raw.get, _RAW_VARIABLES)))


@functools.lru_cache(maxsize=16)
def _parse(*values: str | bytes | None) -> Settings:
    texts = (os.fsdecode(value or "") for value in values)
    sync_globally, skip, node, timeout, transport, kernels, debug = map(_Variable, _VARIABLES, texts)
    return Settings(
        sync_globally=sync_globally.flag(),
        skip=bool(skip.flag()),
        node=node.given.strip(),
        timeout=timeout.seconds(1800.0),
        transport=transport.choice("auto", "runtime"),
        kernels=kernels.choice("auto", "native", "aten", "portable"),
        debug=bool(debug.flag()),
    )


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

    def seconds(self, default: float) -> float:
        try:
            seconds = float(self._text or default)
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise self._invalid("a positive number of seconds")
        return seconds
