"""From a layer's call to the path that serves it: eval, tracing, torch.compile or the eager operator."""

from __future__ import annotations

import torch
from torch import Tensor

from ..common import compat
from ..common.activation import Activation, activate
from ..common.checks import check_extras, check_input, is_dtensor
from ..common.compat import CAN_COMPILE, is_compiling
from ..common.inputs import Running
from ..common.plain import plain_batch_norm
from .dtensor import run_on_local_tensors
from .eager import train_eagerly
from .evaluate import evaluate
from .modes import switch
from .state import LayerState

_train_outside_graph = compat.outside_graphs(train_eagerly)
_train = train_eagerly if CAN_COMPILE else _train_outside_graph
_run_on_local_tensors = compat.outside_graphs(run_on_local_tensors)
if CAN_COMPILE:
    from .compiled import train_in_graph


def sync_batch_norm(
    state: LayerState,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    training: bool,
    eps: float,
    mask: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
) -> Tensor:
    """With `training` false it uses `running`, or this rank's batch where there are no running statistics."""
    tracing, compiling = torch.jit.is_tracing(), is_compiling()
    is_bare = training and mask is None and residual is None and not tracing and not compiling and type(x) is Tensor
    if is_bare and x.numel() and not x.is_meta and not compat.dispatch_modes():  # the usual call; its plan checks it
        return _train(state, x, weight, bias, None, None, running, eps, activation, not switch.unsynced)
    if not tracing:  # the tracer turns sizes into tensors, and warns of every test on them
        vectors = (weight, bias) if running is None else (weight, bias, running.mean, running.var)
        check_input(state.identity, x, vectors, eps)
        if mask is not None or residual is not None:
            check_extras(state.identity, x, mask, residual, activation is not None)
    if is_dtensor(x):
        arguments = state, x, weight, bias, running, training, eps, mask, residual, activation
        return _run_on_local_tensors(sync_batch_norm, *arguments, tracing or _leaves_this_process(x, compiling))
    if not training and running is not None:
        if not compiling:
            state.seen.add(x.dim() if mask is None and residual is None else None)
        y = evaluate(x, weight, bias, running, eps, mask)
    elif tracing or _leaves_this_process(x, compiling) or not x.shape[1] or _evaluates_under_a_transform(training):
        mean, var, counter, momentum = running or (None, None, None, None)
        y = plain_batch_norm(x, mean, var, counter, weight, bias, True, momentum, eps, mask)
    else:
        train = _train
        if compiling:
            train = _train_outside_graph if state.runtime.is_lazy else train_in_graph
        synced = training and not switch.unsynced
        if residual is None or residual.dtype == x.dtype:
            return train(state, x, weight, bias, residual, mask, running, eps, activation, synced)
        y = train(state, x, weight, bias, None, mask, running, eps, None, synced)  # the sum has a wider dtype
    if residual is not None:
        y = y + residual
    return y if activation is None else activate(y, *activation)


def _evaluates_under_a_transform(training: bool) -> bool:
    """torch.func and forward-mode AD cannot see through our operator, and need not where it would send nothing."""
    if training or is_compiling():
        return False
    return compat.is_under_functorch() or compat.forward_ad_state["_current_level"] >= 0


def _leaves_this_process(x: Tensor, compiling: bool) -> bool:
    """Under export or make_fx, and on tensors that have only a shape, there is nothing to synchronise."""
    if compiling:
        return compat.is_exporting()
    if compat.dispatch_modes() and compat.is_recorded_by_make_fx():
        return True  # such a tracer would see our outputs allocated, but not written
    return x.is_meta or compat.is_fake(x)
