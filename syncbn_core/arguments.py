"""Checks of arguments that every framework's layer has."""

from __future__ import annotations

import numbers

import numpy as np


def check_flags(**flags: object) -> None:
    """Python would take "no" for true."""
    for name, value in flags.items():
        if not isinstance(value, (numbers.Integral, np.bool_)) or value not in (0, 1):
            raise TypeError(f"{name}={value!r} is not a bool; pass True or False")
