"""A layer's forward calls: which one a message belongs to, and which one a recomputation repeats.

A checkpoint runs its function again during the backward pass, when an unsynced() around it has long ended and other
calls have come between. So each call leaves its record with the checkpoints that it runs in, and a recomputation takes
the records of its own checkpoint in order.
"""

from __future__ import annotations

from torch import Tensor

from syncbn_core import SyncError
from syncbn_core.message import Direction, Identity

from ..common import compat
from ..common.checks import refuse_momentum
from ..common.inputs import Running
from .history import History
from .modes import Block, switch


class Forward:
    """The record of one call. Its recomputations and its backward pass share it."""

    __slots__ = ("moved", "number", "synced")

    def __init__(self, identity: Identity, synced: bool, moved: bool) -> None:
        identity.calls += synced
        self.synced = synced
        self.number = identity.calls  # among the layer's synchronised calls, and so the same on every rank
        self.moved = moved  # false while its batch has not entered the running statistics


class _Recording:
    """One layer's calls within one checkpoint."""

    def __init__(self) -> None:
        self.forwards: list[Forward] = []
        self._backward: int | None = None
        self._repeated = 0

    def next_to_repeat(self, backward: int) -> Forward | None:
        """None once they run out: an adjoint solver, say, calls its layers more often backward than forward."""
        if backward != self._backward:  # a retained graph is recomputed in each backward pass
            self._backward, self._repeated = backward, 0
        self._repeated += 1
        return self.forwards[self._repeated - 1] if self._repeated <= len(self.forwards) else None


class Forwards:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self.history = History()
        # All that there is to go by for a recomputation whose checkpoint cannot be found.
        self._latest_moved: bool | None = None
        self._latest_unsynced: Block | None = None

    def begin(
        self, synced: bool, running: Running | None, x: Tensor, mask: Tensor | None
    ) -> tuple[Forward, Direction, Running | None]:
        """This call's record, what its message is, and the buffers that it is to move.

        `synced` is what the layer's mode and unsynced() say at this moment.
        """
        momentum = 0 if running is None else running.momentum
        if momentum is not None and not 0 <= momentum <= 1:  # a schedule may have set it
            refuse_momentum(self._identity, momentum)
        moves = momentum != 0
        backward = compat.current_backward()
        in_backward = backward != compat.NO_BACKWARD
        may_be_enclosed = not compat.is_forward_ad_enabled() or compat.saved_tensor_hooks(True) is not None
        entered, repeating = compat.enclosing_checkpoints() if in_backward or may_be_enclosed else ((), None)
        recomputing = (in_backward or repeating is not None) and self._latest_moved is not None
        if recomputing:
            forward = self._repeated(synced, repeating, backward)
            # Some wrappers switch tracking off in the first forward, and count on the second.
            running = running if moves and not forward.moved else None
            forward.moved |= moves
        else:
            forward = Forward(self._identity, synced, moves)
            if not in_backward:
                self._latest_moved = moves
                self._latest_unsynced = switch.block or self._latest_unsynced
        if moves and running is not None:
            self.history.add_batch(x, mask)
        for checkpoint in entered:
            self._recording(checkpoint).forwards.append(forward)
        return forward, Direction.RECOMPUTED_FORWARD if recomputing else Direction.FORWARD, running

    def ran_in(self, checkpoint: object) -> bool:
        return bool(self._recording(checkpoint).forwards)

    def _recording(self, checkpoint: object) -> _Recording:
        recordings: dict[Forwards, _Recording] = vars(checkpoint).setdefault("_syncbn", {})
        return recordings.get(self) or recordings.setdefault(self, _Recording())

    def _repeated(self, synced: bool, checkpoint: object | None, backward: int) -> Forward:
        # An unsynced() inside the checkpoint is entered again, and speaks for itself. One around backward() does not.
        synced = synced or (switch.block is not None and switch.block.backward != backward)
        recording = _Recording() if checkpoint is None else self._recording(checkpoint)
        if not recording.forwards:
            return Forward(self._identity, synced and self._was_outside_unsynced(), bool(self._latest_moved))
        synced = synced and any(forward.synced for forward in recording.forwards)
        forward = recording.next_to_repeat(backward)
        return forward if forward is not None and forward.synced == synced else Forward(self._identity, synced, True)

    def _was_outside_unsynced(self) -> bool:
        block = self._latest_unsynced
        if block is None or compat.running_node_number() >= block.end:
            return True
        if not self._identity.calls:
            return False
        raise SyncError(
            f"{self._identity} is being recomputed, but has run both inside and outside unsynced(), and this "
            "checkpoint wrapper does not show which call it repeats. Use torch.utils.checkpoint.checkpoint, or finish "
            "each backward pass before entering unsynced() and put unsynced() inside the checkpointed function."
        )
