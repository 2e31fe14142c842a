"""BytePS as a runtime. It can only sum, so for an allgather each rank fills its own row of a zeroed table of bytes."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, Runtime, UnequalSizes, UsersGroup, Wait, World
from syncbn_core.errors import list_ranks
from syncbn_core.require import require
from syncbn_core.summed import hash_with_squares

from .shutdown import call_before, leave, limit_after_a_fault

bps = require(
    "byteps.torch.ops",
    "Install torch, then `BYTEPS_WITH_PYTORCH=1 pip install --no-build-isolation byteps`, which needs CUDA and NCCL. "
    "Current torch needs a few patches for that: see docs/byteps.md in syncbn's repository.",
)

# A name keeps its first size for good, so rows come in a few. Each holds a header and a power of two of channels.
_ROW_BYTES = [(1 << power) + 512 for power in range(10, 19)]
_LONGEST_OPENING = (1 << 16) + 512  # 4,096 channels
_PREFIX_BYTES = 16  # of an opening row: 1 for the sender, then the length of its message
_REMEMBERED = 256  # lengths; about two steps, after which one long message has stopped costing
_MOST_RANKS_ON_A_NODE = 1024

# BytePS pins a host tensor at every push, and ignores the failure from the second on. That stays as this thread's last
# CUDA error, which torch would raise at its next launch. A CUDA runtime that is linked in unseen is not torch's.
_clear_cuda_error = getattr(bps._basics.C_LIB_CTYPES, "cudaGetLastError", lambda: None)


class _Table:
    """A name with a buffer that lasts, since BytePS pins every buffer that it is given and never lets go."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: type) -> None:
        self._name = name
        self.values: Array = np.zeros(shape, dtype)  # the system gives it no pages until it is used
        with torch.inference_mode(False):
            self._tensor = torch.from_numpy(self.values)
            # With a second owner in C++, BytePS's threads need no GIL to let go of the tensor.
            self._owner = self._tensor.view(-1)
        bps.declare(name)

    def sum(self, wait: Wait) -> None:
        # In place, as the other form returns garbage on the host. Polled, as `synchronize` holds the GIL.
        handle = bps.push_pull_async_inplace(self._tensor, average=False, name=self._name)
        _clear_cuda_error()
        wait.until(lambda: bps.poll(handle))
        bps.synchronize(handle)


