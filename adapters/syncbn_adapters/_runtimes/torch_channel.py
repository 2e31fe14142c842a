"""One process group as a channel. What its backend can do is found by trying it once, never from its name."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, Wait

from .._torch.common.compat import bare_allgather

_SLICE = timedelta(seconds=0.1)
_CPU = torch.device("cpu")
_PAST_FLOAT32 = 1 + 2.0**-30
# How torch and its backends say that they lack a call or a device, as opposed to failing at one.
_REFUSALS = (
    "no backend type",
    "not support",
    "no support",
    "unsupported",
    "not implemented",
    "invalid device",
    "could not run",
    "could not retrieve or create the backend",
)
# How they pass on a vendor library's failure, such as "CUDA error: peer access is not supported".
_FAILURES = ("error:", "error in", "failure")

_Start = Callable[[Tensor, Tensor, Any], Any]


def _start_flat(rows: Tensor, vector: Tensor, group: Any) -> Any:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(rows.view(-1), vector, group=group, async_op=vector.is_cpu)


def _start_list(rows: Tensor, vector: Tensor, group: Any) -> Any:
    return dist.all_gather(list(rows.unbind()), vector, group=group, async_op=vector.is_cpu)


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, NotImplementedError):
        return True
    text = str(error).lower().partition("\nexception raised from")[0]  # without TORCH_SHOW_CPP_STACKTRACES' part
    if type(error) not in (RuntimeError, ValueError) or any(words in text for words in _FAILURES):
        return False  # DistBackendError and its kin always stand for a failure, whatever they say
    return any(words in text for words in _REFUSALS)


class Channel(Collective):
    def __init__(self, group: Any, device: torch.device | None) -> None:
        # torch holds it until it is destroyed. Its connections must close then, for peers to notice.
        self.group = weakref.ref(group)
        self._size = dist.get_world_size(group)
        self._device = device
        self._starts: dict[str, _Start | None] = {}  # by device type; None where the backend has no allgather
        self._carried: dict[str, bool] = {}
        self._summed: dict[str, bool] = {}
        self._bare: Callable[[Any, Tensor, Tensor], Any] | None = None  # for CUDA, once torch's wrapper has worked
        self._refusal: Exception | None = None

    def _live_group(self) -> Any:
        group = self.group()
        if group is None:  # which torch would take for the default group
            raise SyncError("syncbn's process group has been destroyed; finish the step before destroy_process_group()")
        return group

    def _finish(self, work: Any, wait: Wait) -> None:
        """Wait for host tensors, waking often for the clock and for Ctrl-C. A device's calls only join its stream."""
        if work is None:
            return
        try:
            while not _ends_soon(work):
                wait.check()
        except (SyncError, KeyboardInterrupt):
            # Freeing a group waits for its work, until the backend's own time limit. Leak both, so that we can exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self.group(), work)))
            raise

    def _gather(self, vector: Tensor, wait: Wait) -> Tensor | None:
        """None if the backend takes no tensor of this device."""
        if torch.is_inference_mode_enabled():  # a backend's thread fills the rows, which an inference tensor forbids
            with torch.inference_mode(False):
                return self._gather(vector, wait)
        kind, group = vector.device.type, self._live_group()
        rows = vector.new_empty((self._size, vector.numel()))
        tried = kind in self._starts
        for start in (self._starts[kind],) if tried else (_start_flat, _start_list):
            if start is None:
                break
            try:
                work = start(rows, vector, group)
            except (RuntimeError, ValueError) as error:
                if tried or not _is_refusal(error):
                    raise
                self._refusal = error.with_traceback(None)  # whose frames would keep the group alive
                continue
            self._starts[kind] = start
            self._finish(work, wait)
            return rows
        self._starts[kind] = None
        return None

    def allgather(self, vector: Array, wait: Wait) -> Array:
        tensor = torch.from_numpy(vector)
        rows = self._gather(tensor, wait)
        if rows is not None:
            return rows.numpy()
        # An accelerator's backend. As float32 words, since the device may have nothing wider.
        self.detours_over_device = True
        padded = torch.cat([tensor.view(torch.uint8), tensor.new_zeros(-vector.nbytes % 4, dtype=torch.uint8)])
        rows = self._gather(padded.view(torch.float32).to(self._accelerator()), wait)
        if rows is None:
            assert self._refusal is not None
            raise self._refusal
        return _fetch(rows, wait).view(torch.uint8)[:, : vector.nbytes].contiguous().numpy().view(vector.dtype)

    def _accelerator(self) -> torch.device:
        if self._device is not None and self._device.type != "cpu":
            return self._device
        if hasattr(torch, "accelerator") and torch.accelerator.is_available():  # from torch 2.6, of any kind
            return torch.accelerator.current_accelerator() or _CPU
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else _CPU

    def carries(self, tensor: Array, wait: Callable[[], Wait]) -> bool:
        kind = tensor.device.type
        if kind not in self._carried:
            self._carried[kind] = not (tensor.is_cuda and self._is_gloo()) and self._probe(tensor.device, wait())
            if tensor.is_cuda and self._starts.get(kind) is _start_flat:
                self._bare = bare_allgather(self._live_group())
        return self._carried[kind]

    def _is_gloo(self) -> bool:
        """It copies CUDA tensors to the host, and waits for that. If we do so instead, faults show in the call."""
        return {"cpu:gloo", "cuda:gloo"} <= set(dist.get_backend_config(self._live_group()).split(","))

    def _probe(self, device: torch.device, wait: Wait) -> bool:
        """Gather values that every rank knows, since nobody will read the later messages."""
        expected = torch.arange(1, self._size + 1, dtype=torch.float32, device=_CPU)[:, None]
        rows = self._gather(expected[dist.get_rank(self._live_group())].to(device), wait)
        if rows is not None and not torch.equal(found := _fetch(rows, wait), expected):
            raise SyncError(
                f"the backend's allgather of {device.type} tensors returned {found.flatten()[:8].tolist()} where the "
                "ranks had sent 1, 2 and so on. Test the backend and the links between the devices, and check that "
                "all ranks take their first step on this device together."
            )
        return rows is not None

    def allgather_on_device(self, vector: Array, wait: Wait, room: Array | None = None) -> Array:
        group = self.group()
        if room is None or self._bare is None or group is None or room.is_inference():
            return self._gather(vector, wait)
        work = self._bare(group, room, vector)
        if work is not None:
            work.wait()  # which only joins the streams
        return room

    def can_sum(self, like: Array, wait: Callable[[], Wait]) -> bool:
        device = like.device if isinstance(like, Tensor) else _CPU
        if device.type not in self._summed:
            self._summed[device.type] = self._probe_sum(device, wait())
        return self._summed[device.type]

    def _probe_sum(self, device: torch.device, wait: Wait) -> bool:
        """Some devices refuse float64, and others take it for float32."""
        try:
            total = torch.tensor([_PAST_FLOAT32], dtype=torch.float64, device=_CPU).to(device)
        except (TypeError, RuntimeError):
            return False
        try:
            total = self._sum(total, wait)
        except (RuntimeError, ValueError) as error:
            if not _is_refusal(error):
                raise
            return False
        return _fetch(total, wait).item() == self._size * _PAST_FLOAT32

    def allreduce(self, vector: Array, wait: Wait) -> Array:
        return (
            self._sum(vector, wait) if isinstance(vector, Tensor) else self._sum(torch.from_numpy(vector), wait).numpy()
        )

    def _sum(self, vector: Tensor, wait: Wait) -> Tensor:
        if vector.is_inference():  # a backend's thread may not write to it
            with torch.inference_mode(False):
                return self._sum(vector.clone(), wait)
        self._finish(dist.all_reduce(vector, group=self._live_group(), async_op=vector.is_cpu), wait)
        return vector


def _ends_soon(work: Any) -> bool:
    try:
        work.wait(_SLICE)
    except (RuntimeError, TypeError) as error:
        if "timed out" in str(error).lower() and not work.is_completed():
            return False
        work.wait()  # it failed, or takes no time limit: the plain wait tells which
    return True


def _fetch(rows: Tensor, wait: Wait) -> Tensor:
    """To the host, keeping the clock: a plain copy would block without a word while a peer is missing."""
    if rows.is_cuda:
        done = torch.cuda.current_stream(rows.device).record_event()
        wait.until(done.query)
    return rows.cpu()
