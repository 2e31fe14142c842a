"""A layer's call under `absent`, `masked` or `recalibrate`, in terms of ordinary calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Union

import torch
from torch import Tensor

from ..common.activation import Activation
from ..common.checks import check_extras, check_input, is_dtensor
from ..common.compat import is_compiling
from ..common.inputs import Running
from .replay import Absence, Circumstance
from .route import sync_batch_norm
from .stand_in import StandIn, zeros_that_expect_no_gradient
from .state import LayerState

MaskSource = Union[Tensor, Callable[[str, Tensor], "Tensor | None"]]


class Masking(Circumstance):
    """One `masked` block, for one layer."""

    def __init__(self, block: Circumstance, source: MaskSource, name: str) -> None:
        self.is_open, self.checkpoints, self.repeating = True, block.checkpoints, block.repeating
        self._source = source
        self._name = name

    def mask_for(self, state: LayerState, x: Tensor) -> Tensor | None:
        check_input(state.identity, x, (), 0.0)
        mask = self._source if isinstance(self._source, Tensor) else self._source(self._name, x)
        try:
            check_extras(state.identity, x, mask, None, False)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"the mask of masked() does not fit layer '{self._name}', whose input has shape {tuple(x.shape)}: "
                f"{error}. Where layers need different masks, pass a function (name, input) -> mask or None."
            ) from None
        return mask


def sync_batch_norm_in_circumstances(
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
    circumstances = state.circumstances
    blocks = circumstances.open_now() if is_compiling() else circumstances.in_force()
    maskings = [block for block in blocks if isinstance(block, Masking)]
    if mask is None and maskings:
        mask = maskings[-1].mask_for(state, x)
    observer = circumstances.observer if training else None
    moved = running if observer is None else None
    is_absent = training and any(isinstance(block, Absence) for block in blocks)
    if (is_absent or observer is not None) and is_dtensor(x):
        raise TypeError(
            f"{state.identity} got a DTensor under {'absent' if is_absent else 'recalibrate'}(), which goes by each "
            "rank's own batch; pass its .to_local(). In training, mask= can leave values of a DTensor out."
        )
    stand_in = None
    if is_absent:
        # The rest of the model gets values of the usual size, from this rank's batch alone: zeros might be divided by.
        check_input(state.identity, x, (), eps)
        check_extras(state.identity, x, mask, residual, activation is not None)
        gain, shift, added = (None if tensor is None else tensor.detach() for tensor in (weight, bias, residual))
        alone = sync_batch_norm(state, x.detach(), gain, shift, None, False, eps, mask, added, activation)
        stand_in = torch.where(alone.isfinite(), alone, 0)
        if any(isinstance(block, StandIn) for block in blocks):
            named = None if is_compiling() or state.runtime.is_lazy else state.identity
            stand_in = stand_in + zeros_that_expect_no_gradient(stand_in, x, weight, named)
        x, mask, residual = x[:0], None, None if residual is None else residual[:0]
    y = sync_batch_norm(state, x, weight, bias, moved, training, eps, mask, residual, activation)
    if observer is not None and running is not None:
        observer(x, mask, running)
    # The sum of nothing is zero, but it leads the backward pass to this rank's exchange.
    return y if stand_in is None else stand_in + y.sum()
