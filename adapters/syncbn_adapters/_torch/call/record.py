"""A call decides once, and writes that in its record. Its recomputations and its backward pass read the record."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from syncbn_core.message import Direction

from ..._sync.group import Envelope, Group
from ..common.compat import NO_BACKWARD
from ..common.inputs import Gradients, Inputs, replaced
from ..step.base import Kept, Step
from . import replay
from .checkpoints import Span, find_place
from .modes import Absence, Block, Masking, Unsynced, innermost, open_blocks, this_thread
from .plans import Plan
from .profiling import profiled
from .state import LayerState

_FIRST_AND_REPEAT = Direction.FORWARD, Direction.RECOMPUTED_FORWARD

at_next_backward: list[Callable[[], None]] = []  # each is called once, before any layer's next backward message


class CallRecord:
    """Every call has one, in eval mode too. It holds no input or output, since it outlives the backward pass."""

    absent = False
    mask: Tensor | None = None  # from `masked`,
    masked_by: Span | None = None  # and that block

    in_graph = False  # then it is Dynamo's forecast, and the graph's operator begins the real one
    in_backward = False
    may_be_repeated = False
    is_repeat = False
    first: CallRecord | None = None  # the one that it repeats, if that is known

    hidden_by: str | None = None  # what stands between a fused layer's output and the program
    may_join_again = False  # with an activation, as its latest run did

    # These are settled by `prepare_forward`, for a call that takes a step.
    number: int | None = None  # among the layer's synchronised calls, and so the same on every rank
    moved = False  # whether its batch has entered the running statistics
    plan: Plan

    def __init__(self, state: LayerState, inputs: Inputs, blocks: Sequence[Block] = ()) -> None:
        self.state = state
        self.synced = inputs.training
        if blocks:
            self.synced = inputs.training and innermost(blocks, Unsynced) is None
            self.absent = innermost(blocks, Absence) is not None

    def take_mask(self, masking: Masking, x: Tensor) -> Tensor | None:
        first = self.first
        if first is not None and first.masked_by is masking.span:
            masking.ask(self.state, x)  # which may draw random numbers, as it did before those that follow
            return first.mask
        mask = masking.mask_for(self.state, x)
        if self.may_be_repeated:
            self.masked_by, self.mask = masking.span, mask if mask is None else mask.clone()
        return mask

    def prepare_forward(
        self, inputs: Inputs, needs_grad: bool, directions: tuple[Direction, Direction] = _FIRST_AND_REPEAT
    ) -> tuple[Envelope, Inputs]:
        """Its message's header, and the inputs, without the buffers if this batch has moved them already."""
        state, first, running = self.state, self.first, inputs.running
        plan = self.plan = state.plans.find(inputs, self.synced)
        identity, moves = state.identity, running is not None and running.momentum != 0
        if first is not None and first.number is not None and first.synced == self.synced:
            self.number = first.number
        else:
            self.number = identity.calls = identity.calls + self.synced
        if self.is_repeat:  # some wrappers switch tracking off in the first forward, and count on the second
            moves = moves and not (first or self).moved
            inputs = inputs if moves else replaced(inputs, running=None)
        elif inputs.training and not self.in_backward:
            state.earlier_calls.latest_moved = moves
        if moves:
            (first or self).moved = True
            positions, ranks = inputs.x.numel() // plan.width, len(plan.group.ranks) * self.synced
            values_seen = state.history.add_batch(positions, inputs.mask, ranks)
            inputs = inputs if values_seen is None else inputs._replace(values_seen=values_seen)
        return plan.group.envelope(identity, directions[self.is_repeat], needs_grad, plan.width, self.number), inputs

    @property
    def step(self) -> Step:
        return self.plan.step

    @property
    def group(self) -> Group:
        return self.plan.group

    def envelope(self, direction: Direction) -> Envelope:
        """For a message of its backward pass."""
        while at_next_backward:
            at_next_backward.pop()()
        return self.plan.group.envelope(self.state.identity, direction, True, self.plan.width, self.number or 0)

    def backward(
        self, inputs: Inputs, statistics: Kept, y: Tensor | None, dy: Tensor, needs: Sequence[bool]
    ) -> Gradients:
        envelope = self.envelope(Direction.BACKWARD) if needs[0] else None
        run = profiled(self.plan.step.backward, self.plan.group, self.state.identity, "backward")
        return run(envelope, inputs, statistics, y, dy, needs)


def begin(state: LayerState, inputs: Inputs) -> tuple[CallRecord, Sequence[Block]]:
    """A call's record, and the blocks that hold for it."""
    place, training = find_place(), inputs.training
    blocks: Sequence[Block] = ()
    if place is not None and replay.is_repeat(state, training, place):
        earlier, blocks = replay.recall(state, training, place)
        record = CallRecord(state, inputs, blocks)
        record.is_repeat, record.first = True, earlier and (earlier.first or earlier)
        record.moved = bool(state.earlier_calls.latest_moved)  # for want of a `first`
    else:
        state.earlier_calls.latest_spans = ()
        if this_thread.blocks:
            blocks = open_blocks(state, training)
            if place is not None or state.earlier_calls.wrappers is None:
                state.earlier_calls.latest_spans = state.earlier_calls.remember(blocks)
            for block in this_thread.blocks:
                block.saw_a_call = True
        record = CallRecord(state, inputs, blocks)
    if place is not None:
        record.in_backward, record.may_be_repeated = place.backward != NO_BACKWARD, bool(place.entered)
        replay.leave(record, blocks, state, training, place)
    return record, blocks
