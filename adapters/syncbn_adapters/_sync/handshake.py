"""The ranks of one set-up, and the notes that they exchange through their runtime."""

from __future__ import annotations

import hashlib
import json
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from syncbn_core import SyncError
from syncbn_core.collective import UnequalSizes, UsersGroup, Wait, World
from syncbn_core.errors import Advice, add_context
from syncbn_core.message import pack_bytes, unpack_bytes
from syncbn_core.scope import Ranks
from syncbn_core.settings import Settings

_NOTE_BYTES = 600  # every set-up round has this size, so that any two of them can meet
_TEXT_BYTES = 200


@dataclass
class Handshake:
    """Of the whole job, or of the user's group. Making it is a collective."""

    runtime_name: str
    world: World
    given: UsersGroup | None
    ranks: Ranks
    settings: Settings
    advice: Advice
    _caller: object
    device: Any

    def __post_init__(self) -> None:
        self.channel = self.world.connect(self.given, self.device, self.wait())

    def share(self, note: object) -> dict[int, Any]:
        """Allgather a small JSON value. The result is by rank."""
        words = pack_bytes(json.dumps(note, ensure_ascii=False).encode(), _NOTE_BYTES).astype(np.float32)
        try:
            rows = self.channel.allgather(words, self.wait())
        except UnequalSizes:
            raise self._met_another_collective() from None
        except (SyncError, KeyboardInterrupt):
            self.world.directory.set_up_was_cut_short = True
            raise
        except Exception as error:
            add_context(error, f"in the set-up of {self._caller} on rank {self.world.rank}")
            raise
        try:
            return {rank: json.loads(unpack_bytes(row)) for rank, row in zip(self.ranks, rows)}
        except ValueError:
            raise self._met_another_collective() from None

    def wait(self) -> Wait:
        call = f"the set-up of {self._caller}, which every rank must reach"
        advice = self.advice._replace(other_steps=self.advice.missed_set_up)
        return Wait(call, self.world.rank, self.ranks, self.settings.timeout, advice=advice)

    def warn(self, text: str) -> None:
        """Once for the job, not once for each rank."""
        if self.world.rank == self.ranks[0]:
            warn_once(self.world, text)

    def _met_another_collective(self) -> SyncError:
        return SyncError(
            f"the set-up of {self._caller} on rank {self.world.rank} met another collective. "
            "Every rank must take its first training step with each scope together. "
            f"{self.advice.missed_set_up}".rstrip()
        )


def warn_once(world: World, text: str) -> None:
    if text not in world.directory.warnings:
        world.directory.warnings.add(text)
        warnings.warn(text, stacklevel=2)


def shorten(text: str) -> str:
    """Text that fits in a note, and stays distinct from other text."""
    if len(json.dumps(text)) <= _TEXT_BYTES:
        return text
    printable = "".join(letter for letter in text if " " <= letter <= "~" and letter not in '"\\')
    return f"{printable[: _TEXT_BYTES - 20]}...{hashlib.blake2b(text.encode(), digest_size=6).hexdigest()}"
