"""Batch norm over the contexts of one process."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import mxnet as mx

from syncbn_core import merge_moments, reduce_gradient_sums
from syncbn_core.settings import read_settings

from .block import SyncBatchNorm, formula_of
from .host import Formula, plain, quiet, read, write
from .mpi import RUNTIME

_OP_TYPE = "syncbn_cross_device_batch_norm"


def cross_device_batch_norm(inputs: Sequence[Any], layer: Any) -> list[Any]:
    """Apply a `gluon.nn.BatchNorm` to the shards of one batch, on any contexts, with the statistics of them all.

    Each output is on its input's context, and each context's gamma and beta get that shard's share of the gradient,
    which a `Trainer` sums. Differentiate all shards in one call: `autograd.backward(losses)`.
    """
    _check_arguments(inputs, layer)
    if not mx.autograd.is_training() or layer._kwargs["use_global_stats"] or read_settings().skip:
        return [layer(x) for x in inputs]
    if isinstance(layer, SyncBatchNorm) and (world := RUNTIME.world()) is not None and world.size > 1:
        raise ValueError(
            f"layer '{layer.name}' would not be synchronised with the other ranks: cross_device_batch_norm stays "
            "within this process. Call the layer itself, on one context, or pass a gluon.nn.BatchNorm."
        )
    try:
        layer.gamma.list_data()
    except mx.gluon.parameter.DeferredInitializationError:
        with mx.autograd.pause():
            layer(max(inputs, key=lambda x: x.size))

    # An operator has one context. These copies are recorded, so the gradients find their way back.
    arrays = [
        array.as_nd_ndarray().as_in_context(mx.cpu())
        for x in inputs
        for array in (plain(x), layer.gamma.data(x.context), layer.beta.data(x.context))
    ]
    replicas = [layer.running_mean.list_data(), layer.running_var.list_data()]
    with mx.autograd.pause():
        running = [first.as_nd_ndarray().copyto(mx.cpu()) for first, *_ in replicas]
    outputs = mx.nd.Custom(
        *arrays, *running, op_type=_OP_TYPE, shards=len(inputs), formula=json.dumps(formula_of(layer))
    )
    with mx.autograd.pause():
        for updated, copies in zip(running, replicas):
            for copy in copies:
                updated.copyto(copy.as_nd_ndarray())
    outputs = [plain(y.as_in_context(x.context)) for x, y in zip(inputs, outputs if len(inputs) > 1 else [outputs])]
    return [y.as_np_ndarray() if isinstance(x, mx.np.ndarray) else y for x, y in zip(inputs, outputs)]


class _Operator(mx.operator.CustomOp):  # type: ignore[misc]
    """Not an `autograd.Function`, whose backward drops every gradient after the first one that is not needed."""

    def __init__(self, formula: Formula) -> None:
        super().__init__()
        self._formula = formula

    def forward(self, is_train: bool, req: list[str], in_data: list[Any], out_data: list[Any], aux: list[Any]) -> None:
        formula = self._formula
        shards = _by_shard([read(array) for array in in_data])
        with quiet():
            self._moments = merge_moments([formula.moments(x) for x, _, _ in shards])
            formula.update(aux[0], aux[1], self._moments)
            for (x, gamma, beta), output, request in zip(shards, out_data, req):
                write(output, formula.output(x, self._moments, gamma, beta), request)

    def backward(
        self,
        req: list[str],
        out_grad: list[Any],
        in_data: list[Any],
        out_data: list[Any],
        in_grad: list[Any],
        aux: list[Any],
    ) -> None:
        formula, moments = self._formula, self._moments
        shards = [(read(dy), read(x), read(gamma)) for dy, (x, gamma, _) in zip(out_grad, _by_shard(in_data))]
        with quiet():
            shares = [formula.sums(dy, x, moments) for dy, x, _ in shards]
            total = reduce_gradient_sums(shares)
            gradients = (
                gradient
                for shard, share in zip(shards, shares)
                for gradient in formula.gradients(*shard, moments, share, total)
            )
            for array, gradient, request in zip(in_grad, gradients, req):
                write(array, gradient, request)


def _by_shard(arguments: list[Any]) -> list[tuple[Any, Any, Any]]:
    """(x, gamma, beta) of each shard."""
    return list(zip(arguments[0::3], arguments[1::3], arguments[2::3]))


class _Properties(mx.operator.CustomOpProp):  # type: ignore[misc]
    def __init__(self, shards: str, formula: str) -> None:
        super().__init__(need_top_grad=True)
        self._shards = range(int(shards))
        self._formula = Formula(*json.loads(formula))

    def list_arguments(self) -> list[str]:
        return [f"{name}{shard}" for shard in self._shards for name in ("data", "gamma", "beta")]

    def list_outputs(self) -> list[str]:
        return [f"output{shard}" for shard in self._shards]

    def list_auxiliary_states(self) -> list[str]:
        return ["running_mean", "running_var"]

    def infer_shape(self, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Each output is like its x, and the running statistics are like gamma."""
        return inputs, inputs[0::3], [inputs[1]] * 2

    infer_type = infer_shape

    def declare_backward_dependency(self, out_grad: list[int], in_data: list[int], out_data: list[int]) -> list[int]:
        return [*out_grad, *in_data]

    def create_operator(self, ctx: Any, in_shapes: list[Any], in_dtypes: list[int]) -> _Operator:
        return _Operator(self._formula)


mx.operator.register(_OP_TYPE)(_Properties)


def _check_arguments(inputs: Any, layer: Any) -> None:
    if not isinstance(layer, mx.gluon.nn.BatchNorm):
        raise TypeError(f"layer must be a gluon.nn.BatchNorm, which holds the parameters, got {type(layer).__name__}")
    if not isinstance(inputs, (list, tuple)) or not all(isinstance(x, mx.nd.NDArray) for x in inputs):
        raise TypeError(
            "inputs must be a list of NDArrays, as gluon.utils.split_and_load() gives; "
            "call this from a Block, outside any hybridized part"
        )
    if not inputs:
        raise ValueError("inputs is empty; pass one array for each shard")
    formula, width = formula_of(layer), layer.gamma.shape[0]
    for x in inputs:
        formula.check_input(f"layer '{layer.name}'", x.shape, x.dtype, width)
        width = x.shape[formula.axis]
        if x.context not in layer.gamma.list_ctx():
            raise ValueError(
                f"layer '{layer.name}' is on {layer.gamma.list_ctx()}, but an input is on {x.context}; "
                "initialise it on every input's context"
            )
