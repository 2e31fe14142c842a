"""`recalibrate`: running statistics of all the values seen, and no other change."""

import mmap

import pytest
import torch
from torch import nn

from tests.drop_in.models import CallsFunctional
from tests.rig.oracle import (
    assert_close,
    assert_unchanged,
    check_step,
    exact,
    make_batch,
    randomise,
    snapshot,
    unequal_batches,
)


def batches_of(rank, dtype=torch.float64, **options):
    """Of different sizes and means, and more on later ranks."""
    return [make_batch(rank + step, (1 + step, 3, 2, 3), dtype, seed=step, **options) for step in range(2 + rank)]


def assert_statistics(layer, values, tolerance=1e-12):
    """`values` are arrays of (count, channels)."""
    variance, mean = torch.var_mean(torch.cat([exact(part) for part in values]), 0)
    assert_close(layer.running_mean, mean, tolerance, "the mean")
    assert_close(layer.running_var, variance, tolerance, "the variance")


def rows(x):
    return x.movedim(1, -1).flatten(0, -2)


@pytest.mark.parametrize("scope", ["global", "node"])
def test_every_value_of_every_rank_counts_once(job, scope):
    shared = nn.BatchNorm2d(3, momentum=0.3)
    model = nn.Sequential(shared, nn.Tanh(), CallsFunctional(3, momentum=None), shared, nn.BatchNorm2d(3))
    job.api.convert(model.double().to(job.device), scope=scope, exclude="4")
    before, seen = snapshot(model), {shared: [], model[2]: []}
    own = [batch.x.to(job.device) for batch in batches_of(job.rank)]
    for layer, calls in seen.items():
        layer.register_forward_pre_hook(lambda layer, inputs, calls=calls: calls.append(exact(rows(inputs[0]))))
    job.api.recalibrate(model, iter(own))
    for layer, calls_a_batch in ((shared, 2), (model[2], 1)):
        real = seen[layer][: calls_a_batch * len(own)]
        assert_statistics(layer, [values for calls in job.share(real) for values in calls])
    for name, value in model.state_dict().items():
        assert torch.equal(value, before[name]) != ("running" in name and not name.startswith("4")), name
    assert (shared.momentum, model[2].momentum) == (0.3, None) and all(m.training for m in model.modules())
    check_step(job, shared, unequal_batches(job, dtype=torch.float64), None if scope == "global" else job.my_node)


def test_float32_at_a_large_mean(job):
    layer = job.layer()
    job.api.recalibrate(layer, [batch.x.to(job.device) for batch in batches_of(job.rank, torch.float32, mean=1e4)])
    everything = [rows(batch.x) for rank in job.everyone for batch in batches_of(rank, torch.float32, mean=1e4)]
    assert_statistics(layer, everything, 2e-3)


@pytest.mark.layout("2")
def test_masks_and_modes(job):
    def forward(model, batch):
        with job.api.masked(model, batch.mask.to(job.device)):
            for layer in model:
                layer(batch.x.to(job.device))

    valid = [rows(batch.x)[batch.mask.flatten()] for rank in job.everyone for batch in batches_of(rank, masked=True)]
    model = nn.ModuleList([job.layer(dtype=torch.float64), job.layer(dtype=torch.float64).eval()])
    frozen = snapshot(model[1])
    job.api.recalibrate(model, batches_of(job.rank, masked=True), forward=forward)
    assert_statistics(model[0], valid)
    assert_unchanged(model[1], frozen)
    job.api.recalibrate(model.eval(), batches_of(job.rank, masked=True), forward=forward)
    assert_statistics(model[1], valid)
    assert not any(module.training for module in model.modules())


@pytest.mark.layout("2")
def test_an_error_changes_nothing(job):
    model = nn.Sequential(job.layer(), nn.BatchNorm2d(3).to(job.device), job.layer().eval())
    before, good = snapshot(model), unequal_batches(job)[job.rank].x.to(job.device)
    poisoned = good + (float("nan") if job.rank else 0)
    for last, error, words in [(good[:, :2], ValueError, "has 3 channels"), (poisoned, ValueError, "NaN .* layer '0'")]:
        with pytest.raises(error, match=words):
            job.api.recalibrate(model, [good, last])
        assert_unchanged(model, before)
        assert [layer.training for layer in model] == [True, True, False]
    check_step(job, model[0].train(), unequal_batches(job))


