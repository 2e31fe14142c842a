"""The devices that share statistics along a named axis, and the allgather among them."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import all_gather_p

from syncbn_core.arrays import Array
from syncbn_core.scope import Ranks

Groups = Sequence[Sequence[int]]


class Peers(NamedTuple):
    axes: tuple[Hashable, ...] = ()  # none: a group of one
    groups: tuple[Ranks, ...] | None = None  # None: the whole axis
    sizes: tuple[int, ...] = ()  # of the axes; under jit, a derivative is traced when those of vmap are no longer bound

    def allgather(self, vectors: Sequence[Array]) -> list[Array]:
        """Each of these vectors with a leading axis of peers, in one collective."""
        rows = self._gather(jnp.stack(vectors))
        return [rows[:, index] for index in range(len(vectors))]

    def _gather(self, message: Array) -> Array:
        if not self.axes:
            return message[None]
        on_mesh = jax.sharding.get_abstract_mesh().manual_axes
        if set(self.axes) <= set(on_mesh):
            if self.groups is None:
                return _gather_on_mesh(self.axes, message)
            return lax.all_gather(message, self.axes, axis_index_groups=self.groups)
        # vmap's collectives take one axis at a time, and no groups.
        rows = message
        for axis, size in reversed(list(zip(self.axes, self.sizes))):
            rows = _gather_on_mesh((axis,), rows) if axis in on_mesh else _gather_in_vmap(axis, size, rows)
        rows = rows.reshape(-1, *message.shape)
        if self.groups is None:
            return rows
        group_of = {index: group for group in self.groups for index in group}
        index = 0
        for axis, size in zip(self.axes, self.sizes):
            index = index * size + lax.axis_index(axis)
        return rows[jnp.array([group_of[member] for member in sorted(group_of)])[index]]


def _gather_in_vmap(axis: Hashable, size: int, message: Array) -> Array:
    """lax.all_gather would look the axis up, and within shard_map take it for one of the mesh."""
    options = {"all_gather_dimension": 0, "axis_index_groups": None, "tiled": False}
    return all_gather_p.bind(message, axis_name=(axis,), axis_size=size, **options)


def _gather_on_mesh(axes: tuple[Hashable, ...], message: Array) -> Array:
    # Where shard_map tracks replication, "invarying" lets the statistics leave it as replicated, with out_specs=P().
    replicated = set(axes) - _varying_axes(message)
    message = lax.pcast(message, tuple(sorted(replicated, key=str)), to="varying") if replicated else message
    return lax.all_gather(message, axes, to="invarying" if _varying_axes(message).intersection(axes) else "varying")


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
        sizes = tuple(map(lax.axis_size, axes))
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not bound here. Call this inside shard_map, pmap or vmap with that axis "
            "name. Under plain jit, pass axis_name=None: the statistics of a sharded array are already global."
        ) from None
    groups = () if axis_index_groups is None else _check_groups(axis_index_groups, math.prod(sizes))
    if len(groups) <= 1:
        return Peers(axes, None, sizes)
    return Peers() if len(groups) == math.prod(sizes) else Peers(axes, groups, sizes)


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
