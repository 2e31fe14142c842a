"""The environment variables. They are read when a layer is built or a group is needed, never at import."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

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
    return Settings(
        sync_globally=_flag("BYTEPS_SYNC_BN_GLOBAL"),
        skip=bool(_flag("BYTEPS_SKIP_SYNC_BN")),
        node=os.environ.get("SYNCBN_NODE", "").strip(),
        timeout=_seconds("SYNCBN_TIMEOUT", 1800.0),
        transport=_choice("SYNCBN_TRANSPORT", "auto", "runtime"),
        kernels=_choice("SYNCBN_KERNELS", "auto", "native", "aten", "portable"),
        debug=bool(_flag("SYNCBN_DEBUG")),
    )


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def _invalid(variable: str, remedy: str) -> ValueError:
    return ValueError(f"{variable}={os.environ[variable]!r} is not understood; set it to {remedy}, or unset it")


def _flag(variable: str) -> bool | None:
    text = _text(variable)
    if text and text not in _TRUE + _FALSE:
        raise _invalid(variable, "1/0, true/false, yes/no or on/off")
    return text in _TRUE if text else None


def _choice(variable: str, *choices: str) -> str:
    text = _text(variable) or choices[0]
    if text not in choices:
        raise _invalid(variable, "one of " + ", ".join(choices))
    return text


def _seconds(variable: str, default: float) -> float:
    try:
        seconds = float(_text(variable) or default)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise _invalid(variable, "a positive number of seconds")
    return seconds
