"""At a group's first message from a CUDA device, its ranks make a mailbox, try it, and vote on it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from syncbn_core.errors import list_ranks

from ...._sync.agreement import send_agreed
from ...._sync.group import Envelope, Group
from ...._sync.transports import segment
from ...._sync.transports.mailbox_memory import ROW_BYTES, MailboxMemory, mailbox_bytes
from ...common import compat
from .kernels import common_module
from .mailbox import Mailbox, release_old_mailboxes

TRIAL_SECONDS = 10.0
# They fill both slots more than once, with words of each size, so that a stale or a partial read shows.
_TRIAL_BYTES = (2 * ROW_BYTES + 8, 1024, 1020, 333, 0, 1024)
_NOTE_BYTES = 256


class _Refused(Exception):
    """On every rank, with what each one failed at."""


class _Votes:
    def __init__(self, envelope: Envelope) -> None:
        self._envelope = envelope

    def share(self, text: str) -> list[str]:
        group, note = self._envelope.group, text.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0")
        assert group.hosts is not None
        rows = group.hosts.memory.allgather(np.frombuffer(note, np.uint8), self._envelope.wait())
        return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows]

    @contextlib.contextmanager
    def on(self, task: str) -> Iterator[None]:
        """The block ends when it has on all ranks, and fails if it has on any."""
        failure = ""
        try:
            yield
        except (OSError, RuntimeError, AttributeError) as error:  # the last from a driver that lacks a call
            failure = str(error) or repr(error)
        by_failure: dict[str, list[int]] = {}
        for rank, said in zip(self._envelope.group.ranks, self.share(failure)):
            by_failure.setdefault(said, []).append(rank)
        if failures := [f"{list_ranks(ranks)} could not {task} ({said})" for said, ranks in by_failure.items() if said]:
            raise _Refused("; ".join(failures))


def set_up_mailbox(envelope: Envelope, like: Tensor) -> None:
    group = envelope.group
    with torch.cuda.device(like.device), torch.inference_mode(False), compat.without_dispatch_modes():
        if torch.cuda.is_current_stream_capturing():
            raise first_ran_in_a_capture(envelope)
        refusal = send_agreed(envelope, lambda *_: _set_up(envelope, like.device), like, is_set_up=True)
    if refusal and group.rank == group.ranks[0]:
        warnings.warn(
            f"the devices of {list_ranks(group.ranks)} cannot exchange through a mailbox: {refusal}. Their messages "
            "take the runtime or the host instead, which is as exact but slower.",
            stacklevel=2,
        )


def first_ran_in_a_capture(envelope: Envelope) -> RuntimeError:
    return RuntimeError(f"{envelope.header} first ran inside a CUDA graph capture; run one step before capturing")


def _set_up(envelope: Envelope, device: torch.device) -> str:
    """Why the group gets none, if so."""
    group, votes = envelope.group, _Votes(envelope)
    group.may_have_mailbox = False
    try:
        with votes.on("compile its kernel"):
            release_old_mailboxes()
            common_module(device.index)
        memory = _share_memory(group, votes)
        with votes.on("register its memory"):
            mailbox = Mailbox(group, memory, device)
            torch.cuda.synchronize()  # so that no earlier work counts against the trial's deadline
        with votes.on("read what its peers sent"):
            _try_out(envelope, mailbox, memory, device)
    except _Refused as refusal:
        return str(refusal)
    mailbox.put_to_use()
    group.mailbox = mailbox
    return ""


def _share_memory(group: Group, votes: _Votes) -> MailboxMemory:
    index, size, name = group.ranks.index(group.rank), len(group.ranks), ""
    try:
        with votes.on("make its memory"):
            name = "" if index else segment.create_segment(size, mailbox_bytes)
        name = votes.share(name)[0]
        with votes.on("map its memory"):
            return MailboxMemory(name, index, size)
    finally:
        if name:
            segment.unlink_segment(name)


def _try_out(envelope: Envelope, mailbox: Mailbox, memory: MailboxMemory, device: torch.device) -> None:
    try:
        for number, length in enumerate(_TRIAL_BYTES):
            sent = np.random.default_rng(number).integers(255, size=(memory.size, length), dtype=np.uint8)
            message = torch.from_numpy(sent[memory.index]).to(device)
            rows = mailbox.try_out(envelope, message, TRIAL_SECONDS).cpu()
            if memory.has_failed[0]:
                raise RuntimeError(f"they did not all arrive within {TRIAL_SECONDS:g} s, or a peer had failed")
            if not np.array_equal(rows.numpy(), sent):
                raise RuntimeError("other values arrived")
    except BaseException:
        memory.leave_at_once()
        raise
