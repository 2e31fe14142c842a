"""A message from a CUDA device is sent once the hosts of its node have found that they are in one call.

The hosts wait for each other in shared memory, and never for a device. Each has then promised to launch, so a device
waits only for work that is on its way. Whatever can fail, such as compiling or allocating, must come before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from syncbn_core.arrays import Array
from syncbn_core.collective import UnequalSizes, Wait

from .group import Envelope
from .hosts import NodeHosts

_Result = TypeVar("_Result")


def send_agreed(
    envelope: Envelope, launch: Callable[[Array, Wait], _Result], tensor: Array, is_set_up: bool = False
) -> _Result:
    """A set-up is no message of the job's, and so is not timed."""
    hosts, transport = envelope.group.hosts, envelope.transport()
    if transport.warn_of_a_detour is not None:
        transport.warn_of_a_detour()
    send = envelope.run if is_set_up else envelope.send
    if hosts is None:
        return send(launch, tensor)
    try:
        result, headers = send(functools.partial(_agree_and_launch, envelope, hosts, launch), tensor)
    except UnequalSizes as error:
        fault = envelope.at_odds(error)
        if not hosts.are_the_group:  # the other nodes have begun a collective that this one will not join
            _break_promise(envelope, hosts, fault)
        raise fault from None
    if headers is not None:
        envelope.group.check_headers(headers, hosts.ranks)
    return result


def _agree_and_launch(
    envelope: Envelope, hosts: NodeHosts, launch: Callable[[Array, Wait], _Result], tensor: Array, wait: Wait
) -> tuple[_Result, Array | None]:
    try:
        headers = hosts.agree(envelope.in_float32, wait)
        return launch(tensor, wait), headers
    except UnequalSizes:
        raise
    except BaseException as error:
        _break_promise(envelope, hosts, error)
        raise


def _break_promise(envelope: Envelope, hosts: NodeHosts, error: BaseException) -> None:
    envelope.cut_short()
    if envelope.group.reports is not None and not hosts.are_the_group:
        envelope.group.reports.tell_failure(error, envelope.wait())
