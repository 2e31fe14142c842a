"""Batches for four devices, the ways to spread them, and the comparison with the oracle."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from syncbn_adapters.jax import sync_batch_norm
from tests.runtimes import numpy_oracle as oracle
from tests.runtimes.numpy_oracle import assert_close

DEVICES, ROWS, LENGTH, WIDTH = 4, 6, 5, 3
EVERYONE = [[0, 1, 2, 3]]
UNEQUAL = (2, 6, 0, 5)  # valid rows on each device


class Batch(NamedTuple):
    """Every field has a leading axis of devices."""

    x: Any
    dy: Any
    mask: Any
    scale: Any
    bias: Any


def make_batch(rows=None, *, mean=0.0, dtype="float32", axis=-1) -> Batch:
    """Each device has a mean of its own. With `rows` there is a mask, and NaN where it is False."""
    rng = np.random.default_rng(0)
    shape = (DEVICES, ROWS, LENGTH, WIDTH)
    x = rng.normal(size=shape) + rng.normal(size=(DEVICES, 1, 1, WIDTH)) + mean
    dy = rng.normal(size=shape)
    mask = None
    if rows is not None:
        mask = (np.arange(ROWS)[:, None] < np.reshape(rows, (-1, 1, 1))) & (rng.random(shape[:-1]) < 0.8)
        x[~mask] = dy[~mask] = np.nan
    x, dy = (np.moveaxis(array, -1, axis % 3 + 1).astype(jnp.dtype(dtype)) for array in (x, dy))
    weights = rng.normal(size=(2, 1, WIDTH)).repeat(DEVICES, 1).astype("float64" if dtype == "float64" else "float32")
    return Batch(x, dy, mask, *weights)


def line_of_devices() -> Mesh:
    assert jax.device_count() == DEVICES, "run these tests through tests/runtimes/jax/run"
    return Mesh(np.array(jax.devices()), "data")


def with_shard_map(function, *, mesh=None, check_vma=True):
    """Like pmap: arguments and results have a leading axis of devices."""
    mesh = mesh or line_of_devices()

    def on_device(*arguments):
        results = function(*jax.tree.map(lambda array: array[0], arguments))
        return jax.tree.map(lambda array: array[None], results)

    spec = P(mesh.axis_names)
    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma))


TRANSFORMS = {
    "shard_map": with_shard_map,
    "shard_map_unchecked": lambda function: with_shard_map(function, check_vma=False),
    "pmap": lambda function: jax.pmap(function, "data"),
    "vmap": lambda function: jax.jit(jax.vmap(function, axis_name="data")),
}


def forward_and_backward(axis_name="data", **options):
    def run(batch: Batch):
        def forward(x, scale, bias):
            y, mean, var = sync_batch_norm(x, scale, bias, axis_name=axis_name, mask=batch.mask, **options)
            return y, (mean, var)

        y, backward, statistics = jax.vjp(forward, batch.x, batch.scale, batch.bias, has_aux=True)
        return (y, *backward(batch.dy), *statistics)

    return run


def expect(batch: Batch, group=EVERYONE[0], axis=-1) -> oracle.Expected:
    masks = None if batch.mask is None else batch.mask[group]
    return oracle.batch_norm(batch.x[group], batch.dy[group], batch.scale[0], batch.bias[0], axis=axis, masks=masks)


def check(results, batch: Batch, groups=EVERYONE, *, axis=-1, tolerance=2e-5) -> None:
    y, dx, dscale, dbias, mean, var = map(np.asarray, results)
    assert y.dtype == dx.dtype == batch.x.dtype
    assert mean.dtype == var.dtype == batch.scale.dtype
    for group in groups:
        expected = expect(batch, group, axis)
        assert_close(y[group], expected.y, tolerance)
        assert_close(dx[group], expected.dx, tolerance)
        assert_close(dscale[group], expected.dscale, 10 * tolerance)
        assert_close(dbias[group], expected.dbias, 10 * tolerance)
        assert_close(mean[group[0]], expected.mean, tolerance)
        assert_close(var[group[0]], expected.var, tolerance)
        assert (mean[group] == mean[group[0]]).all() and (var[group] == var[group[0]]).all()
