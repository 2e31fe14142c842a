"""Programs that Flax's own layers take. Ours must take them too, and give the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from syncbn_adapters.jax import LinenSyncBatchNorm, SyncBatchNorm
from tests.runtimes.jax.cases import line_of_devices
from tests.runtimes.numpy_oracle import assert_close

WIDTH = 4
X, DY = np.random.default_rng(0).normal(size=(2, 4, 2, 3, WIDTH)).astype(np.float32)
X += np.arange(4, dtype=np.float32).reshape(4, 1, 1, 1)


def in_nnx(cls):
    def step(x, **options):
        layer = cls(WIDTH, rngs=nnx.Rngs(0), use_running_average=False, **options)
        return layer(x), layer.var[...]

    return step


def in_linen(cls):
    def step(x, **options):
        layer = cls(use_running_average=False, **options)
        variables = cls(use_running_average=False).init(jax.random.key(0), jnp.ones((2, WIDTH)))
        y, updated = layer.apply(variables, x, mutable="batch_stats")
        return y, updated["batch_stats"]["var"]

    return step


@pytest.fixture(params=["nnx", "linen"])
def compare(request):
    steps = {
        "nnx": [in_nnx(SyncBatchNorm), in_nnx(nnx.BatchNorm)],
        "linen": [in_linen(LinenSyncBatchNorm), in_linen(linen.BatchNorm)],
    }[request.param]

    def results(program, step, x, dy):
        y, backward, variance = jax.vjp(jax.jit(lambda x: program(step, x)), x, has_aux=True)
        return y, variance, *backward(dy)

    def compare(program, x=X, dy=DY):
        for ours, theirs in zip(*(results(program, step, x, dy) for step in steps)):
            assert_close(np.asarray(ours), np.asarray(theirs), 2e-5)

    return compare


@pytest.mark.parametrize("names", [("data", "batch"), ("batch", "data")], ids=str)
def test_a_mesh_axis_with_one_of_vmap(compare, names):
    def program(step, x):
        over_examples = jax.vmap(lambda x: step(x, axis_name=names), axis_name="batch", out_axes=(0, None))
        specs = {"in_specs": P("data"), "out_specs": (P("data"), P())}
        return jax.shard_map(over_examples, mesh=line_of_devices(), check_vma=False, **specs)(x)  # as Flax needs

    compare(program, X.reshape(8, 3, WIDTH), DY.reshape(8, 3, WIDTH))


def test_two_axes_of_vmap(compare):
    def program(step, x):
        return jax.vmap(jax.vmap(lambda x: step(x, axis_name=("a", "b")), axis_name="b"), axis_name="a")(x)

    compare(program)


def test_one_example_with_no_batch_axis(compare):
    compare(lambda step, x: jax.vmap(lambda x: step(x, axis_name="a"), axis_name="a")(x), X[:, 0, 0], DY[:, 0, 0])


def test_channels_that_are_sharded_on_an_explicit_mesh(compare):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)):
        compare(lambda step, x: step(x), *jax.device_put((X, DY), P("data", None, None, "model")))


def test_replicated_input_under_shard_map(compare):
    def program(step, x):
        return jax.shard_map(lambda x: step(x, axis_name="data"), mesh=line_of_devices(), in_specs=P(), out_specs=P())(
            x
        )

    compare(program)


@pytest.mark.parametrize(("kind", "level"), [("rank", "raise"), ("dtype", "strict")])
def test_strict_promotion(compare, kind, level):
    with getattr(jax, f"numpy_{kind}_promotion")(level):
        compare(lambda step, x: jax.vmap(lambda x: step(x, axis_name="a"), axis_name="a")(x))


def test_a_momentum_that_is_traced_or_an_array(compare):
    constant = jnp.float32(0.7)
    compare(lambda step, x: step(x, momentum=constant))
    compare(lambda step, x: step(x, momentum=jax.nn.sigmoid(x[0, 0, 0, 0])))
