"""The `with` blocks that change what a call does, and the one context that holds them for each thread."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, Union

from torch import Tensor

from syncbn_core.message import Identity

from ..common.checks import check_extras
from ..common.compat import is_compiling
from .checkpoints import Place, Span, find_place
from .state import LayerState

MaskSource = Union[Tensor, Callable[[str, Tensor], "Tensor | None"]]
_Kind = TypeVar("_Kind", bound="Block")


class Block:
    # A block that is part of a compiled graph has neither of these.
    span: Span | None = None
    place: Place | None = None  # where it was entered, while it is open
    saw_a_call = False

    def applies_to(self, state: LayerState, training: bool) -> bool:
        return training


class Unsynced(Block):
    pass


class Absence(Block):
    pass


class Masking(Block):
    def __init__(self, source: MaskSource, names: dict[LayerState, str]) -> None:
        self._source = source
        self._names = names
        # Dynamo would compile each layer anew to look it up in `names`. So while the block is open, the layers know
        # their names too, under a key that is the same in every step.
        self.key = (this_thread.number, len([block for block in this_thread.blocks if isinstance(block, Masking)]))

    @contextmanager
    def entered(self) -> Iterator[None]:
        with inside(self):
            for state, name in self._names.items():
                # As an Identity, since torch 2.6 would recompile for a str.
                state.masks.names[self.key], state.masks.were_used = Identity(name), True
                if self.span is not None:  # in a graph under no_grad, an eval-mode call leaves no trace
                    state.earlier_calls.remember([self])
            try:
                yield
            finally:
                for state in self._names:
                    state.masks.names.pop(self.key, None)

    def applies_to(self, state: LayerState, training: bool) -> bool:
        return self.key in state.masks.names if is_compiling() else state in self._names

    def _name_of(self, state: LayerState) -> str:
        return (state.masks.names[self.key].name or "") if is_compiling() else self._names[state]

    def ask(self, state: LayerState, x: Tensor) -> Tensor | None:
        return self._source if isinstance(self._source, Tensor) else self._source(self._name_of(state), x)

    def mask_for(self, state: LayerState, x: Tensor) -> Tensor | None:
        mask = self.ask(state, x)
        try:
            check_extras(state.identity, x, mask, None, False)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"the mask of masked() does not fit layer '{self._name_of(state)}', whose input has shape "
                f"{tuple(x.shape)}: {error}. Where layers need different masks, pass a function (name, input) -> mask "
                "or None."
            ) from None
        return mask


_thread_numbers = itertools.count()


class _Context(threading.local):  # XLA replicas are threads
    def __init__(self) -> None:
        self.number = next(_thread_numbers)
        self.blocks: list[Block] = []  # the innermost comes last


this_thread = _Context()


@contextmanager
def inside(block: Block) -> Iterator[None]:
    if not is_compiling():
        block.span, block.place = Span(block), find_place()
    blocks = this_thread.blocks  # a loop's iterator may be freed by another thread
    blocks.append(block)
    try:
        yield
    finally:
        blocks.remove(block)
        if block.span is not None:
            block.span.close()
            block.place = None


def open_blocks(state: LayerState, training: bool) -> list[Block]:
    return [block for block in this_thread.blocks if block.applies_to(state, training)]


def innermost(blocks: Sequence[Block], kind: type[_Kind]) -> _Kind | None:
    alike = [block for block in blocks if isinstance(block, kind)]
    return alike[-1] if alike else None


def is_unsynced() -> bool:
    return innermost(this_thread.blocks, Unsynced) is not None


@contextmanager
def unsynced() -> Iterator[None]:
    """No collective in this block, nor in its backward pass: each layer uses this rank's batch alone."""
    with inside(Unsynced()):
        yield


@contextmanager
def absent() -> Iterator[None]:
    """In this block the rank takes part in every exchange, but its batch counts for nothing.

    Its layers give finite output and zero gradients, and their buffers move with the group's. It must still run the
    backward pass, in the block or after it.
    """
    with inside(Absence()):
        yield
