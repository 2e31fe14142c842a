"""The Flax NNX module, against the oracle and against the nnx.BatchNorm that it replaces."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from syncbn_adapters.jax import SyncBatchNorm
from tests.runtimes.jax.cases import EVERYONE, TRANSFORMS, UNEQUAL, WIDTH, check, expect, line_of_devices, make_batch
from tests.runtimes.numpy_oracle import TOLERANCE, TOLERANCE_AT_LARGE_MEAN, assert_close


def build(kind=SyncBatchNorm, **options):
    return kind(WIDTH, rngs=nnx.Rngs(0), **options)


def random_weights(key, shape, dtype):
    return jnp.asarray(np.linspace(-1, 2, shape[0]), dtype)


@pytest.mark.parametrize(
    ("transform", "groups"), [("shard_map", None), ("shard_map", [[0, 1], [2, 3]]), ("pmap", None), ("vmap", None)]
)
def test_matches_the_oracle(transform, groups):
    def step(batch):
        layer = build(axis_name="data", axis_index_groups=groups, momentum=0.0)
        layer.scale, layer.bias = nnx.Param(batch.scale), nnx.Param(batch.bias)
        mask = batch.mask[..., None]

        def loss(layer, x):
            y = layer(x, mask=mask)
            return (y * jnp.where(mask, batch.dy, 0)).sum(), y

        (weights, dx), y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, batch.x)
        return y, dx, weights["scale"][...], weights["bias"][...], layer.mean[...], layer.var[...]

    run = TRANSFORMS[transform](step)
    for mean, tolerance in ((0, TOLERANCE["float32"]), (1e4, TOLERANCE_AT_LARGE_MEAN)):
        batch = make_batch(UNEQUAL, mean=mean)
        check(run(batch), batch, groups or EVERYONE, tolerance=tolerance)


def test_replicated_running_statistics_skip_bad_batches():
    layer = build(axis_name="data", momentum=0.75)

    @nnx.jit
    @nnx.shard_map(mesh=line_of_devices(), in_specs=(P(), P("data"), P("data")), out_specs=P("data"))
    def step(layer, x, mask):
        return layer(x, mask=mask[..., None])

    good, infinite, single = make_batch(UNEQUAL), make_batch(UNEQUAL), make_batch((0, 0, 0, 0))
    infinite.x[1, ..., 0] = np.inf
    single.mask[3, 0, 0], single.x[3, 0, 0] = True, 7
    outputs = [step(layer, batch.x, batch.mask) for batch in (good, infinite, single, make_batch((0, 0, 0, 0)), good)]
    assert [bool(np.isfinite(y).all()) for y in outputs] == [True, False, True, True, True]
    kept = 0.75**2
    assert_close(layer.mean[...], (1 - kept) * expect(good).mean)
    assert_close(layer.var[...], kept + (1 - kept) * expect(good).var)


def test_groups_with_replicated_state_as_the_manual_shows():
    groups, batch = [[0, 1], [2, 3]], make_batch()
    layer = build(axis_name="data", axis_index_groups=groups, momentum=0.0)

    @nnx.jit
    @nnx.shard_map(mesh=line_of_devices(), in_specs=(P(), P("data")), out_specs=P("data"))
    def step(model, x):
        y = model(x)
        nnx.update(model, jax.lax.pmean(nnx.state(model, nnx.BatchStat), "data"))
        return y

    step(layer, batch.x)
    assert_close(layer.var[...], np.mean([expect(batch, group).var for group in groups], 0))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_scale": False, "use_bias": False, "axis": 1, "epsilon": 0.1},
        {"dtype": jnp.bfloat16, "use_running_average": None},
    ],
    ids=str,
)
def test_replaces_flax_batch_norm(options):
    options = {"momentum": 0.6, "scale_init": random_weights, "bias_init": random_weights, **options}
    ours, theirs = build(**options), build(nnx.BatchNorm, **options)
    tolerance = TOLERANCE["bfloat16" if "dtype" in options else "float32"]
    xs = make_batch(axis=options.get("axis", -1)).x

    @nnx.jit
    def train_then_evaluate(layer):
        layer.train()
        trained = [layer(x) for x in xs[:2]]
        layer.eval()
        return [*trained, layer(xs[2]), layer(xs[3], use_running_average=False)]

    for actual, expected in zip(train_then_evaluate(ours), train_then_evaluate(theirs)):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, tolerance)
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(theirs))
    for pair in zip(jax.tree.leaves(nnx.state(ours)), jax.tree.leaves(nnx.state(theirs))):
        assert_close(*pair, tolerance)


@pytest.mark.parametrize("shape", [(5, 1), (1, 6, 1, 1), (4, 6, 5, WIDTH)], ids=str)
def test_takes_every_mask_that_flax_does(shape):
    x = make_batch().x
    mask = np.random.default_rng(0).random(shape) < 0.7
    ours, theirs = build(axis_name="data", momentum=0.5), build(nnx.BatchNorm, momentum=0.5)
    on_shards = nnx.shard_map(
        lambda layer, x, mask: layer(x, mask=mask),
        mesh=line_of_devices(),
        in_specs=(P(), P("data"), P("data") if shape == x.shape else P()),
        out_specs=P("data"),
    )
    y = nnx.jit(on_shards)(ours, x, mask)
    assert_close(y, nnx.jit(lambda layer: layer(x, mask=mask))(theirs) * mask)
    assert_close([ours.mean[...], ours.var[...]], [theirs.mean[...], theirs.var[...]])


def test_evaluation_needs_no_axis_and_zeroes_the_padding():
    batch = make_batch(UNEQUAL)
    layer = nnx.view(build(axis_name="data"), use_running_average=True)
    assert_close(layer(batch.x, mask=batch.mask[..., None]), np.nan_to_num(batch.x))


def test_pickles_by_its_public_name():
    assert b"_jax" not in pickle.dumps(SyncBatchNorm)
    assert pickle.loads(pickle.dumps(SyncBatchNorm)) is SyncBatchNorm


@pytest.mark.parametrize(
    ("options", "shape", "mask", "error", "text"),
    [
        ({"use_scale": False, "use_bias": False}, (4, 1), None, ValueError, "num_features=3"),
        ({}, (), None, ValueError, "add the batch axis"),
        ({}, (4, 3), np.ones(4, bool), ValueError, r"expand_dims\(mask, 1\)"),
        ({}, (4, 3), np.ones((4, 1)), TypeError, "boolean"),
        ({"axis_name": "data"}, (4, 3), None, ValueError, "not bound"),
        ({"use_running_average": None}, (4, 3), None, ValueError, r"call train\(\) or eval\(\)"),
    ],
)
def test_bad_input_spares_the_state(options, shape, mask, error, text):
    layer = build(**options)
    with pytest.raises(error, match=text):
        layer(np.full(shape, 5, np.float32), mask=mask)
    assert (layer.mean[...] == 0).all() and (layer.var[...] == 1).all()


def test_bad_momentum():
    with pytest.raises(ValueError, match="within 0 to 1"):
        build(momentum=99)
