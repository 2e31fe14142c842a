"""Train a Flax NNX classifier on padded sequences, with batch norm synchronised over all devices.

    XLA_FLAGS=--xla_force_host_platform_device_count=4 JAX_PLATFORMS=cpu python examples/jax_train.py

Each device sees two sequences of one class, so its own statistics would erase what tells the classes apart.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from syncbn_adapters.jax import SyncBatchNorm

FEATURES, WIDTH, LENGTH, PER_DEVICE = 4, 16, 8, 2


class Classifier(nnx.Module):  # type: ignore[misc]
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(FEATURES, WIDTH, rngs=rngs)
        self.norm = SyncBatchNorm(WIDTH, momentum=0.9, axis_name="data", rngs=rngs)
        self.head = nnx.Linear(WIDTH, 2, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        hidden = nnx.relu(self.norm(self.embed(x), mask=mask))  # zero in the padding
        return self.head(hidden.sum(1) / mask.sum(1))


def make_batch(rng: np.random.Generator, size: int) -> tuple[Any, Any, Any]:
    labels = np.arange(size) * 2 // size
    x = rng.normal(size=(size, LENGTH, FEATURES)) + 2 * labels[:, None, None]
    mask = np.arange(LENGTH)[:, None] < rng.integers(2, LENGTH + 1, (size, 1, 1))
    return x.astype(np.float32), mask, labels


def train_step(model: Classifier, x: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
    def mean_loss(model: Classifier) -> jax.Array:
        log_likelihood = jnp.take_along_axis(nnx.log_softmax(model(x, mask)), labels[:, None], 1)
        return -jax.lax.pmean(log_likelihood.mean(), "data")

    # shard_map sums the gradients of replicated weights over the devices by itself.
    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    weights = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda weight, gradient: weight - 0.2 * gradient, weights, gradients))
    return loss


def main() -> None:
    mesh = Mesh(np.array(jax.devices()), "data")
    step = nnx.jit(nnx.shard_map(train_step, mesh=mesh, in_specs=(P(), P("data"), P("data"), P("data")), out_specs=P()))
    rng = np.random.default_rng(0)
    model = Classifier(nnx.Rngs(0))
    nnx.update(model, jax.device_put(nnx.state(model), NamedSharding(mesh, P())))

    model.train()
    for index in range(60):
        loss = float(step(model, *make_batch(rng, PER_DEVICE * mesh.size)))
        if index % 20 == 0:
            print(f"step {index}: loss {loss:.3f}")

    model.eval()  # uses the running statistics, so it needs no axis
    x, mask, labels = make_batch(rng, 256)
    print(f"accuracy {float((nnx.jit(Classifier.__call__)(model, x, mask).argmax(1) == labels).mean()):.3f}")


if __name__ == "__main__":
    main()
