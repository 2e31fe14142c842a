"""The collectives that users call themselves."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from syncbn_core.collective import Runtime, UsersGroup
from syncbn_core.message import ALLGATHER_PREFIX, Direction
from syncbn_core.scope import Scope, check_scope
from syncbn_core.settings import read_settings

from ..._sync.group import Envelope, Group
from ..._sync.setup.groups import Request, find_group, raise_late_fault
from ..call.group_sum import add_up
from ..call.modes import is_unsynced
from ..call.profiling import profiled
from ..common import compat
from ..common.advice import ADVICE
from ..common.checks import check_transforms, refuse_batched_gradient
from ..common.layout import holds_its_values
from ..layer.module import SyncBatchNorm
from ..step.base import Step
from ..step.reducers.device_exchange import gather_on_device


def allgather(adapter: type[SyncBatchNorm], tensor: Tensor, *, scope: Scope, name: str | None = None) -> Tensor:
    """Every tensor of this rank's group, as [ranks, *tensor.shape] in rank order.

    All ranks of the group must give the same shape, dtype and `name`. The gradient is that of the sum of the ranks'
    losses, so if the tensor requires one, every rank must run the backward pass.
    """
    return (_outside_graph if compat.is_compiling() else _allgather)(adapter, tensor, scope, name)


@compat.never_compiled
def _allgather(adapter: type[SyncBatchNorm], tensor: Tensor, scope: Scope, name: str | None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"allgather got a {type(tensor).__name__}; pass a tensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("allgather got a sparse, nested or quantised tensor; pass a dense one of an ordinary dtype")
    request = Request(check_scope(scope), None, read_settings(), ADVICE)
    group = None if is_unsynced() else find_group(adapter._runtime, request, "allgather", tensor.device)
    if group is None or group.alone:
        return tensor.unsqueeze(0).clone()
    label, needs_grad = _describe(name, tensor.dtype, tensor.shape), tensor.requires_grad and torch.is_grad_enabled()
    if compat.is_under_a_transform() and (needs_grad or not compat.is_under_functorch()):
        check_transforms(ALLGATHER_PREFIX + label, tensor, action="carry a derivative")
    envelope = group.single_envelope(label, Direction.ALLGATHER, 0, needs_grad)
    if not needs_grad:
        return _gather(envelope, tensor)
    with compat.hidden_from_selective_checkpoints():
        rows: Tensor = _Gather.apply(tensor, envelope)[0]
    return rows


_outside_graph = compat.outside_graphs(_allgather)


class _Call(NamedTuple):
    """One that has a backward pass."""

    group: Group
    step: Step
    name: str
    number: int  # among its group's
    width: int

    def envelope(self, direction: Direction) -> Envelope:
        return self.group.single_envelope(self.name, direction, self.width, True, self.group.gathers - self.number)


class _Gather(torch.autograd.Function):
    """Its second output is a zero that backward can keep, since the caller may change the rows in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, envelope: Envelope) -> tuple[Tensor, Tensor]:
        rows, zero, group = _gather(envelope, tensor).detach(), tensor.new_zeros(()), envelope.group
        group.gathers += 1
        assert group.transport is not None
        width = max(len(rows), group.transport.largest_in_step) * tensor.numel() * (1 + rows.is_complex()) // 2 + 1
        ctx.call = _Call(
            group,
            Step(tensor.device, tensor.dtype.to_real()),
            ALLGATHER_PREFIX + envelope.header.label,
            group.gathers,
            width,
        )
        ctx.save_for_backward(zero)
        return rows, zero

    @staticmethod
    @compat.never_compiled
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, None]:
        call: _Call = ctx.call
        refuse_batched_gradient(call.name, upstream)
        if torch.is_grad_enabled():  # so that every rank joins the next backward pass, whatever its own loss is
            upstream = upstream + ctx.saved_tensors[0]
        real = torch.view_as_real(upstream.resolve_conj()) if upstream.is_complex() else upstream
        own = add_up(real, call.width, call, call.name)[call.group.ranks.index(call.group.rank)].clone()
        return torch.view_as_complex(own) if upstream.is_complex() else own, None


def _gather(envelope: Envelope, tensor: Tensor) -> Tensor:
    if tensor.is_conj() or not holds_its_values(tensor):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
    if tensor.is_cpu:
        return _gather_bytes(envelope, tensor)
    flat, ranks = tensor.detach().reshape(-1).contiguous(), len(envelope.group.ranks)
    if flat.is_cuda:  # not every backend has every dtype, but only where memory is real can it be seen as bytes
        _address_of(flat)
        flat = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    rows = gather_on_device(envelope, flat)
    if rows is None:
        return _gather_bytes(envelope, tensor.detach().cpu()).to(tensor.device)
    return (rows.reshape(-1).view(tensor.dtype) if flat.is_cuda else rows).reshape(ranks, *tensor.shape)


@functools.lru_cache(maxsize=256)
def _describe(name: str | None, dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{'' if name is None else f'{name!r} '}of {str(dtype).removeprefix('torch.')}{list(shape)}"


def _gather_bytes(envelope: Envelope, tensor: Tensor) -> Tensor:
    """Any dtype, bit for bit, behind a header."""
    if type(tensor) is not Tensor or not tensor.is_contiguous():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    message = bytearray(envelope.prefix) + _memory_of(tensor)
    rows = envelope.exchange(np.frombuffer(message, np.uint8))
    result = tensor.new_empty((len(rows), *tensor.shape))
    np.ndarray((len(rows), tensor.nbytes), np.uint8, _memory_of(result))[:] = rows[:, len(envelope.prefix) :]
    return result


def _memory_of(tensor: Tensor) -> Any:
    """The bytes of a contiguous tensor, while it lives. `numpy()` lacks some dtypes, and pins the storage for good."""
    return (ctypes.c_char * tensor.nbytes).from_address(_address_of(tensor)) if tensor.nbytes else bytearray()


def _address_of(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if tensor.nbytes and not address:
        raise ValueError("allgather got a tensor whose storage has been freed")
    return address


def whole_job(runtime: Runtime, caller: str, given: UsersGroup | None = None, device: Any = None) -> Group:
    """Or the user's group, if one is given. Ranks that train alone under the skip flag are still one job."""
    settings, world = read_settings(), runtime.world()
    if world is not None:
        settings = settings._replace(skip=False)
        raise_late_fault(world)
    return find_group(runtime, Request("global" if given is None else None, given, settings, ADVICE), caller, device)


def share_numbers(group: Group, name: str, numbers: Any) -> NDArray[np.float64]:
    """Every rank's, one a row."""
    own = np.asarray(numbers, np.float64)
    if group.alone:
        return own[None]
    envelope = group.single_envelope(name, Direction.ALLGATHER, len(own))
    rows: NDArray[np.float64] = profiled(envelope.exchange, group, name, "exchange")(np.hstack([envelope.words, own]))
    return rows[:, len(envelope.words) :]
