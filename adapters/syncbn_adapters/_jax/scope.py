"""From scopes and flags to `axis_index_groups`."""

from __future__ import annotations

import hashlib
import socket
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.message import pack_bytes, unpack_bytes
from syncbn_core.scope import Scope, ScopeInForce, check_divides, check_scope, find_surprise, partition, resolve_scope
from syncbn_core.settings import find_misspellings, read_settings

from .peers import axis_names

_NOTE_BYTES = 48


def axis_index_groups(
    devices: Mesh | Sequence[Any], axis_name: Hashable | None = None, *, scope: Scope | None = None
) -> list[list[int]] | None:
    """The groups of `scope`, or of the environment's variables; None if the whole axis is one group.

    `devices` is the `Mesh` of a `shard_map`, with the `axis_name` to divide if it has several, or the devices of a
    `pmap`. `scope` is "node", "global" or a number of consecutive devices.

    Every process that owns one of the devices must make this call, outside `jit`: they compare flags and node names.
    """
    lines = _lines_along_axis(devices, axis_name)
    settings = read_settings()
    for misspelling in find_misspellings():
        warnings.warn(misspelling, stacklevel=2)
    chosen = resolve_scope(None if scope is None else check_scope(scope), settings)
    node_of = _meet(list(lines.flat), chosen, settings.node or socket.gethostname())
    check_divides(chosen, lines.shape[1], "SYNCBN_SCOPE" if scope is None else "scope")
    groups, *others = (partition(chosen, [node_of[device] for device in line]) for line in lines)
    if any(other != groups for other in others):
        raise ValueError(
            f"the nodes divide axis {axis_name!r} differently in different parts of the mesh, and JAX takes one set of "
            "groups for all; order the mesh's devices by node, or pass scope='global' or a number"
        )
    sizes = [len(group) for group in groups]
    if len(set(sizes)) > 1:
        raise ValueError(
            f"node scope gives groups of {sizes} devices, but JAX needs groups of one size; "
            "use as many devices on every node, or pass scope='global' or a number"
        )
    if len(groups) == 1:
        return None
    surprise = find_surprise(chosen, groups, settings)
    if surprise and lines.flat[0].process_index == jax.process_index():
        warnings.warn(surprise, stacklevel=2)
    return [list(group) for group in groups]


def _lines_along_axis(devices: Any, axis_name: Hashable | None) -> Array:
    """The devices, with a row for each place on the mesh's other axes and a column for each axis index."""
    if not isinstance(devices, Mesh):
        line = np.array(devices, dtype=object)
        if line.ndim != 1 or not line.size or not all(isinstance(device, jax.Device) for device in line):
            raise TypeError(f"expected a jax.sharding.Mesh or a list of devices such as jax.devices(), got {devices!r}")
        if list(line) == jax.devices():  # pmap takes those process by process, which need not be their own order
            line = line[np.argsort([device.process_index for device in line], kind="stable")]
        return line[None]
    known = devices.axis_names
    names = known if axis_name is None and len(known) == 1 else axis_names(axis_name)
    if not names or not set(names) <= set(known):
        raise ValueError(f"axis_name={axis_name!r} is not an axis of this mesh; pass the batch axis, one of {known}")
    grid = np.moveaxis(devices.devices, [known.index(name) for name in names], range(-len(names), 0))
    return grid.reshape(-1, np.prod(grid.shape[-len(names) :]))


def _meet(devices: list[Any], scope: ScopeInForce, node: str) -> dict[Any, str]:
    """Check that the processes want the same scope, and learn each device's node."""
    notes = _share(devices, f"{scope} {hashlib.blake2b(node.encode(), digest_size=8).hexdigest()}")
    scopes, nodes = zip(*(note.split() for note in notes))
    process_wanting = {wanted: device.process_index for wanted, device in zip(scopes, devices)}
    if len(process_wanting) > 1:
        wishes = " but ".join(f"{wanted} in process {process}" for wanted, process in process_wanting.items())
        raise SyncError(
            f"the processes disagree on the scope: it is {wishes}. Give them all the same scope=, SYNCBN_SCOPE, "
            "BYTEPS_SYNC_BN_GLOBAL and BYTEPS_SKIP_SYNC_BN; a launcher does not always pass the environment on."
        )
    return dict(zip(devices, nodes))


def _share(devices: list[Any], note: str) -> list[str]:
    """For each device, the note of the process that owns it."""
    if all(device.process_index == jax.process_index() for device in devices):
        return [note] * len(devices)
    mesh = Mesh(np.array(devices), "devices")
    words = pack_bytes(note.encode(), _NOTE_BYTES).astype(np.float32)[None]
    with jax.set_mesh(mesh):
        spread = jax.make_array_from_callback(
            (len(devices), words.size), NamedSharding(mesh, PartitionSpec("devices")), lambda _: words
        )
        rows = jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))(spread)
    return [unpack_bytes(row).decode() for row in np.asarray(rows)]
