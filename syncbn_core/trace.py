"""Runs the core's functions on symbols, to get them as lines of C.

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
        self._lines.append(f"for (long long r = 0; r < rows.ranks; r++) {total} += {code};")
        return total

    def sqrt(self, symbol: Symbol) -> Symbol:
        return symbol.apply(f"sqrt({symbol})")

    def isfinite(self, symbol: Symbol) -> Symbol:
        return symbol.apply(f"isfinite({symbol})")

    def function(self, name: str, parameters: str, result: Symbol) -> str:
        return self._wrap(f"double {name}({parameters})", [f"return {result};"])

    def procedure(self, name: str, parameters: str, **results: Symbol) -> str:
        """A function that gives its results through pointers, which follow `parameters`."""
        pointers = "".join(f", double *{result}" for result in results)
        stores = [f"*{result} = {symbol};" for result, symbol in results.items()]
        return self._wrap(f"void {name}({parameters}{pointers})", stores)

    def _wrap(self, signature: str, ending: list[str]) -> str:
        return "\n    ".join([f"CORE {signature} {{", *self._lines, *ending]) + "\n}\n"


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
        return self  # of one channel; the caller joins the channels' answers

    __add__, __radd__ = _binary("{0} + {1}"), _binary("{1} + {0}")
    __sub__, __rsub__ = _binary("{0} - {1}"), _binary("{1} - {0}")
    __mul__, __rmul__ = _binary("{0} * {1}"), _binary("{1} * {0}")
    __truediv__, __rtruediv__ = _binary("{0} / {1}"), _binary("{1} / {0}")
    __gt__, __eq__, __and__ = _binary("{0} > {1}"), _binary("{0} == {1}"), _binary("{0} && {1}")
