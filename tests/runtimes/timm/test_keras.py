"""The recipe for Keras 3, against one process with Keras's own layer."""

import keras
import pytest
import torch

from tests.rig.oracle import assert_close, make_batch
from tests.runtimes.timm.recipes import run_recipe


def build(norm):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((5, 5, 3)), keras.layers.Conv2D(3, 3, padding="same"), norm(name="norm")])


@pytest.mark.layout("2")
def test_the_recipe(job, tmp_path):
    layer = run_recipe("Keras 3 on torch")["SyncBatchNormalization"]
    model, reference = build(layer), build(keras.layers.BatchNormalization)
    batches = [make_batch(rank, (4, 5, 5, 3)) for rank in job.everyone]
    x, target = batches[job.rank][:2]
    model(x)  # which is not training
    model.compile(keras.optimizers.SGD(0.1), "mse")
    optimizer = torch.optim.SGD([weight.value for weight in reference.trainable_weights], lr=0.1)
    for _ in range(3):
        model.train_on_batch(x, target)
        optimizer.zero_grad()
        joined = reference(torch.cat([batch.x for batch in batches]), training=True)
        torch.nn.functional.mse_loss(joined, torch.cat([batch.dy for batch in batches])).backward()
        optimizer.step()
    for ours, expected in zip(model.trainable_weights, reference.trainable_weights, strict=True):
        assert_close(ours.value, expected.value, 1e-5)
    assert_close(model.layers[1].norm.module.running_mean, reference.layers[1].moving_mean.value, 1e-5)
    assert_close(model(x), reference(x), 1e-3)

    path, loaded = tmp_path / f"{job.rank}.weights.h5", build(layer)
    model.save_weights(path)
    loaded.load_weights(path)
    assert torch.equal(loaded(x), model(x))
