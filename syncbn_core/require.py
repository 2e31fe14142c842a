"""Importing a framework or a runtime, with an error that says how to get it."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, remedy: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"syncbn needs {module} here, which cannot be imported ({error}). {remedy}") from error
