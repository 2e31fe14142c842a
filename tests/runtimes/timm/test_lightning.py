"""The Lightning plugin and its recipe."""

import contextlib
import importlib
import os
import pickle
import sys
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader, TensorDataset

from syncbn_adapters import plain
from syncbn_adapters.lightning import SyncBatchNormPlugin
from syncbn_core import SyncError
from tests.rig.cluster import clean_environment
from tests.rig.oracle import assert_close, check_step, randomise, unequal_batches
from tests.runtimes.timm.recipes import (
    LEARNING_RATE,
    TOLERANCE,
    Network,
    as_under_torchrun,
    assert_same_state,
    run_recipe,
    samples,
    train,
)

pytestmark = pytest.mark.layout("2")
DATA = samples([0, 1])


class Regressor(Network, lightning.LightningModule):
    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("loss", self.training_step(batch).float(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE)


def loader():
    """An epoch is one step, in which each rank has half of the data."""
    return DataLoader(TensorDataset(*DATA), batch_size=4)


def reference(epochs):
    return train(Network(), [DATA] * epochs)


def make_trainer(epochs=2, *, strategy="ddp", scope=None, **options):
    plugins = [SyncBatchNormPlugin(scope=scope)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(strategy=strategy, devices=2, max_epochs=epochs, plugins=plugins, **quiet, **options)


def classes(model):
    return [type(module) for module in model.modules()]


def test_the_recipe_and_a_test_after_it(job, tmp_path):
    as_under_torchrun(job)
    model, expected = Regressor(), reference(3).eval()
    with contextlib.chdir(tmp_path):
        trainer = run_recipe("Lightning", model=model, loader=loader())["trainer"]
    assert_same_state(model, expected)
    assert classes(model) == classes(Regressor()) and b"syncbn" not in pickle.dumps(model)
    [result] = trainer.test(model, loader())
    assert result["loss"] == pytest.approx(nn.functional.mse_loss(expected(DATA[0]), DATA[1]).item())


def test_a_checkpoint_from_within_a_fit_is_plain_and_resumes(job, tmp_path):
    as_under_torchrun(job)
    path = tmp_path / "saved.ckpt"
    save = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint(path))
    make_trainer(2, callbacks=[save]).fit(Regressor(), loader())
    assert b"syncbn" not in path.read_bytes()
    assert_same_state(Regressor.load_from_checkpoint(path), reference(2))
    model = Regressor()
    make_trainer(4).fit(model, loader(), ckpt_path=path)
    assert_same_state(model, reference(4))


def test_one_trainer_fits_twice(job):
    as_under_torchrun(job)
    model, trainer = Regressor(), make_trainer(1)
    trainer.fit(model, loader())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader())
    assert_same_state(model, reference(2))
    assert classes(model) == classes(Regressor())


def test_ranks_that_lightning_spawns():
    model = Regressor()
    with mock.patch.dict(os.environ, clean_environment(), clear=True):
        make_trainer(strategy="ddp_spawn").fit(model, loader())
    assert_same_state(model, reference(2))


@pytest.mark.parametrize(("own", "plugins"), [(None, "global"), (1, "global"), ("global", None)])
def test_what_the_user_converted_and_fused_stays_so(job, own, plugins):
    as_under_torchrun(job)
    model, during = Regressor(), []
    job.api.fuse(job.api.convert(model, scope=own, exclude="blocks.1"), recompute=True)
    before = classes(model), repr(model)
    watch = LambdaCallback(on_train_end=lambda *_: during.extend(job.api.describe(model).layers))
    make_trainer(scope=plugins, callbacks=[watch]).fit(model, loader())
    assert_same_state(model, reference(2))
    assert [(layer.activation, layer.recompute) for layer in during] == [("silu", True), (None, False)]
    assert (classes(model), repr(model)) == before
    assert job.api.describe(model).layers[0].recompute


def test_a_model_that_a_hook_fuses_ends_plain(job):
    as_under_torchrun(job)
    model = Regressor()
    make_trainer(callbacks=[LambdaCallback(on_fit_start=lambda *_: job.api.fuse(model))]).fit(model, loader())
    assert_same_state(model, reference(2))
    assert classes(model) == classes(Regressor())


@pytest.mark.parametrize("hook", ["setup", "on_train_batch_end"], ids=["before apply", "after apply"])
def test_a_failed_fit_leaves_the_layers_as_they_were(job, hook):
    def fail(*_, **__):
        raise ZeroDivisionError

    as_under_torchrun(job)
    model = job.api.convert(Regressor(), exclude="blocks.1")
    before = classes(model), repr(model)
    with pytest.raises(ZeroDivisionError):
        make_trainer(callbacks=[LambdaCallback(**{hook: fail})]).fit(model, loader())
    assert (classes(model), repr(model)) == before


def test_a_strategy_that_ignores_the_plugin_is_refused(job):
    class Sharded(Regressor):
        def configure_model(self):
            pass

    as_under_torchrun(job)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    with pytest.raises(SyncError, match="ModelParallelStrategy ignores SyncBatchNormPlugin"):
        make_trainer(strategy=strategy, accelerator="cpu").fit(Sharded(), loader())


@pytest.mark.layout("2+2")
def test_the_plugin_pools_all_nodes(job):
    layer = SyncBatchNormPlugin().apply(nn.BatchNorm2d(3))
    check_step(job, randomise(layer), unequal_batches(job))


def test_every_kind_of_layer_is_given_back(job):
    group = torch.distributed.new_group()
    layers = nn.SyncBatchNorm(4, process_group=group), plain.BatchNorm(4), job.layer(4, scope=1), nn.BatchNorm1d(4)
    model, plugin = nn.Sequential(*layers).double(), SyncBatchNormPlugin(scope="global")
    before = [(type(layer), dict(vars(layer))) for layer in model]
    assert plugin.apply(plugin.apply(model)) is model
    for layer in model:
        layer(samples([job.rank])[0])
        assert_close(layer.running_mean, 0.1 * DATA[0].mean(0), TOLERANCE)
    assert plugin.revert(model) is model
    assert [(type(layer), vars(layer)) for layer in model] == before


def test_a_layer_that_was_parametrized_meanwhile_keeps_that():
    plugin = SyncBatchNormPlugin()
    layer = parametrize.register_parametrization(plugin.apply(nn.BatchNorm1d(4)), "weight", nn.Tanh())
    expected = layer.eval()(DATA[0].float())
    assert torch.equal(plugin.revert(layer)(DATA[0].float()), expected)


def test_mistakes_are_refused_before_anything_is_launched():
    with pytest.raises(ValueError, match="unknown scope 'globl'"):
        SyncBatchNormPlugin(scope="globl")
    with pytest.raises(MisconfigurationException, match="Choose one or the other"):
        make_trainer(sync_batchnorm=True)


def test_a_missing_lightning_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    monkeypatch.delitem(sys.modules, "syncbn_adapters.lightning")
    with pytest.raises(ImportError, match=r"syncbn needs lightning.*pip install"):
        importlib.import_module("syncbn_adapters.lightning")
