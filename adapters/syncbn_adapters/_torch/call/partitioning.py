"""Telling the compiler's partitioner what to keep for the backward pass, and what to make again."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ..common.compat import CAST, current_tracer
from ..fuse.saved import LONGEST_CHAIN

_IS_MADE_AGAIN = "syncbn_made_again"  # in a node's meta
_COPIES = CAST, torch.ops.aten.constant_pad_nd.default


@contextmanager
def nodes_made() -> Iterator[list[Node]]:
    """Those that the block adds to the graph, once it has ended. There are none unless one is being traced."""
    tracer, nodes = current_tracer(), list[Node]()
    last = None if tracer is None else next(iter(reversed(tracer.graph.nodes)))
    yield nodes
    if tracer is not None:
        nodes += itertools.takewhile(lambda node: node is not last, reversed(tracer.graph.nodes))


def kept(operator: Any, *arguments: Any) -> Any:
    """Call one that is never to be run again, not even under a checkpoint. Its results are small."""
    with nodes_made() as nodes:
        results = operator(*arguments)
    for node in nodes:
        if operator.default in (node.target, *node.args[:1]):  # bare, or made functional
            for own in (node, *node.users):
                own.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return results


def make_again(nodes: list[Node]) -> None:
    """These, and what the forward pass has made from them value by value, as activations and residual sums do."""
    pending = list(nodes)
    for node in nodes:
        node.meta[_IS_MADE_AGAIN] = True
    while pending:
        node = pending.pop()
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", 0)
        for user in node.users:
            if not user.meta.get(_IS_MADE_AGAIN) and _is_cheap(user):
                user.meta[_IS_MADE_AGAIN] = True
                pending.append(user)


def _is_cheap(node: Node) -> bool:
    operator: Any = node.target
    if operator is torch.ops.aten.add.Tensor and len(node.all_input_nodes) == 2:
        if _IS_MADE_AGAIN in node.meta:
            return False
        # Now and then one is kept, since backward holds the outputs of a whole chain of blocks at once.
        node.meta[_IS_MADE_AGAIN] = False
        sums: int = next(vars(node.graph).setdefault("_syncbn_sums", itertools.count(1)))
        return sums % (LONGEST_CHAIN + 1) > 0
    is_pointwise = torch.Tag.pointwise in getattr(operator, "tags", ()) or operator in _COPIES
    is_view = getattr(operator, "is_view", False)
    return (is_pointwise or is_view) and all(given.meta.get(_IS_MADE_AGAIN) for given in node.all_input_nodes)
