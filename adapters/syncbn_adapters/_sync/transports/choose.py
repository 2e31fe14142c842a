"""The transports that a set-up's groups agree on. Every choice here rests on what all ranks know."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from syncbn_core.collective import Collective
from syncbn_core.scope import Ranks

from ..fault_reports import FaultReports
from ..handshake import Handshake, shorten, warn_once
from ..hosts import NodeHosts
from ..transport import Transport, is_large
from . import segment
from .node_link import NodeLink
from .runtime import OverRuntime, SelectedRows
from .shared_memory import SharedMemory
from .summed import Summed
from .two_level import Topology, TwoLevel


class _Attached(NamedTuple):
    own: SharedMemory | None
    nodes: list[Ranks]  # all that have a segment
    caveat: str  # a warning about the rest, for one rank to give


def choose_transport(
    handshake: Handshake, groups: list[Ranks], node_of: Mapping[int, str], reports: FaultReports | None
) -> tuple[Transport | None, NodeHosts | None]:
    """That of this rank's group, if it has somebody to talk to; and those of them who share this rank's memory."""
    rank = handshake.world.rank
    mine = next(group for group in groups if rank in group)
    attached = _share_memory(handshake, _wanted_segments(handshake, groups, node_of))
    hosts = attached.own and NodeHosts(attached.own, next(n for n in attached.nodes if rank in n), mine, reports)
    # Under NCCL alone few vectors are the host's, and a second communicator for two levels would take GPU memory.
    if handshake.channel.detours_over_device:
        whole_groups = [node for node in attached.nodes if node in groups]
        attached = attached._replace(own=attached.own if mine in whole_groups else None, nodes=whole_groups)
    channel = _find_channel(handshake, groups, mine, attached.nodes)
    transport = _build_levels(handshake, groups, mine, attached, channel, reports) or attached.own
    if transport is None:
        if channel is None:
            return None, None
        transport = OverRuntime(handshake.runtime_name, channel)
    transport.channel = channel
    if isinstance(channel, SelectedRows):
        transport.name += " (global gather)"
        transport.largest_in_step = max(map(len, groups))
    if attached.caveat:  # only at a message that would have used shared memory
        transport.warn_of_a_detour = functools.partial(warn_once, handshake.world, attached.caveat)
    return transport, hosts


def _wanted_segments(handshake: Handshake, groups: list[Ranks], node_of: Mapping[int, str]) -> list[Ranks]:
    """The ranks that one group has on one node, wherever they are several."""
    if handshake.settings.transport != "auto" or not handshake.world.uses_shared_memory:
        return []
    wanted: list[Ranks] = []
    for group in groups:
        on_node: dict[str, list[int]] = {}
        for member in group:
            on_node.setdefault(node_of[member], []).append(member)
        wanted += [tuple(members) for members in on_node.values() if len(members) > 1]
    return wanted


def _share_memory(handshake: Handshake, wanted: list[Ranks]) -> _Attached:
    if not wanted:
        return _Attached(None, [], "")
    rank, name, failure, memory = handshake.world.rank, "", "", None
    own = next((node for node in wanted if rank in node), None)
    if own is not None and own[0] == rank:
        try:
            name = segment.create_segment(len(own))
        except OSError as error:
            failure = str(error)
    try:
        offered = handshake.share(name)
        if own is not None and offered[own[0]]:
            try:
                memory = SharedMemory(offered[own[0]], own.index(rank), len(own))
            except OSError as error:
                failure = str(error)
        failures = handshake.share(shorten(failure))
    finally:
        if name:
            segment.unlink_segment(name)
    served = [node for node in wanted if not any(failures[member] for member in node)]
    culprit, caveat = next((member for member, failure in failures.items() if failure), None), ""
    if own is not None and culprit in own and own[0] == rank:
        caveat = (
            f"rank {culprit} cannot use shared memory ({failures[culprit]}), so its node's ranks use "
            f"{handshake.runtime_name}, which is slower. Set SYNCBN_TRANSPORT=runtime to choose that yourself."
        )
    if memory is not None and own not in served:
        memory.close()
        memory = None
    return _Attached(memory, served, caveat)


def _find_channel(handshake: Handshake, groups: list[Ranks], mine: Ranks, served: list[Ranks]) -> Collective | None:
    """The runtime's, among all ranks of this one's group."""
    if len(groups) == 1:
        return handshake.channel
    plural = [group for group in groups if len(group) > 1]
    is_needed = any(group not in served for group in plural)
    if not is_needed and not (plural and handshake.world.carries_device_tensors):
        return None
    channel = handshake.world.split(groups, handshake.device, handshake.settings.timeout)
    if channel is None and is_needed:
        handshake.warn(
            f"{handshake.runtime_name} has no channel for this scope here and shared memory cannot serve every group, "
            "so syncbn gathers from all ranks and keeps each group's rows. The statistics are right, but all ranks of "
            "the job must keep in step."
        )
        return SelectedRows(handshake.channel, mine)  # which waits for everyone, even those who could do without it
    return channel if len(mine) > 1 else None


def _build_levels(
    handshake: Handshake,
    groups: list[Ranks],
    mine: Ranks,
    attached: _Attached,
    collective: Collective | None,
    reports: FaultReports | None,
) -> Transport | None:
    """None where one plain allgather serves the group, be it over shared memory or over the runtime."""
    world, rank = handshake.world, handshake.world.rank
    shares_with = {member: node for node in attached.nodes for member in node}

    def nodes_of(ranks: Ranks) -> list[Ranks]:
        return sorted({shares_with.get(member, (member,)) for member in ranks})

    first_ranks = [tuple(node[0] for node in nodes_of(group)) for group in groups]
    first_ranks = [firsts for firsts, group in zip(first_ranks, groups) if 1 < len(firsts) < len(group)]
    of_first_ranks = None
    # A user's group cannot be split without the rest.
    if first_ranks and world.splits_freely and handshake.given is None:
        of_first_ranks = world.split(first_ranks, handshake.device, handshake.settings.timeout)

    members, sums = mine, False
    if isinstance(collective, SelectedRows):
        members, collective = handshake.ranks, handshake.channel
    elif collective is None or mine in attached.nodes:
        return None
    else:
        groups, sums = [mine], is_large(nodes_of(mine)) and collective.can_sum(np.empty(0), handshake.wait)
    nodes = nodes_of(members)
    if len(nodes) == len(members) and not sums:
        return None
    by_first_ranks = of_first_ranks is not None and len(nodes) < len(members)
    if of_first_ranks is not None and by_first_ranks:
        members, collective = tuple(node[0] for node in nodes), of_first_ranks
    place_of = {member: place for place, member in enumerate(members)}
    speakers = [[place_of[member] for member in node if member in place_of] for node in nodes]
    link = NodeLink(collective, speakers, place_of[rank]) if rank in place_of else None
    name = "shared memory + " * any(len(node) > 1 for node in nodes) + handshake.runtime_name + " (allreduce)" * sums
    kind = Summed if sums else TwoLevel
    return kind(name, Topology(nodes, groups, by_first_ranks), rank, attached.own, link, reports)
