"""Which call a checkpoint's recomputation repeats, and in which blocks that ran.

A checkpoint runs its function again during the backward pass, when the blocks around it may have ended and others
begun. So each call leaves its record with the checkpoints that it runs in, and a recomputation takes the records of its
own checkpoint in order. Blocks inside the checkpoint are entered again, and speak for themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from syncbn_core import SyncError

from ..common import compat
from .checkpoints import Place, prove_that_torchs_are_found
from .modes import Block, Masking, Unsynced, open_blocks
from .state import LayerState


class _Recording:
    """One layer's calls within one checkpoint."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.around = blocks  # those that all of them ran in
        self.records: list[Any] = []
        self._backward: int | None = None
        self._repeated = 0

    def take(self, backward: int) -> Any:
        """None once they run out: an adjoint solver, say, calls its layers more often backward than forward."""
        if backward != self._backward:  # a retained graph is recomputed in each backward pass
            self._backward, self._repeated = backward, 0
        self._repeated += 1
        return self.records[self._repeated - 1] if self._repeated <= len(self.records) else None


def _recordings(checkpoint: object) -> dict[tuple[LayerState, bool], _Recording]:
    recordings: dict[tuple[LayerState, bool], _Recording] = vars(checkpoint).setdefault("_syncbn", {})
    return recordings


def is_repeat(state: LayerState, training: bool, place: Place) -> bool:
    wrappers = state.earlier_calls.wrappers
    # A layer that has trained nowhere but in backward passes has nothing to repeat.
    if not place.is_repeat or (training and state.earlier_calls.latest_moved is None):
        return False
    if wrappers is None or False in wrappers:
        return True
    if place.repeating is not None and (state, training) in _recordings(place.repeating):
        return True
    return bool(wrappers) and (torch.is_grad_enabled() or bool(place.entered))  # a gradient hook builds no graph


def leave(record: object, blocks: Sequence[Block], state: LayerState, training: bool, place: Place) -> None:
    if state.earlier_calls.wrappers is not None and not place.is_repeat:
        state.earlier_calls.wrappers.add(bool(place.entered))
    for checkpoint in place.entered:
        recording = _recordings(checkpoint).setdefault((state, training), _Recording(blocks))
        recording.around = [block for block in recording.around if block in blocks]
        recording.records.append(record)


def recall(state: LayerState, training: bool, place: Place) -> tuple[Any, list[Block]]:
    """The record of the call that is being repeated, if it is known, and the blocks that hold."""
    again = [block for block in open_blocks(state, training) if place.is_same_repeat(block.place)]
    recording = None if place.repeating is None else _recordings(place.repeating).get((state, training))
    if recording is None:
        if training or state.masks.were_used:  # or else there is nothing to get wrong
            prove_that_torchs_are_found()
        return None, [*_deduce(state, training, {type(block) for block in again}), *again]
    return recording.take(place.backward), [*recording.around, *again]


# ---- Wrappers that hide their calls


def _deduce(state: LayerState, training: bool, entered_again: set[type]) -> list[Block]:
    """From when the running node was made. Without one, the layer's latest call is taken to be the one repeated."""
    node, earlier, blocks = compat.running_node_number(), state.earlier_calls, []
    for span in earlier.latest_spans if node is None else [span for span in earlier.recent_spans if node < span.end]:
        if span.kind in entered_again or not (training or span.kind is Masking):
            continue
        if span.block is not None:
            blocks += [span.block] if node is None or span.start <= node else []
        elif span.kind is not Unsynced:
            raise too_late(state, "this checkpoint wrapper does not show which call it repeats")
        elif not state.identity.calls:
            blocks.append(Unsynced())
        else:
            raise SyncError(
                f"{state.identity} is being recomputed, but has run both inside and outside unsynced(), and this "
                "checkpoint wrapper does not show which call it repeats. Use torch.utils.checkpoint.checkpoint, or "
                "finish each backward pass before entering unsynced() and put unsynced() inside the checkpointed "
                "function."
            )
    return blocks


def too_late(state: LayerState, obstacle: str) -> SyncError:
    return SyncError(
        f"{state.identity} is being recomputed outside the absent() or masked() of its forward pass, or inside "
        f"another, and {obstacle}. Call backward() inside the block, or put the block inside the checkpointed function."
    )
