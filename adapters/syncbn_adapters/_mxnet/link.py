"""What joins one layer to the same layer on the other ranks."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakKeyDictionary

from syncbn_core import GradientSums, Moments, SyncError, merge_moments, reduce_gradient_sums
from syncbn_core.arrays import Array
from syncbn_core.errors import Advice
from syncbn_core.message import Direction, Identity, read_gradient_sums, read_moments, write_message
from syncbn_core.scope import Scope
from syncbn_core.settings import Settings

from .._sync.group import Envelope, Group
from .._sync.setup.groups import Request, find_group
from .._sync.transports.runtime import OverRuntime
from .mpi import RUNTIME, Channel

_ADVICE = Advice(
    keep_order="Every rank of a group must call the same layers in the same order; wrap rank-specific calls in "
    "autograd.predict_mode().",
    other_layers="Gluon numbers layers as they are built; if the ranks build different networks, give this one "
    "a prefix=.",
)
_set_up_lock = threading.Lock()


class Link:
    """One layer's way to its group."""

    def __init__(self, name: str, scope: Scope | None, settings: Settings, parameter: Any = None) -> None:
        self.identity = Identity(name)
        # Shared memory matches calls by order; MPI uses its own within a node.
        self._request = Request(scope, None, settings._replace(transport="runtime"), _ADVICE)
        self._parameter = parameter
        self._bound: WeakKeyDictionary[object, object] = WeakKeyDictionary()  # operators that train, and their contexts

    def group(self) -> Group:
        """Find this rank's group. The first call for each scope is a collective of the whole job."""
        skip = self._request.settings.skip
        # Not list_ctx(), which raises if an executor holds the values instead.
        contexts = getattr(self._parameter, "_ctx_list", None) or ()
        self._check_contexts(len(contexts))
        with _set_up_lock:
            if not skip:
                RUNTIME.check_not_under_kvstore(self.identity)
            return find_group(RUNTIME, self._request, self.identity)

    def check_one_context(self, operator: object, context: object) -> None:
        """For a symbol, whose parameters belong to a Module, which binds it once for each context."""
        with _set_up_lock:
            self._bound[operator] = context
            self._check_contexts(len(set(self._bound.values())))

    def _check_contexts(self, count: int) -> None:
        if count > 1 and not self._request.settings.skip:
            raise ValueError(
                f"{self.identity} is on {count} contexts, but synchronises one for each process. Start a "
                "process for each device, or pass all the shards to cross_device_batch_norm()."
            )

    def begin(self, width: int, in_program_order: bool) -> Exchanges:
        group = self.group()
        with _set_up_lock:
            return Exchanges(group, self.identity, width, in_program_order)


class Exchanges:
    """The exchanges of one call of a layer: a forward pass, and any backward pass that belongs to it.

    It takes a number on the user's thread, and so in program order. Messages pair by that number, whatever order the
    engine runs them in, and their headers then show whether all ranks were in the same layer.
    """

    def __init__(self, group: Group, identity: Identity, width: int, in_program_order: bool) -> None:
        self._group = group
        self._identity = identity
        # The operator joins the backward pass whether or not its input needs a gradient.
        self._forward = group.envelope(identity, Direction.FORWARD, True, width)
        self._backward = group.envelope(identity, Direction.BACKWARD, True, width)
        self._call_number = 0 if group.alone else next(self._channel.call_numbers)
        self._may_merge = in_program_order

    @property
    def _channel(self) -> Channel:
        assert self._group.transport is not None and isinstance(self._group.transport.channel, Channel)
        return self._group.transport.channel

    def merge(self, local: Moments) -> Moments:
        if self._group.alone:
            return local
        if not self._may_merge:
            raise ValueError(
                f"{self._identity} cannot train with peers under static_shape=True or in a bound executor, where MXNet "
                "reuses operators and hides the order of their calls. Use hybridize() or hybridize(static_alloc=True)."
            )
        self._may_merge = False
        return merge_moments(read_moments(self._exchange(self._forward, *local), len(local.mean)))

    def reduce(self, local: GradientSums) -> GradientSums:
        if self._group.alone:
            return local
        return reduce_gradient_sums(read_gradient_sums(self._exchange(self._backward, 0.0, *local), len(local.dy)))

    def _exchange(self, envelope: Envelope, count: Array, first: Array, second: Array) -> Array:
        channel, message = self._channel, write_message(envelope.words, [count], first, second)
        if channel.mailbox.fault is not None:
            raise SyncError(channel.mailbox.fault)
        by_number = OverRuntime(RUNTIME.name, channel.about((self._call_number, envelope.header.direction)))
        try:
            return envelope.exchange(message, transport=by_number)
        except SyncError as error:
            channel.mailbox.abandon(str(error))
            raise
