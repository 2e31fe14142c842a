"""Where every call begins. The usual one goes straight to its step, and blocks turn any other into simpler calls."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..common import compat
from ..common.checks import check_inputs, is_dtensor, is_recorded_by_xla
from ..common.inputs import Inputs, replaced
from ..fuse.fusion import IN_A_GRAPH
from .checkpoints import may_be_in_a_checkpoint
from .eager import train_eagerly
from .modes import Block, Masking, Unsynced, innermost, open_blocks, this_thread
from .record import CallRecord, begin
from .route import is_usual, route
from .stand_in import StandIn, zeros_that_expect_no_gradient
from .state import LayerState


def sync_batch_norm(state: LayerState, inputs: Inputs) -> Tensor:
    if compat.is_compiling():
        return _in_graph(state, inputs)
    return _eagerly(state, inputs)


@compat.never_compiled
def _eagerly(state: LayerState, inputs: Inputs, between_graphs: bool = False) -> Tensor:
    is_enclosed = between_graphs or this_thread.blocks or state.history.observer or may_be_in_a_checkpoint()
    if not is_enclosed and is_usual(inputs):
        state.earlier_calls.latest_spans = ()
        return train_eagerly(CallRecord(state, inputs), inputs)
    record, blocks = begin(state, inputs)
    if between_graphs:
        record.hidden_by = IN_A_GRAPH
    return _in_blocks(record, blocks, inputs) if blocks or state.history.observer else route(record, inputs)


_outside_graph = compat.outside_graphs(_eagerly)


def _in_graph(state: LayerState, inputs: Inputs) -> Tensor:
    has_operators = compat.CAN_COMPILE and not is_recorded_by_xla(inputs.x)
    takes_a_step = (inputs.training or inputs.running is None) and not compat.is_exporting()
    if is_dtensor(inputs.x) or (takes_a_step and not has_operators):
        return _outside_graph(state, inputs, True)
    # An unsynced() outside the graph is left to its operator, which knows whether it is being recomputed.
    blocks = [block for block in open_blocks(state, inputs.training) if type(block) is not Unsynced or not block.span]
    record = CallRecord(state, inputs, blocks)
    record.in_graph, record.hidden_by = has_operators, IN_A_GRAPH
    return _in_blocks(record, blocks, inputs)


def _in_blocks(record: CallRecord, blocks: Sequence[Block], inputs: Inputs) -> Tensor:
    state, x = record.state, inputs.x
    masking = innermost(blocks, Masking) if inputs.mask is None else None
    observer = state.history.observer if inputs.training else None
    if masking is not None or record.absent:
        check_inputs(state.identity, inputs)
    if masking is not None:
        inputs = replaced(inputs, mask=record.take_mask(masking, x))
    if (record.absent or observer is not None) and is_dtensor(x):
        raise TypeError(
            f"{state.identity} got a DTensor under {'absent' if record.absent else 'recalibrate'}(), which goes by "
            "each rank's own batch; pass its .to_local(). In training, mask= can leave values of a DTensor out."
        )
    stand_in = None
    if record.absent:
        stand_in = _stand_in(record, inputs, innermost(blocks, StandIn) is not None)
        inputs = replaced(inputs, x=x[:0], mask=None, residual=None if inputs.residual is None else inputs.residual[:0])
    y = route(record, inputs if observer is None else replaced(inputs, running=None))
    if observer is not None and inputs.running is not None:
        observer(inputs.x, inputs.mask, inputs.running)
    # The sum of nothing is zero, but it leads the backward pass to this rank's exchange.
    return y if stand_in is None else stand_in + y.sum()


def _stand_in(record: CallRecord, inputs: Inputs, expects_no_gradient: bool) -> Tensor:
    """The rest of the model gets values of the usual size, from this rank's batch alone: zeros might be divided by."""
    x, weight, bias, residual, mask, activation, _, eps, _, _ = inputs
    gain, shift, added = (None if tensor is None else tensor.detach() for tensor in (weight, bias, residual))
    alone = Inputs(x.detach(), gain, shift, added, mask, activation, None, eps, False)
    aside = CallRecord(record.state, alone)
    aside.in_graph = record.in_graph
    y = route(aside, alone)
    y = torch.where(y.isfinite(), y, 0)
    if not expects_no_gradient:
        return y
    named = None if record.in_graph else record.state.identity
    return y + zeros_that_expect_no_gradient(y, x, weight, named)
