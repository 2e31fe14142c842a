"""Pickles of format 3 name this module and its function, which must therefore stay where they are."""

from __future__ import annotations

from typing import Any


def blank_holder(plain: Any, roles: object) -> Any:
    """An empty module that called a norm and its activation. They are joined without its help."""
    return plain.__new__(plain)
