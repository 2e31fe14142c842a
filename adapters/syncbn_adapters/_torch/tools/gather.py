"""The collectives that users call themselves."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from syncbn_core.collective import Runtime, UsersGroup
from syncbn_core.message import Direction
from syncbn_core.scope import Scope, check_scope
from syncbn_core.settings import read_settings

from ..._sync.group import Envelope, Group
from ..._sync.setup.groups import Request, find_group, raise_late_fault
from ..call.modes import is_unsynced
from ..call.profiling import profiled
from ..common.advice import ADVICE
from ..common.layout import holds_its_values
from ..layer.module import SyncBatchNorm


def allgather(adapter: type[SyncBatchNorm], tensor: Tensor, *, scope: Scope, name: str | None = None) -> Tensor:
    """Every tensor of this rank's group, as [ranks, *tensor.shape] in rank order. It carries no gradient.

    All ranks of the group must give the same shape, dtype and `name`.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"allgather got a {type(tensor).__name__}; pass a tensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("allgather got a sparse, nested or quantised tensor; pass a dense one of an ordinary dtype")
    request = Request(check_scope(scope), None, read_settings(), ADVICE)
    group = None if is_unsynced() else find_group(adapter._runtime, request, "allgather", tensor.device)
    if group is None or group.alone:
        return tensor.detach().unsqueeze(0).clone()
    envelope = group.single_envelope(_describe(name, tensor.dtype, tensor.shape), Direction.ALLGATHER, 0)
    if tensor.is_conj() or not holds_its_values(tensor):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
    if tensor.is_cpu:
        return _gather_bytes(envelope, tensor)
    if not envelope.carries(tensor):
        return _gather_bytes(envelope, tensor.detach().cpu()).to(tensor.device)
    flat = tensor.detach().reshape(-1).contiguous()
    # Not every backend has every dtype, but only where memory is real can a tensor be seen as bytes.
    rows: Tensor = envelope.exchange_on_device(flat.view(torch.uint8) if flat.is_cuda else flat)
    return (rows.reshape(-1).view(tensor.dtype) if flat.is_cuda else rows).reshape(len(group.ranks), *tensor.shape)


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
    address, nbytes = tensor.data_ptr(), tensor.nbytes
    if nbytes and not address:
        raise ValueError("allgather got a tensor whose storage has been freed")
    return (ctypes.c_char * nbytes).from_address(address) if nbytes else bytearray()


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
