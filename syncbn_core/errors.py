"""The error for faults between ranks, and the wording that its messages share."""

from __future__ import annotations

from collections.abc import Iterable

_MOST_RANKS_LISTED = 8


class SyncError(RuntimeError):
    """The ranks of a job disagree, or one of them is late, dead or not set up."""


def list_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0, 1, 2', cut short where there are many."""
    ranks = list(ranks)
    listed = ", ".join(map(str, ranks[:_MOST_RANKS_LISTED]))
    if len(ranks) > _MOST_RANKS_LISTED:
        listed += f" and {len(ranks) - _MOST_RANKS_LISTED} more"
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"
