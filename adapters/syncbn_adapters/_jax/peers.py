"""The devices that share statistics along a named axis, and the allgather among them."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from syncbn_core.arrays import Array
from syncbn_core.scope import Ranks

Groups = Sequence[Sequence[int]]


class Peers(NamedTuple):
    axes: tuple[Hashable, ...] = ()  # none: a group of one
    groups: tuple[Ranks, ...] | None = None  # None: the whole axis

    def allgather(self, vectors: Sequence[Array]) -> list[Array]:
        """Each of these vectors with a leading axis of peers, in one collective."""
        rows = self._gather(jnp.stack(vectors))
        return [rows[:, index] for index in range(len(vectors))]

    def _gather(self, message: Array) -> Array:
        if not self.axes:
            return message[None]
        if self.groups is None:
            # Where shard_map tracks replication, this lets the statistics leave it as replicated, with out_specs=P().
            tracked = _varying_axes(message).intersection(self.axes)
            return lax.all_gather(message, self.axes, to="invarying" if tracked else "varying")
        if set(self.axes) <= set(jax.sharding.get_abstract_mesh().manual_axes):
            return lax.all_gather(message, self.axes, axis_index_groups=self.groups)
        # vmap's collectives take no groups.
        group_of = {index: group for group in self.groups for index in group}
        members = jnp.array([group_of[index] for index in sorted(group_of)])[lax.axis_index(self.axes)]
        return lax.all_gather(message, self.axes)[members]


def _varying_axes(array: Array) -> frozenset[Hashable]:
    """The mesh axes along which shard_map knows this array to differ."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def vary_like(model: Array, array: Array) -> Array:
    """`array`, marked as differing along every mesh axis that `model` does."""
    missing = _varying_axes(model) - _varying_axes(array)
    return lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def axis_names(axis_name: Any) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, (tuple, list)) else (axis_name,)


def find_peers(axis_name: Any, axis_index_groups: Groups | None) -> Peers:
    axes = axis_names(axis_name)
    if not axes:
        if axis_index_groups is not None:
            raise ValueError("axis_index_groups needs an axis to divide; pass axis_name too, or drop the groups")
        return Peers()
    try:
        size = lax.axis_size(axes)
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not bound here. Call this inside shard_map, pmap or vmap with that axis "
            "name. Under plain jit, pass axis_name=None: the statistics of a sharded array are already global."
        ) from None
    if axis_index_groups is None:
        return Peers(axes)
    groups = _check_groups(axis_index_groups, size)
    if len(groups) == 1:
        return Peers(axes)
    return Peers() if len(groups) == size else Peers(axes, groups)


def _check_groups(axis_index_groups: Groups, size: int) -> tuple[Ranks, ...]:
    try:
        groups = tuple(tuple(map(operator.index, group)) for group in axis_index_groups)
    except TypeError:
        raise TypeError(
            f"axis_index_groups={axis_index_groups!r} is not a list of lists of indices, such as [[0, 1], [2, 3]]; "
            "syncbn_adapters.jax.axis_index_groups() makes one from a scope"
        ) from None
    if sorted(index for group in groups for index in group) != list(range(size)):
        raise ValueError(
            f"axis_index_groups={axis_index_groups!r} does not divide an axis of {size}; "
            f"list each index from 0 to {size - 1} exactly once"
        )
    if len({len(group) for group in groups}) > 1:
        raise ValueError(f"axis_index_groups={axis_index_groups!r} differ in size; JAX needs groups of one size")
    return groups
