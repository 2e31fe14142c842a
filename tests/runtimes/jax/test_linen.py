"""The Flax Linen module, against the oracle and against the linen.BatchNorm that it replaces."""

import pickle
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import serialization
from jax.sharding import PartitionSpec as P

from syncbn_adapters.jax import LinenSyncBatchNorm, axis_index_groups
from tests.runtimes.jax.cases import EVERYONE, TRANSFORMS, UNEQUAL, WIDTH, check, expect, line_of_devices, make_batch
from tests.runtimes.numpy_oracle import TOLERANCE, TOLERANCE_AT_LARGE_MEAN, assert_close

KEY = jax.random.key(0)
FRESH = {"mean": np.zeros(WIDTH, np.float32), "var": np.ones(WIDTH, np.float32)}
RANDOM_WEIGHTS = {"scale_init": nn.initializers.normal(1.0), "bias_init": nn.initializers.normal(1.0)}


def train(layer, variables, x, **options):
    y, changed = layer.apply(variables, x, False, mutable="batch_stats", **options)
    return y, {**variables, **changed}


def assert_same_trees(actual, expected, tolerance=TOLERANCE["float32"]):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize(("transform", "scope"), [("shard_map", 0), ("shard_map", 2), ("pmap", 0), ("vmap", 2)])
def test_matches_the_oracle(transform, scope):
    groups = axis_index_groups(jax.devices(), scope=scope)
    layer = LinenSyncBatchNorm(axis_name="data", axis_index_groups=groups, momentum=0.0)

    def step(batch):
        def forward(x, scale, bias):
            variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": FRESH}
            y, variables = train(layer, variables, x, mask=batch.mask[..., None])
            return y, variables["batch_stats"]

        y, backward, statistics = jax.vjp(forward, batch.x, batch.scale, batch.bias, has_aux=True)
        return (y, *backward(batch.dy), statistics["mean"], statistics["var"])

    run = TRANSFORMS[transform](step)
    for mean, tolerance in ((0, TOLERANCE["float32"]), (1e4, TOLERANCE_AT_LARGE_MEAN)):
        batch = make_batch(UNEQUAL, mean=mean)
        check(run(batch), batch, groups or EVERYONE, tolerance=tolerance)


def test_replicated_statistics_follow_a_traced_momentum_and_skip_a_bad_batch():
    @jax.jit
    @jax.shard_map(mesh=line_of_devices(), in_specs=(P(), P(), P("data"), P("data")), out_specs=P())
    def step(variables, momentum, x, mask):
        layer = LinenSyncBatchNorm(axis_name="data", momentum=momentum)
        return train(layer, variables, x, mask=mask[..., None])[1]

    good, infinite = make_batch(UNEQUAL), make_batch(UNEQUAL)
    infinite.x[1, ..., 0] = np.inf
    variables = LinenSyncBatchNorm().init(KEY, good.x, True)
    for momentum, batch in ((0.5, good), (0.1, infinite), (0.8, good)):
        variables = step(variables, momentum, batch.x, batch.mask)
    assert_close(variables["batch_stats"]["mean"], 0.6 * expect(good).mean)
    assert_close(variables["batch_stats"]["var"], 0.4 + 0.6 * expect(good).var)


@pytest.mark.parametrize("transform", [None, "shard_map", "pmap"])
def test_init_needs_no_axis_and_leaves_the_statistics(transform):
    layer = LinenSyncBatchNorm(False, axis_name="data", axis_index_groups=[[0, 1], [2, 3]], momentum=0.5)
    init = TRANSFORMS.get(transform, jax.jit)(lambda x: layer.init(KEY, x))
    statistics = init(make_batch(mean=5.0).x)["batch_stats"]
    assert statistics["mean"].shape[-1] == WIDTH
    assert (statistics["mean"] == 0).all() and (statistics["var"] == 1).all()


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, "float32"),
        ({}, "bfloat16"),
        ({}, "int32"),
        ({"use_scale": False, "use_bias": False, "axis": 1, "epsilon": 0.1}, "bfloat16"),
        ({"dtype": jnp.bfloat16}, "float32"),
        ({"param_dtype": jnp.bfloat16, "force_float32_reductions": False}, "bfloat16"),
        ({"scale_init": nn.with_partitioning(nn.initializers.ones, ("model",))}, "float32"),
    ],
)
def test_replaces_flax_batch_norm(options, dtype):
    options = {"momentum": 0.6, **RANDOM_WEIGHTS, **options}
    xs = make_batch(dtype=dtype, axis=options.get("axis", -1)).x

    def life_of(layer):
        first, variables = layer.init_with_output(KEY, xs[0], False)
        second, variables = train(layer, variables, xs[1])
        third, variables = train(layer, variables, xs[2])
        return first, second, third, layer.clone(use_running_average=True).apply(variables, xs[3]), variables

    ours, theirs = (jax.jit(partial(life_of, kind(**options)))() for kind in (LinenSyncBatchNorm, nn.BatchNorm))
    assert_same_trees(ours, theirs, TOLERANCE[ours[0].dtype.name])


