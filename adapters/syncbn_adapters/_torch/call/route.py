"""From a call to the path that serves it: the eager step, a graph's operators, eval mode or plain torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ...plain import plain_batch_norm
from ..common import compat
from ..common.activation import activate
from ..common.checks import check_inputs, check_transforms, is_dtensor, is_recorded_by_xla
from ..common.inputs import Inputs, replaced
from ..common.layout import holds_its_values
from .dtensor import run_on_local_tensors
from .eager import train_eagerly
from .evaluate import evaluate
from .record import CallRecord

if compat.CAN_COMPILE:
    from .compiled import checked_in_graph, train_in_graph


def is_usual(inputs: Inputs) -> bool:
    """It trains on ordinary tensors, with nobody looking on. Its plan checks the rest."""
    x, residual = inputs.x, inputs.residual
    return (
        inputs.training
        and type(x) is Tensor
        and (residual is None or (type(residual) is Tensor and residual.dtype is x.dtype))
        and not (compat.is_observed() or torch.is_inference_mode_enabled())
        and (x.is_cpu or x.is_cuda)
        and x.numel() > 0
    )


def route(record: CallRecord, inputs: Inputs) -> Tensor:
    x, weight, bias, residual, mask, activation, running, eps, training, _ = inputs
    compiling = compat.is_compiling()
    if not (compiling or record.in_graph) and is_usual(inputs):
        return train_eagerly(record, inputs)
    tracing = not compiling and compat.is_tracing()
    state = record.state
    if not tracing:  # the tracer turns sizes into tensors, and warns of every test on them
        check_inputs(state.identity, inputs)
    is_traced = tracing or leaves_this_process(x, compiling)
    if is_dtensor(x):
        return run_on_local_tensors(route, record, inputs, is_traced)
    if not training and running is not None:
        if not compiling:
            state.plans.note_form(inputs)
        elif record.in_graph and state.masks.were_used and torch.is_grad_enabled() and not is_traced:
            running = checked_in_graph(state, running)
        y = evaluate(x, weight, bias, running, eps, mask)
    # torch.func and forward-mode AD cannot see through our operator, and need not where it would send nothing.
    elif is_traced or not x.shape[1] or (not (training or compiling) and compat.is_under_a_transform()):
        if training and not is_traced:  # it has no channels, and a peer that has some must hear of that
            route(record, Inputs(torch.empty(0, 1, dtype=x.dtype, device=x.device), None, None, None, None, None))
        mean, var, counter, momentum = running or (None, None, None, None)
        y = plain_batch_norm(x, mean, var, counter, weight, bias, True, momentum, eps, mask)
    else:
        train = train_in_graph if record.in_graph else _train_outside_graph if compiling else _train_with_care
        if residual is None or residual.dtype == x.dtype:
            return train(record, inputs)
        y = train(record, replaced(inputs, residual=None, activation=None))  # the sum has a wider dtype
    if residual is not None:
        y = y + residual
    return y if activation is None else activate(y, *activation)


def leaves_this_process(x: Tensor, compiling: bool) -> bool:
    """Under export or make_fx, and on tensors that have only a shape, there is nothing to synchronise."""
    if compiling:
        return compat.is_exporting()
    if compat.dispatch_modes() and compat.is_recorded_by_make_fx():
        return True  # such a tracer would see our outputs allocated, but not written
    return x.is_meta or compat.is_fake(x)


def _train_with_care(record: CallRecord, inputs: Inputs) -> Tensor:
    """For subclasses, transforms and dispatch modes."""
    operands = inputs.x, inputs.residual
    if (type(inputs.x) is not Tensor or inputs.residual is not None) and has_torch_function(operands):
        # A subclass such as MONAI's then gives the result its class and metadata, as it does for F.batch_norm.
        def batch_norm(x: Tensor, residual: Tensor | None) -> Tensor:
            if type(x) is not Tensor:
                record.hidden_by = f"it is a {type(x).__name__}"
            x, residual = _undressed(x), residual if residual is None else _undressed(residual)
            return _train_with_care(record, replaced(inputs, x=x, residual=residual))

        return handle_torch_function(batch_norm, operands, *operands)
    if compat.is_under_a_transform():
        check_transforms(record.state.identity, *inputs[:4])
    with compat.hidden_from_selective_checkpoints():
        if record.state.fusion is not None:
            record.hidden_by = record.hidden_by or _obstacle_to_joining(record, inputs.x)
        return train_eagerly(record, inputs)


def _obstacle_to_joining(record: CallRecord, x: Tensor) -> str | None:
    if record.absent:
        return "this rank is absent"
    if type(x) not in (Tensor, torch.nn.Parameter):
        return f"it is a {type(x).__name__}"
    if is_recorded_by_xla(x):
        return "the device's compiler fuses it"
    return "inference or a dispatch mode" if compat.dispatch_modes() or torch.is_inference_mode_enabled() else None


_train_outside_graph = compat.outside_graphs(_train_with_care)


def _undressed(tensor: Tensor) -> Tensor:
    """Otherwise the subclass would be saved for backward, and see each operation there."""
    return tensor.as_subclass(Tensor) if type(tensor) is not Tensor and holds_its_values(tensor) else tensor
