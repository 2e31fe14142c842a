"""The operator behind the block, for imperative and hybridized networks alike."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import mxnet as mx
import numpy as np

from syncbn_core.scope import Scope
from syncbn_core.settings import read_settings

from .host import Formula, no_sums, quiet, read, running_moments, write
from .link import Exchanges, Link
from .mpi import RUNTIME

OP_TYPE = "syncbn_batch_norm"

Shape = Sequence[int]

_FREEING_TIME = 0.5  # seconds; operators are freed just after they finish, and nothing waits for that

# An operator's attributes are strings, so it finds its layer's link by a key.
_links: WeakValueDictionary[str, Link] = WeakValueDictionary()
_imported_links: dict[str, Link] = {}  # of exported symbols, which no block keeps alive
_has_run = threading.Event()  # any operator, since the latest fork


def describe(link: Link, scope: Scope | None, formula: Formula) -> str:
    """The operator's one attribute."""
    key = f"{link.identity.name}@{id(link):x}"
    _links[key] = link
    return json.dumps({"key": key, "name": link.identity.name, "scope": scope, **formula._asdict()})


class _Operator(mx.operator.CustomOp):  # type: ignore[misc]
    def __init__(self, link: Link, formula: Formula, shapes: Sequence[Shape], dtype: Any, context: Any) -> None:
        super().__init__()
        _has_run.set()
        self._context = context
        self._link = link
        self._formula = formula
        self._width = shapes[1][0]
        self._exchanges: Exchanges | None = None
        self._refusal: Exception | None = None
        # This runs on the user's thread, in program order; forward and backward run on the engine's threads.
        try:
            formula.check_input(link.identity, shapes[0], dtype, self._width)
            if mx.autograd.is_training():
                self._exchanges = link.begin(self._width, in_program_order=True)
        except Exception as error:
            self._refusal = error

    def forward(self, is_train: bool, req: list[str], in_data: list[Any], out_data: list[Any], aux: list[Any]) -> None:
        with _reporting_through(aux[0]), quiet():
            if self._refusal is not None:
                raise self._refusal
            x, gamma, beta = map(read, in_data)
            self._training = is_train
            if is_train:
                if self._exchanges is None:  # an executor has bound it
                    self._link.check_one_context(self, self._context)
                self._exchanges = self._exchanges or self._link.begin(self._width, in_program_order=False)
                self._moments = self._exchanges.merge(self._formula.moments(x))
                self._formula.update(aux[0], aux[1], self._moments)
            else:
                self._moments = running_moments(*aux)
            write(out_data[0], self._formula.output(x, self._moments, gamma, beta), req[0])

    def backward(
        self,
        req: list[str],
        out_grad: list[Any],
        in_data: list[Any],
        out_data: list[Any],
        in_grad: list[Any],
        aux: list[Any],
    ) -> None:
        with _reporting_through(aux[0]), quiet():
            dy, x, gamma = read(out_grad[0]), read(in_data[0]), read(in_data[1])
            local = self._formula.sums(dy, x, self._moments)
            total = self._exchanges.reduce(local) if self._training and self._exchanges else no_sums(local)
            gradients = self._formula.gradients(dy, x, gamma, self._moments, local, total)
            for array, gradient, request in zip(in_grad, gradients, req):
                write(array, gradient, request)


@contextmanager
def _reporting_through(array: Any) -> Iterator[None]:
    """Hand an error's text to whoever next waits for the operator's results, of which `array` is one.

    MXNet only prints what an operator raises, and tells the user of a failed C++ check. Its constraint check is the
    one way to fail with a text of our own; it always arrives as a ValueError.
    """
    _has_run.set()
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        with mx.np_shape(True):
            failed = mx.npx.constraint_check(mx.np.zeros(1, bool, ctx=array.context), text)
            # The engine skips this write, and passes the error on instead.
            array.as_nd_ndarray()[:] += failed.astype(array.dtype).reshape(1).as_nd_ndarray()


class _Properties(mx.operator.CustomOpProp):  # type: ignore[misc]
    def __init__(self, layer: str) -> None:
        super().__init__(need_top_grad=True)
        options = json.loads(layer)
        key, name, scope = options.pop("key"), options.pop("name"), options.pop("scope")
        self._formula = Formula(**options)
        link = _links.get(key)
        if link is None:
            link = _links[key] = _imported_links[key] = Link(name, scope, read_settings())
        self._link = link

    def list_arguments(self) -> list[str]:
        return ["data", "gamma", "beta"]

    def list_auxiliary_states(self) -> list[str]:
        return ["running_mean", "running_var"]

    def infer_shape(self, in_shape: list[Shape]) -> tuple[list[Shape], list[Shape], list[Shape]]:
        """Lets a wrong shape pass, since the text of an error raised here would be lost. The operator refuses it."""
        data, vector = in_shape[:2]
        if not vector or vector[0] < 1:
            vector = [data[self._formula.axis] if -len(data) <= self._formula.axis < len(data) else 1]
        return [data, vector, vector], [data], [vector, vector]

    def infer_type(self, in_type: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        return in_type, in_type[:1], [in_type[1]] * 2

    def declare_backward_dependency(self, out_grad: list[int], in_data: list[int], out_data: list[int]) -> list[int]:
        return [*out_grad, *in_data]

    def create_operator(self, ctx: Any, in_shapes: list[Shape], in_dtypes: list[int]) -> _Operator:
        return _Operator(self._link, self._formula, in_shapes, np.dtype(mx.nd._DTYPE_MX_TO_NP[in_dtypes[0]]), ctx)


mx.operator.register(OP_TYPE)(_Properties)


def _settle_before_fork() -> None:
    """Within a fork MXNet joins its threads, while Python holds the GIL that they need to run and free an operator."""
    try:
        mx.nd.waitall()
    finally:
        if _has_run.is_set():
            _has_run.clear()
            time.sleep(_FREEING_TIME)


os.register_at_fork(before=_settle_before_fork)


@atexit.register
def _finish_pending_operators() -> None:
    """MXNet's exit hook, which runs next, stops the threads of custom operators and only then waits for them."""
    if not hasattr(sys, "last_value"):
        mx.nd.waitall()
        return
    # An uncaught error ends this process: wait for no peer, and do not bury that error under its consequences.
    RUNTIME.abandon("this process is exiting after an error")
    with suppress(ValueError):
        mx.nd.waitall()
