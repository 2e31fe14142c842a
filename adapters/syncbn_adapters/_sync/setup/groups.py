"""Set-up, once for each scope of a job: the ranks compare settings and find their groups."""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple

from syncbn_core import SyncError
from syncbn_core.collective import Runtime, UsersGroup, World
from syncbn_core.errors import PLAIN_ADVICE, Advice, list_ranks
from syncbn_core.scope import Scope, ScopeInForce, check_divides, find_surprise, partition, resolve_scope
from syncbn_core.settings import Settings, find_misspellings

from ..fault_reports import FaultReports
from ..group import Group, solo_group
from ..handshake import Handshake, shorten, warn_once
from ..transports.choose import choose_transport
from .launcher import check_alone


class Request(NamedTuple):
    """Which group a layer wants: a description, not a handle."""

    scope: Scope | None
    given: UsersGroup | None
    settings: Settings
    advice: Advice = PLAIN_ADVICE


def find_group(runtime: Runtime, request: Request, caller: object, device: Any = None) -> Group:
    """This rank's group. The first request of its kind is a collective of the whole job, or of the user's group."""
    world = runtime.world()
    if world is None:
        if not request.settings.skip:
            check_alone(runtime, False, caller)
        return solo_group(request.settings)
    directory = world.directory
    group: Group | None = directory.by_request.get(request)
    if group is None or group.is_closed:
        settings = request.settings
        scope = resolve_scope(request.scope if request.given is None else "global", settings, runtime.default_scope)
        key = (scope, request.given, *settings.shared().values(), settings.node)
        group = directory.by_scope.get(key)
        if group is None or group.is_closed:
            if world.size == 1 and not settings.skip and not world.spans_job:
                check_alone(runtime, True, caller)
            group = directory.by_scope[key] = _set_up(runtime, world, request, scope, caller, device)
        directory.by_request[request] = group
    return group


def groups_of(world: World) -> list[Group]:
    """Those that have peers, or a channel."""
    return list(world.directory.by_members.values())


def raise_late_fault(world: World) -> None:
    """For a call that builds on what any group of the job has done."""
    for group in groups_of(world):
        if group.fault is not None:
            raise group.late_fault()


def _set_up(
    runtime: Runtime, world: World, request: Request, scope: ScopeInForce, caller: object, device: Any
) -> Group:
    for misspelling in find_misspellings():
        warn_once(world, misspelling)
    rank, (_, given, settings, advice) = world.rank, request
    ranks = tuple(range(world.size)) if given is None else given.ranks  # who takes part
    if world.size == 1 or ranks == (rank,):
        if world.size > 1 and not settings.skip:
            warn_once(
                world,
                f"nothing is synchronised in {caller} on rank {rank}, as its process_group has no other rank. "
                "Give it a larger group, or scope=1 if that is intended.",
            )
        return Group((rank,), rank, settings, nodes=[settings.node or world.node_hint()])
    if not ranks:
        raise ValueError(
            f"rank {rank} is not in the process_group that {caller} was given; give each rank its own group"
        )
    if rank not in ranks:
        raise ValueError(
            f"{caller} belongs to the group of {list_ranks(ranks)}, but this is rank {rank}; "
            "give it this rank's group with convert(model, process_group=...)"
        )
    if request.scope is not None:
        check_divides(scope, len(ranks))
    handshake = Handshake(runtime.name, world, given, ranks, settings, advice, caller, device)
    nodes, name = _introduce(handshake, scope)
    # Only now, so that a size which reached only some ranks leaves none of the others waiting.
    check_divides(scope, len(ranks), "SYNCBN_SCOPE")
    groups = [tuple(ranks[index] for index in group) for group in partition(scope, nodes)]
    # Scopes that come to the same groups share one transport, so that their layers can meet and be told apart.
    key = (tuple(groups), given, *settings.shared().values(), tuple(nodes))
    group: Group | None = world.directory.by_members.get(key)
    if group is None or group.is_closed:
        mine, side = next(group for group in groups if rank in group), world.side_channel
        reports = None if side is None else FaultReports(side, f"{name}/{mine[0]}", mine, rank)
        transport, hosts = choose_transport(handshake, groups, dict(zip(ranks, nodes)), reports)
        group = Group(mine, rank, settings, transport, nodes, reports, world.lost_error, advice, hosts)
        world.directory.by_members[key] = group
    if surprise := find_surprise(scope, groups, settings):
        handshake.warn(surprise)
    return group


def _introduce(handshake: Handshake, scope: ScopeInForce) -> tuple[list[str], str]:
    """Check that the ranks want the same. Returns each one's node, and a name that no other set-up has."""
    world, settings = handshake.world, handshake.settings
    wanted = {**settings.shared(), "scope": str(scope)}
    notes = handshake.share([list(wanted.values()), shorten(settings.node), world.node_hint(), secrets.token_hex(8)])
    values, named, hints, names = zip(*notes.values())
    for position, variable in enumerate(wanted):
        holders: dict[str, list[int]] = {}
        for rank, own in zip(notes, values):
            holders.setdefault(own[position], []).append(rank)
        if len(holders) > 1:
            found = " but ".join(f"{value} on {list_ranks(ranks)}" for value, ranks in holders.items())
            raise SyncError(
                f"the ranks disagree on {variable}: it is {found}. Give every rank the same value; "
                "a launcher does not always pass the environment on to other nodes."
            )
    return [own or found for own, found in zip(named, world.name_nodes(hints))], names[0]
