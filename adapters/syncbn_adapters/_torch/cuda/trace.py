"""Runs the core's functions on symbols, to get them as lines of C. That way CUDA has no second copy of the maths.

A symbol stands for one channel's value. One that still has its rank axis is an expression in the loop variable `r`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Trace:
    """The statements so far. It is also the symbols' array namespace."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._variables = 0

    def value(self, code: str) -> Symbol:
        return Symbol(self, code, per_rank=False)

    def per_rank(self, code: str) -> Symbol:
        return Symbol(self, code, per_rank=True)

    def define(self, code: str) -> Symbol:
        self._variables += 1
        self._lines.append(f"double v{self._variables} = {code};")
        return self.value(f"v{self._variables}")

    def add_up(self, code: str) -> Symbol:
        total = self.define("0")
        self._lines.append(f"for (long long r = 0; r < ranks; r++) {total} += {code};")
        return total

    def sqrt(self, symbol: Symbol) -> Symbol:
        return symbol.apply(f"sqrt({symbol})")

    def isfinite(self, symbol: Symbol) -> Symbol:
        return symbol.apply(f"isfinite({symbol})")

    def assign(self, **results: Symbol) -> str:
        """The statements that compute these variables."""
        return "\n".join([*self._lines, *(f"{name} = {symbol};" for name, symbol in results.items())])


def _binary(template: str) -> Callable[[Symbol, Any], Any]:
    return lambda self, other: self.apply(template.format(self, other), other)


class Symbol:
    def __init__(self, trace: Trace, code: str, per_rank: bool) -> None:
        self._trace = trace
        self._code = code
        self.ndim = 2 if per_rank else 1

    def __str__(self) -> str:
        return self._code

    def __bool__(self) -> bool:
        raise TypeError("the core may not branch on a value")

    def __array_namespace__(self) -> Trace:
        return self._trace

    def __getitem__(self, index: object) -> Symbol:
        return self  # the core indexes only to broadcast

    def apply(self, code: str, other: object = None) -> Symbol:
        if self.ndim == 2 or getattr(other, "ndim", 1) == 2:
            return self._trace.per_rank(f"({code})")
        return self._trace.define(code)

    def sum(self, axis: int) -> Symbol:
        assert self.ndim == 2 and axis == 0
        return self._trace.add_up(self._code)

    def all(self) -> Symbol:
        return self  # each thread has its own channels; the kernel joins their answers

    __add__, __radd__ = _binary("{0} + {1}"), _binary("{1} + {0}")
    __sub__, __rsub__ = _binary("{0} - {1}"), _binary("{1} - {0}")
    __mul__, __rmul__ = _binary("{0} * {1}"), _binary("{1} * {0}")
    __truediv__, __rtruediv__ = _binary("{0} / {1}"), _binary("{1} / {0}")
    __gt__, __eq__, __and__ = _binary("{0} > {1}"), _binary("{0} == {1}"), _binary("{0} && {1}")