class Network(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x, evaluating):
        for norm in (self.norm, nn.BatchNorm, self.norm, nn.remat(self.norm)):
            x = norm(evaluating, momentum=0.5, **RANDOM_WEIGHTS)(nn.Dense(WIDTH)(x))
        return x


@pytest.mark.parametrize("kinds", [(nn.BatchNorm, LinenSyncBatchNorm), (LinenSyncBatchNorm, nn.BatchNorm)])
def test_checkpoints_of_unnamed_layers_open_both_ways(kinds):
    writer, reader = map(Network, kinds)
    x = make_batch().x
    _, trained = train(writer, writer.init(KEY, x, False), x)
    loaded = serialization.from_bytes(reader.init(jax.random.key(1), x, False), serialization.to_bytes(trained))
    assert_same_trees(loaded, trained, 0)
    assert_close(reader.apply(loaded, x, True), writer.apply(trained, x, True))


@pytest.mark.parametrize(("shape", "dtype"), [((5, 1), bool), ((4, 6, 1, 1), np.float32), ((4, 6, 5, WIDTH), bool)])
def test_takes_every_mask_that_flax_does(shape, dtype):
    x = make_batch().x
    mask = (np.random.default_rng(0).random(shape) < 0.7).astype(dtype)
    ours, theirs = LinenSyncBatchNorm(axis_name="data", momentum=0.5), nn.BatchNorm(momentum=0.5)
    variables = theirs.init(KEY, x, False)
    on_shards = jax.shard_map(
        lambda x, mask: train(ours, variables, x, mask=mask),
        mesh=line_of_devices(),
        in_specs=(P("data"), P("data") if len(shape) == x.ndim else P()),
        out_specs=(P("data"), P()),
    )
    y, trained = train(theirs, variables, x, mask=mask)
    assert_same_trees(jax.jit(on_shards)(x, mask), (y * mask, trained))
    assert_close(ours.apply(trained, x, True, mask=mask), theirs.apply(trained, x, True) * mask)


def test_single_examples_under_vmap():
    rows = make_batch().x.reshape(-1, WIDTH)

    def run(kind):
        layer = kind(axis_name="batch", momentum=0.5)
        return jax.vmap(partial(train, layer, layer.init(KEY, rows[0], False)), axis_name="batch")(rows)

    assert_same_trees(run(LinenSyncBatchNorm), run(nn.BatchNorm))


def test_the_example_in_the_manual():
    page = (Path(__file__).parents[3] / "docs/jax.md").read_text()
    x = make_batch().x
    names = {"jax": jax, "nn": nn, "P": P, "LinenSyncBatchNorm": LinenSyncBatchNorm, "mesh": line_of_devices(), "x": x}
    exec(page.split("for Flax Linen\n\n```python")[1].split("```")[0], names)
    y, changed = names["step"](names["variables"], x)
    hidden = np.asarray(x @ names["variables"]["params"]["Dense_0"]["kernel"], np.float64)
    mean, var = hidden.mean((0, 1, 2)), hidden.var((0, 1, 2))
    assert_close(y, (hidden - mean) / np.sqrt(var + 1e-5))
    assert_close(changed["batch_stats"]["BatchNorm_0"]["mean"], 0.01 * mean)


def test_pickles_by_its_public_name():
    layer = LinenSyncBatchNorm(axis_name="data", momentum=0.5, scale_init=None, bias_init=None)
    stored = pickle.dumps(layer)
    assert b"syncbn_adapters._jax" not in stored
    assert type(pickle.loads(stored)) is LinenSyncBatchNorm and pickle.loads(stored) == layer


@pytest.mark.parametrize(
    ("options", "shape", "mask", "error", "text"),
    [
        ({}, (4, 1), None, ValueError, "has 1 channels on axis -1; check axis="),
        ({"axis": 2}, (4, 3), None, ValueError, "axis"),
        ({"axis": (1, 2)}, (4, 3, 3), None, TypeError, "pass the one axis"),
        ({"momentum": 99}, (4, 3), None, ValueError, "within 0 to 1"),
        ({}, (4, 3), np.ones(4, bool), ValueError, r"expand_dims\(mask, 1\)"),
        ({"axis_name": "data"}, (4, 3), None, ValueError, "not bound"),
        ({"use_running_average": True}, (4, 3), None, ValueError, "passed to the constructor and at call time"),
    ],
)
def test_bad_input(options, shape, mask, error, text):
    with pytest.raises(error, match=text):
        layer = LinenSyncBatchNorm(use_scale=False, use_bias=False, **options)
        train(layer, {"batch_stats": FRESH}, np.ones(shape, np.float32), mask=mask)