class _Series:
    """Tables of every row size, for one kind of collective. All ranks see the same lengths, and so choose alike."""

    def __init__(self, name: str, rows: int, own_row: int, dtype: type) -> None:
        self._own_row = own_row
        self._item_bytes = np.dtype(dtype).itemsize
        # Two of each, used in turn: a fast worker's next push to a name overwrites what a slow one has yet to pull.
        self._tables = {
            (row_bytes, turn): _Table(f"{name}x{row_bytes}.{turn}", (rows, row_bytes // self._item_bytes), dtype)
            for row_bytes in _ROW_BYTES
            for turn in (0, 1)
        }
        self._turn = 0
        self._recent = deque([_ROW_BYTES[0]], _REMEMBERED)

    def add_up(self, frame: Array, wait: Wait, check_opening: Callable[[Array], None]) -> Array:
        """The table of sums, with each rank's `frame` in its own row.

        Ranks with different lengths must meet under one name. So a frame opens in the largest row of late, and goes on
        only once `check_opening` has passed that table.
        """
        opening = self._round(frame, max(self._recent), wait)
        check_opening(opening)
        pieces, done = [opening[:, : len(frame)].copy()], opening.shape[1]
        while done < len(frame):
            rest = frame[done:]
            pieces.append(self._round(rest, _row_for(rest.nbytes), wait)[:, : len(rest)].copy())
            done += pieces[-1].shape[1]
        if frame.nbytes <= _LONGEST_OPENING:
            self._recent.append(_row_for(frame.nbytes))
        return np.hstack(pieces)

    def _round(self, frame: Array, row_bytes: int, wait: Wait) -> Array:
        self._turn ^= 1
        table, piece = self._tables[row_bytes, self._turn], frame[: row_bytes // self._item_bytes]
        table.values.fill(0)
        table.values[self._own_row, : len(piece)] = piece
        table.sum(wait)
        return table.values


class _Channel(Collective):
    """The whole job's."""

    def __init__(self, rank: int, size: int) -> None:
        self._size = size
        # Names match by their order of declaration, so all are declared now, at a point that every rank shares.
        self._census = _Table("syncbn.census", (_MOST_RANKS_ON_A_NODE + 1,), np.int64)
        # Bytes, not floats: adding zeros would change -0.0 and the payload of a NaN.
        self._gathers = _Series(f"syncbn.{size}", size, rank, np.uint8)
        self._sums = _Series("syncbn.sum", 1, 0, np.float64)
        self._counted = False
        self._unusable: str | None = None

    def allgather(self, vector: Array, wait: Wait) -> Array:
        def check_opening(rows: Array) -> None:
            senders, lengths = rows[:, :_PREFIX_BYTES].copy().view("<i8").T
            self._check_senders(senders)
            if (lengths != vector.nbytes).any():
                raise UnequalSizes(lengths.tolist(), [row[_PREFIX_BYTES:].tobytes() for row in rows])

        frame = np.concatenate((np.array([1, vector.nbytes], "<i8").view(np.uint8), vector.view(np.uint8)))
        return self._run(self._gathers, frame, wait, check_opening)[:, _PREFIX_BYTES:].copy().view(vector.dtype)

    def can_sum(self, like: Array, wait: Callable[[], Wait]) -> bool:
        return isinstance(like, np.ndarray)

    def allreduce(self, vector: Array, wait: Wait) -> Array:
        prefix = hash_with_squares(np.array([len(vector)]), 4)

        def check_opening(total: Array) -> None:
            if (total[0, : len(prefix)] != self._size * prefix).any():
                raise UnequalSizes([], [])

        return self._run(self._sums, np.concatenate((prefix, vector)), wait, check_opening)[0, len(prefix) :]

    def _run(self, series: _Series, frame: Array, wait: Wait, check_opening: Callable[[Array], None]) -> Array:
        if self._unusable is not None:
            raise SyncError(self._unusable)
        # It stays so if the wait is cut short, since that push_pull still holds its name and buffer.
        self._unusable = (
            "an earlier push_pull of syncbn's never finished, so the ranks are out of step. Restart the job."
        )
        if not self._counted:
            self._count_ranks(wait)
        try:
            table = series.add_up(frame, wait, check_opening)
        except UnequalSizes:
            self._unusable = None
            raise
        self._unusable = None
        return table

    def _count_ranks(self, wait: Wait) -> None:
        """In a table of one size everywhere: on unequal nodes, BytePS gives each node another size for the job."""
        self._census.values[bps.local_size()] = 1
        self._census.sum(wait)
        self._counted = True
        local_sizes = np.flatnonzero(self._census.values)
        if len(local_sizes) > 1:
            self._fail(
                f"this BytePS job has nodes of {' and of '.join(map(str, local_sizes))} ranks. BytePS then gives "
                "ranks the same number and averages gradients wrongly. List equally many devices in "
                "NVIDIA_VISIBLE_DEVICES on every worker."
            )

    def _check_senders(self, senders: Array) -> None:
        if (senders != 1).any():
            self._fail(
                f"BytePS's sum does not hold exactly one message from {list_ranks(np.flatnonzero(senders != 1))}. "
                "Give each worker its own DMLC_WORKER_ID, from 0; leave BYTEPS_ENABLE_ASYNC unset on the servers; and "
                "use push_pull names and build DistributedOptimizers in the same order on every rank."
            )

    def _fail(self, reason: str) -> None:
        self._unusable = reason
        raise SyncError(reason)


def _row_for(length: int) -> int:
    return next(row_bytes for row_bytes in _ROW_BYTES if row_bytes >= min(length, _ROW_BYTES[-1]))


class _World(World):
    def __init__(self) -> None:
        super().__init__(bps.rank(), bps.size())
        self._channel: _Channel | None = None

    def node_hint(self) -> str:
        return f"worker {os.environ.get('DMLC_WORKER_ID')}"

    def connect(self, given: UsersGroup | None, device: Any, wait: Wait) -> Collective:
        if given is not None:
            raise ValueError(
                f"the layer was given a process group of ranks {list(given.ranks)}, and BytePS has none; "
                "choose a group with convert(model, scope=...)"
            )
        if int(os.environ.get("BYTEPS_ENABLE_ASYNC") or 0):
            raise SyncError(
                "BYTEPS_ENABLE_ASYNC is set, so a push_pull does not wait for the other workers and cannot "
                "synchronise batch norm. Unset it on the workers and the servers, or use torch's own BatchNorm."
            )
        if self._channel is None:
            self._channel = _Channel(self.rank, self.size)
        return self._channel


class BytePS(Runtime):
    name = "byteps"
    init_call = "bps.init()"
    default_scope = "auto"

    def __init__(self) -> None:
        self._world: _World | None = None
        self._stopped = False  # BytePS itself goes on reporting its last rank and size
        for function_name in ("byteps_shutdown", "byteps_suspend"):
            call_before(bps._basics.C_LIB_CTYPES, function_name, self._stop)
        for function_name in ("byteps_init", "byteps_lazy_init", "byteps_resume"):
            call_before(bps._basics.C_LIB_CTYPES, function_name, self._start)
        limit_after_a_fault(bps._basics.C_LIB_CTYPES, "byteps_shutdown", lambda: self._world)

    def _stop(self) -> None:
        leave(self._world)
        self._world, self._stopped = None, True

    def _start(self) -> None:
        self._stopped = False

    def world(self) -> _World | None:
        # Before the first init() the size is 1. A job of one rank needs no world either.
        if self._world is None and not self._stopped and bps.size() > 1:
            self._world = _World()
        return self._world
