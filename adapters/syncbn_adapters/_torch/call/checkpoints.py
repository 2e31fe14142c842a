"""Finding the checkpoints around a call.

Each is known by the object that lasts from its forward pass to its recomputation: the context of an autograd Function,
which is how every library's reentrant wrapper is built, or the frame of torch's non-reentrant one. Nothing but the
Python stack leads to them, and there they are recognised by their class.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..common import compat

_TORCHS_CHECKPOINT = vars(torch.utils.checkpoint)
_SPANS_KEPT = 8  # if an older one matters, so do these, which ended later


class Place(NamedTuple):
    entered: list[object]  # those that may repeat the caller later
    repeating: object | None  # the one that is repeating it now
    backward: int  # the running backward pass

    @property
    def is_repeat(self) -> bool:
        return self.repeating is not None or self.backward != compat.NO_BACKWARD

    def is_same_repeat(self, other: Place | None) -> bool:
        return other is not None and other.repeating is self.repeating and other.backward == self.backward


class Span:
    """When a `with` block ran, in the numbers of autograd's nodes. It lets go of the block when that ends."""

    def __init__(self, block: Any) -> None:
        self.block, self.kind = block, type(block)
        self.start: int = compat.next_node_number()
        self.end: float = math.inf

    def close(self) -> None:
        self.block, self.end = None, compat.next_node_number()


class EarlierCalls:
    """Of one layer. It is all that there is to go by under a checkpoint wrapper that hides its calls."""

    def __init__(self) -> None:
        self.latest_moved: bool | None = None  # the running statistics
        self.latest_spans: Sequence[Span] = ()
        self.recent_spans: Sequence[Span] = ()
        # Calls of `moments` share a state by chance, so one in a backward pass may be new. For them it holds, of each
        # kind of wrapper that an earlier one ran in, whether that showed itself.
        self.wrappers: set[bool] | None = None

    def remember(self, blocks: Sequence[Any]) -> Sequence[Span]:
        spans = [block.span for block in blocks if block.span is not None]
        self.recent_spans = [*(span for span in self.recent_spans if span not in spans), *spans][-_SPANS_KEPT:]
        return spans


def may_be_in_a_checkpoint() -> bool:
    """A Function switches forward-mode AD off, and torch's checkpoint sets hooks."""
    is_backward = compat.current_backward() != compat.NO_BACKWARD
    return is_backward or not compat.is_forward_ad_enabled() or compat.saved_tensor_hooks(True) is not None


def find_place() -> Place | None:
    """None where there is no sign of a checkpoint."""
    if not may_be_in_a_checkpoint():
        return None
    backward = compat.current_backward()
    entered: list[object] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name
        if name == "forward" or name == "backward":
            context = _function_context(frame)
            if context is not None and name == "backward":
                return Place(entered, context, backward)
            if context is not None:
                entered.append(context)
        elif frame.f_globals is _TORCHS_CHECKPOINT:
            for value in frame.f_locals.values():
                if compat.is_checkpoint_frame(value):
                    return Place(entered, value, backward)
                if isinstance(value, GeneratorType) and value.gi_frame is not None:
                    entered += filter(compat.is_checkpoint_frame, value.gi_frame.f_locals.values())
        frame = frame.f_back
    return Place(entered, None, backward)


def _function_context(frame: FrameType) -> FunctionCtx | None:
    code = frame.f_code
    if not code.co_argcount or code.co_varnames[0] == "self":  # reading a frame's locals is slow
        return None
    first = frame.f_locals.get(code.co_varnames[0])
    return first if isinstance(first, FunctionCtx) else None


@functools.cache
def prove_that_torchs_are_found() -> None:
    """Before a recomputation is put down to some other wrapper. A new thread has none of the caller's modes."""
    with ThreadPoolExecutor(1) as thread:
        if not all(thread.map(_is_found, (False, True))):
            raise RuntimeError(
                f"syncbn cannot tell which call a checkpoint of torch {torch.__version__} repeats, and might compute "
                "wrong gradients. Upgrade syncbn, use an earlier torch, or leave batch norm out of the checkpoints."
            )


def _is_found(reentrant: bool) -> bool:
    places = []

    def probe(x: Tensor) -> Tensor:
        places.append(find_place())
        return x.sin()

    x = torch.ones((), device="cpu", requires_grad=True)
    torch.utils.checkpoint.checkpoint(probe, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
    first, again = places
    return first is not None and again is not None and again.repeating in first.entered
