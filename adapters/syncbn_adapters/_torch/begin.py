"""The start of a step: whether it synchronises, and which code runs it."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from . import device, host
from .cuda import fused
from .kernels import select_kernels
from .native_step import NativeStep
from .site import Site
from .step import Step
from .tensor_step import TensorStep


def new_step(site: Site, x: Tensor, mask: Tensor | None, eps: float, relu: bool, synced: bool) -> Step:
    """Every kind of step sends the same messages, so the ranks of a group need not choose alike."""
    group = site.group(x.device) if synced else site.solo
    choice = site.request.settings.kernels
    kernels = select_kernels(choice, x, mask)
    if kernels is None:
        return NativeStep(site, group, eps, relu)
    side = host if x.is_cpu else fused if x.is_cuda and choice != "portable" else device
    return TensorStep(site, group, eps, relu, kernels, side)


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
