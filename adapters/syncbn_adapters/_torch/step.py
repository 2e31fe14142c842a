"""One training step of one layer: passes by the kernels, with the group's per-channel work between them."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncbn_core.arrays import Array
from syncbn_core.message import Direction

from .. import _native
from .._group import Call
from . import device, host, host_fused
from .cuda import fused
from .kernels import select_kernels
from .records import Running, Statistics
from .site import Site

Gradients = tuple["Tensor | None", "Tensor | None", "Tensor | None", "Tensor | None"]  # input, weight, bias, residual


def _per_channel_side(x: Tensor, choice: str) -> Any:
    """The module that does the per-channel work. All four have the same functions, and send the same messages."""
    if x.is_cpu:
        return host if _native.extension is None or choice == "portable" else host_fused
    return fused if x.is_cuda and choice != "portable" else device


class Step:
    """Holds no activation, so that it can outlive the forward pass on the autograd context."""

    __slots__ = ("eps", "group", "kernels", "relu", "side", "site", "synced")

    def __init__(self, site: Site, x: Tensor, mask: Tensor | None, eps: float, relu: bool, synced: bool) -> None:
        self.site = site
        self.eps = eps
        self.relu = relu
        self.synced = synced
        self.group = site.group(x.device) if synced else site.solo
        choice = site.request.settings.kernels
        self.kernels = select_kernels(choice, x, mask)
        self.side = _per_channel_side(x, choice)

    def call(self, direction: Direction, needs_grad: bool, width: int) -> Call | None:
        """None in a group of one, which sends nothing."""
        group = self.group
        return None if group.alone else group.call(self.site.identity, direction, needs_grad, width)

    def statistics(
        self,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        running: Running | None,
        needs_grad: bool,
        recomputing: bool,
    ) -> Statistics:
        """The group's statistics. This is the forward collective, and the only place where buffers move."""
        call = self.call(Direction.RECOMPUTED_FORWARD if recomputing else Direction.FORWARD, needs_grad, x.shape[1])
        local = self.kernels.moments(x, mask)
        moved = None if recomputing else running
        pooled: Statistics = self.side.pool_moments(self.group, call, x, local, weight, moved, self.eps)
        return pooled

    def normalize(
        self, x: Tensor, mask: Tensor | None, statistics: Statistics, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        shift = None if bias is None else self.side.vector(bias)
        return self.kernels.normalize(x, mask, statistics.mean, statistics.scale, shift, residual, self.relu)

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        relu_output: Tensor | None,
        statistics: Statistics,
        needs: tuple[bool, ...],
    ) -> Gradients:
        """The gradients that `needs` asks for. Only that of the input takes a collective."""
        needs_input, needs_weight, needs_bias, needs_residual = needs[:4]
        side, kernels = self.side, self.kernels
        sums, dy = kernels.gradient_sums(dy, x, mask, statistics.mean, relu_output)
        dx = None
        if needs_input:
            factors = side.pool_gradients(self.group, self.call(Direction.BACKWARD, True, x.shape[1]), sums, statistics)
            reuse_dy = relu_output is not None and not needs_residual
            dx = kernels.input_gradient(dy, x, mask, statistics.mean, factors, reuse_dy)
        dweight = side.parameter_gradient(sums.dy_centred, statistics.invstd, weight) if needs_weight else None
        dbias = side.parameter_gradient(sums.dy, None, bias) if needs_bias else None
        return dx, dweight, dbias, dy if needs_residual else None


def as_tensor(values: Array) -> Tensor:
    """One side's vector or scalar as a tensor on the input's device."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))


def begin_forward(site: Site, synced: bool, x: Tensor, extras: bool) -> tuple[bool, bool]:
    """Whether this forward synchronises, and whether it is a checkpoint's recomputation of an earlier one."""
    if torch._C._current_graph_task_id() != -1:  # inside a backward pass
        # An unsynced() around the checkpoint has ended by now, so follow the latest forward.
        if site.mixed and synced:
            warnings.warn(
                f"{site.identity} is being recomputed after forward passes both inside and outside unsynced(), and "
                f"takes the checkpoint to have been {'outside' if site.last_synced else 'inside'}, like the latest. If "
                "it was not, the gradients are wrong: run each kind's backward pass before the other's forward.",
                stacklevel=2,
            )
        site.recomputed = True
        return synced and site.last_synced, True
    site.mixed = not site.recomputed and (site.mixed or synced != site.last_synced)
    site.last_synced, site.recomputed = synced, False
    site.seen.add(None if extras else x.dim())
    return synced, False
