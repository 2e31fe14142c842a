"""sync_batch_norm on four host devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from syncbn_adapters.jax import sync_batch_norm
from tests.runtimes.jax.cases import (
    TRANSFORMS,
    UNEQUAL,
    WIDTH,
    Batch,
    check,
    expect,
    forward_and_backward,
    line_of_devices,
    make_batch,
    with_shard_map,
)
from tests.runtimes.numpy_oracle import TOLERANCE, TOLERANCE_AT_LARGE_MEAN, assert_close

INTERLEAVED = [[0, 2], [3, 1]]


def joined(array):
    return array.reshape(-1, *array.shape[2:])


def collectives(function, *arguments):
    return re.findall(r"stablehlo\.(all_\w+|reduce_scatter|collective_\w+)", function.lower(*arguments).as_text())


@pytest.mark.parametrize("groups", [None, INTERLEAVED], ids=["everyone", "groups"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_unequal_and_empty_shards_near_zero_and_at_mean_1e4(transform, groups):
    run = TRANSFORMS[transform](forward_and_backward(axis_index_groups=groups))
    for mean, tolerance in ((0, TOLERANCE["float32"]), (1e4, TOLERANCE_AT_LARGE_MEAN)):
        batch = make_batch(UNEQUAL, mean=mean)
        check(run(batch), batch, groups or [[0, 1, 2, 3]], tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "rows"), [("float16", None), ("bfloat16", UNEQUAL), ("float64", UNEQUAL)])
def test_dtypes_with_channels_first(dtype, rows):
    with jax.enable_x64(dtype == "float64"):
        batch = make_batch(rows, dtype=dtype, axis=1)
        check(with_shard_map(forward_and_backward(axis=1))(batch), batch, axis=1, tolerance=TOLERANCE[dtype])


def test_a_count_beyond_float16():
    x = np.random.default_rng(0).normal(3, 2, (4, 40_000, 1)).astype(np.float16)
    _, mean, var = with_shard_map(lambda x: sync_batch_norm(x, None, None, axis_name="data"))(x)
    assert_close([mean[0, 0], var[0, 0]], [x.mean(dtype=float), x.var(dtype=float)])


def test_several_mesh_axes():
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("outer", "inner"))
    batch = make_batch(UNEQUAL)
    for options, groups in (
        ({"axis_name": ("outer", "inner")}, [[0, 1, 2, 3]]),
        ({"axis_name": ("outer", "inner"), "axis_index_groups": [[0, 3], [1, 2]]}, [[0, 3], [1, 2]]),
        ({"axis_name": "outer"}, [[0, 2], [1, 3]]),
    ):
        check(with_shard_map(forward_and_backward(**options), mesh=mesh)(batch), batch, groups)


@pytest.mark.parametrize("check_vma", [True, False])
def test_replicated_weights_and_statistics(check_vma):
    batch = make_batch(UNEQUAL)
    forward = jax.shard_map(
        lambda x, scale, bias, mask: sync_batch_norm(x, scale, bias, axis_name="data", mask=mask),
        mesh=line_of_devices(),
        in_specs=(P("data"), P(), P(), P("data")),
        out_specs=(P("data"), P(), P()),
        check_vma=check_vma,
    )
    dmean, dvar = np.random.default_rng(1).normal(size=(2, WIDTH))

    def loss(x, scale, bias):
        y, mean, var = forward(x, scale, bias, joined(batch.mask))
        return (y * np.nan_to_num(joined(batch.dy))).sum() + mean @ dmean + var @ dvar

    dx, dscale, dbias = jax.jit(jax.grad(loss, (0, 1, 2)))(joined(batch.x), batch.scale[0], batch.bias[0])
    expected = expect(batch)
    through_statistics = np.nan_to_num(dmean + 2 * dvar * (batch.x - expected.mean)) / batch.mask.sum()
    assert_close(dx, joined(expected.dx + through_statistics))
    assert_close(dscale, sum(expected.dscale))
    assert_close(dbias, sum(expected.dbias))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_no_axis_name_on_an_array_that_jit_shards(axis_type):
    batch = make_batch(UNEQUAL)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    x, dy, mask = jax.device_put([joined(array) for array in batch[:3]], NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        whole = batch._make((x, dy, mask, batch.scale[0], batch.bias[0]))
        y, dx, *_ = jax.jit(forward_and_backward(None))(whole)
    assert_close(y, np.concatenate(expect(batch).y))
    assert_close(dx, np.concatenate(expect(batch).dx))


@pytest.mark.parametrize("groups", [None, INTERLEAVED], ids=["everyone", "groups"])
def test_forward_mode_and_second_derivatives(groups):
    with jax.enable_x64():
        batch = make_batch(UNEQUAL, dtype="float64")
        valid, weights = batch.mask[..., None], np.nan_to_num(batch.dy)
        ours = with_shard_map(
            lambda x, scale, mask: sync_batch_norm(
                x, scale, None, axis_name="data", axis_index_groups=groups, mask=mask
            )[0]
        )

        def textbook(x, scale, _):
            y = jnp.zeros_like(x)
            for group in groups or [[0, 1, 2, 3]]:
                counted = valid & np.isin(np.arange(4), group).reshape(4, 1, 1, 1)
                kept = jnp.where(counted, x, 0)
                mean, var = kept.mean((0, 1, 2), where=counted), kept.var((0, 1, 2), where=counted)
                y += counted * (kept - mean) / jnp.sqrt(var + 1e-5) * scale[:, None, None]
            return y

        def derivatives(layer, x, scale):
            gradient = jax.grad(lambda x, scale: (jnp.sin(layer(x, scale, batch.mask)) * weights).sum())
            return (
                jax.jvp(lambda x, scale: layer(x, scale, batch.mask), (x, scale), (weights, scale))[1],
                *jax.grad(lambda x, scale: (gradient(x, scale) ** 2).sum(), (0, 1))(x, scale),
                jax.jvp(lambda x: gradient(x, scale), (x,), (weights,))[1],
            )

        actual, expected = (jax.jit(derivatives, static_argnums=0)(f, batch.x, batch.scale) for f in (ours, textbook))
    for pair in zip(actual, expected):
        assert_close(*pair, TOLERANCE["float64"])


@pytest.mark.parametrize("groups", [None, INTERLEAVED], ids=["everyone", "groups"])
@pytest.mark.parametrize("transform", ["shard_map", "shard_map_unchecked"])
def test_one_allgather_forward_and_one_collective_backward(transform, groups):
    found = collectives(TRANSFORMS[transform](forward_and_backward(axis_index_groups=groups)), make_batch(UNEQUAL))
    assert len(found) == 2 and found[0] == "all_gather"


def test_groups_of_one_exchange_nothing():
    groups, batch = [[0], [1], [2], [3]], make_batch()
    run = with_shard_map(forward_and_backward(axis_index_groups=groups))
    assert collectives(run, batch) == []
    check(run(batch), batch, groups)


def test_backward_keeps_only_the_input_and_vectors():
    x = jax.ShapeDtypeStruct((64, WIDTH), jnp.bfloat16)
    scale = jax.ShapeDtypeStruct((WIDTH,), jnp.float32)
    kept = jax.eval_shape(
        lambda *inputs: jax.vjp(lambda *a: sync_batch_norm(*a, axis_name=None), *inputs)[1], x, scale, scale
    )
    assert [leaf.dtype for leaf in jax.tree.leaves(kept) if leaf.size > 2 * WIDTH] == [jnp.bfloat16]


def test_no_values_at_all_and_one_infinite_value():
    run = with_shard_map(forward_and_backward())
    assert not any(np.any(result) for result in run(make_batch((0, 0, 0, 0))))
    batch = make_batch((6, 6, 6, 6))
    batch.mask[0, 0, 0], batch.x[0, 0, 0] = True, (np.inf, 0, 0)
    assert not np.isfinite(np.asarray(run(batch)[0])[batch.mask][:, 0]).any()


def test_an_array_of_no_rows():
    y, mean, var = jax.jit(lambda x: sync_batch_norm(x, None, None, axis_name=None))(np.ones((0, WIDTH), np.float32))
    assert y.shape == (0, WIDTH) and not mean.any() and not var.any()


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"x": np.ones((2, 3), int)}, TypeError, "x must be a real floating-point"),
        ({"x": np.ones((2, 3), complex)}, TypeError, "x must be a real floating-point"),
        ({"x": [[1.0]]}, TypeError, "x must be an array"),
        ({"x": np.ones(3)}, ValueError, "add the batch axis"),
        ({"scale": np.ones(4)}, ValueError, r"scale has shape \(4,\)"),
        ({"bias": np.ones((1, 3))}, ValueError, r"bias has shape \(1, 3\)"),
        ({"mask": np.ones(2)}, TypeError, "mask must be a boolean"),
        ({"mask": np.ones((2, 3), bool)}, ValueError, "without the channel axis"),
        ({"axis": 2}, ValueError, "pass the right axis"),
        ({"axis": (0, 1)}, TypeError, "not an int"),
        ({"eps": -1.0}, ValueError, "not negative"),
        ({"eps": None}, TypeError, "Python number"),
        ({"axis_name": "typo"}, ValueError, "'typo' is not bound"),
        ({"axis_name": None, "axis_index_groups": [[0, 1], [2, 3]]}, ValueError, "pass axis_name too"),
        ({"axis_index_groups": [[0, 1], [1, 2]]}, ValueError, "exactly once"),
        ({"axis_index_groups": [[0], [1, 2, 3]]}, ValueError, "groups of one size"),
        ({"axis_index_groups": "node"}, TypeError, "makes one from a scope"),
    ],
)
def test_bad_input(change, error, text):
    arguments = {"x": np.ones((2, 3)), "scale": None, "bias": None, "axis_name": "data", **change}
    with pytest.raises(error, match=text):
        jax.vmap(lambda: sync_batch_norm(**arguments), axis_name="data", axis_size=4)()


def test_an_overflowing_spread_shows_and_no_spread_needs_no_epsilon():
    batch = make_batch()
    y, *_ = with_shard_map(forward_and_backward())(batch._replace(x=batch.x * 1e19))
    assert not np.isfinite(y).any()
    y, dx, *_ = with_shard_map(forward_and_backward(eps=0))(batch._replace(x=np.ones_like(batch.x)))
    assert_close(y, np.broadcast_to(batch.bias[0], y.shape))
    assert not dx.any()


def test_the_weight_gradient_of_two_million_values_a_channel():
    x, dy = (np.random.default_rng(0).normal(mean, size=(2, 4, 2**19, 8))[index] for index, mean in enumerate((3, 1)))
    batch = Batch(x.astype("float32"), dy.astype("float32"), None, *np.ones((2, 4, 8), "float32"))
    _, _, dscale, *_ = with_shard_map(forward_and_backward())(batch)
    assert_close(np.asarray(dscale), expect(batch).dscale, 2e-5)
