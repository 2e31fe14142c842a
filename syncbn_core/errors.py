"""The error for faults between ranks, and the wording that its messages share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

_MOST_RANKS_LISTED = 8


class SyncError(RuntimeError):
    """The ranks of a job disagree, or one of them is late, dead or not set up."""


class Advice(NamedTuple):
    """Remedies for ranks that are out of step. A framework's layer replaces them with its own words."""

    keep_order: str = "Every rank of a group must call the same layers in the same order."
    other_layers: str = ""  # these three follow `keep_order`: for ranks in different layers,
    other_steps: str = ""  # for ranks that may have different numbers of steps,
    missed_set_up: str = ""  # and for one that does not come to a set-up
    restore_in_place: str = "To restore a model on one rank only, load values into it rather than copy it."
    same_gradients: str = "Ask for the same gradients on every rank."
    name_layers: str = "Give each layer a name."
    one_layer: str = ""  # for names that were found, of which one ends in the other

    def with_order(self, *more: str) -> str:
        return " ".join(filter(None, (self.keep_order, *more)))


PLAIN_ADVICE = Advice()


def list_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0, 1, 2', cut short where there are many."""
    ranks = list(ranks)
    listed = ", ".join(map(str, ranks[:_MOST_RANKS_LISTED]))
    if len(ranks) > _MOST_RANKS_LISTED:
        listed += f" and {len(ranks) - _MOST_RANKS_LISTED} more"
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def add_context(error: Exception, context: str) -> None:
    """Extend the message in place: callers, such as Horovod's elastic loop, depend on the error's type."""
    if len(error.args) == 1 and isinstance(error.args[0], (str, Exception)):
        error.args = (f"{context}: {error.args[0]}",)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror = f"{context}: {error.strerror}"
    else:
        error.args = (*error.args, context)