def inputs_of(job):
    """This rank's batches, and the values of all ranks."""
    own = [batch.x.to(job.device) for batch in batches_of(job.rank)]
    return own, [rows(batch.x) for rank in job.everyone for batch in batches_of(rank)]


@pytest.mark.layout("2")
@pytest.mark.parametrize("training", [False, True])
def test_it_gives_what_evaluation_will_see_whatever_the_mode(job, training):
    model, (own, everything) = nn.Sequential(nn.Dropout(0.6), job.layer(dtype=torch.float64)), inputs_of(job)
    wrapper = nn.Sequential(model.train(training))  # which stays in training mode, as DDP's does
    job.api.recalibrate(wrapper, own)
    assert_statistics(model[1], everything)
    assert [module.training for module in wrapper.modules()] == [True, training, training, training]


@pytest.mark.layout("2")
@pytest.mark.parametrize("frozen_from", [0, 2], ids=["from the start", "from a later step"])
@pytest.mark.parametrize("modes", [[], [False], [False, True], [False, True, False]], ids=str)
def test_layers_that_training_left_frozen_stay(job, frozen_from, modes):
    model = nn.ModuleList(randomise(job.layer(dtype=torch.float64)) for _ in range(3))
    (own, everything), backbone = inputs_of(job), model[1]

    def forward(model, x):
        return [layer(x) for layer in model]

    for step in range(4):
        backbone.train(step < frozen_from)
        forward(model, own[0])
    for mode in modes:
        model.train(mode)
    before = snapshot(backbone)
    for _ in range(2):
        job.api.recalibrate(model, own, forward=forward)
        assert_unchanged(backbone, before)
        assert_statistics(model[0], everything)
        assert_statistics(model[2], everything)
    job.api.recalibrate(backbone, own)
    assert_statistics(backbone, everything)


@pytest.mark.layout("2")
def test_in_a_loaded_model_layers_without_gradients_count_as_frozen(job):
    model = nn.Sequential(job.layer(dtype=torch.float64), job.layer(dtype=torch.float64).requires_grad_(False)).eval()
    (own, everything), before = inputs_of(job), snapshot(model[1])
    job.api.recalibrate(model, own)
    assert_statistics(model[0], everything)
    assert_unchanged(model[1], before)
    job.api.recalibrate(model.requires_grad_(False), own)  # as an average of weights is
    assert not torch.equal(model[1].running_var, before["running_var"])


class WithOtherBuffers(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)
        self.register_buffer("cache", torch.zeros(0))
        self.cached = 0

    def forward(self, x):
        if len(x) > self.cached:
            self.cache, self.cached = torch.zeros(len(x)), len(x)
        assert len(self.cache) >= len(x)
        return x


@pytest.mark.layout("2")
def test_it_touches_no_buffer_but_the_norms(job):
    read_only = torch.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), dtype=torch.float32)
    model = nn.Sequential(WithOtherBuffers(read_only), job.layer(dtype=torch.float64))
    own, everything = inputs_of(job)
    job.api.recalibrate(model, own)
    assert_statistics(model[1], everything)
    assert model(own[-1]).isfinite().all()


@pytest.mark.layout("2")
def test_a_lazy_layer(job):
    layer = job.api.convert(nn.LazyBatchNorm2d(dtype=torch.float64, device=job.device), scope="global")
    own, everything = inputs_of(job)
    job.api.recalibrate(layer, own)
    assert_statistics(layer, everything)


def test_inside_a_loop_in_which_a_rank_has_run_out(job):
    layer, (own, everything) = job.layer(dtype=torch.float64), inputs_of(job)
    for _ in job.api.until_all_done(range(1 + min(job.rank, 1))):
        job.api.recalibrate(layer, own)
        assert_statistics(layer, everything)
        counted = layer(own[0].clone().requires_grad_())
    assert counted.isfinite().all() and layer.num_batches_tracked == 2


def test_one_rank_may_recalibrate_alone_inside_unsynced(job):
    layer, (own, _) = job.layer(dtype=torch.float64), inputs_of(job)
    if job.rank == 1:
        with job.traffic() as sent, job.api.unsynced():
            job.api.recalibrate(layer, own)
        assert not sent
        assert_statistics(layer, map(rows, own))
    check_step(job, job.layer(), unequal_batches(job))
