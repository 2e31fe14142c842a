"""`recalibrate`: running statistics of all the values seen, and no other change."""

import pytest
import torch
from torch import nn

from tests.drop_in.models import CallsFunctional
from tests.rig.oracle import assert_close, assert_unchanged, check_step, exact, make_batch, snapshot, unequal_batches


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
    model = nn.Sequential(job.layer(), nn.BatchNorm2d(3).to(job.device), job.layer()).eval()
    model[1].train()
    before, good = snapshot(model), unequal_batches(job)[job.rank].x.to(job.device)
    poisoned = good + (float("nan") if job.rank else 0)
    for last, error, words in [(good[:, :2], ValueError, "has 3 channels"), (poisoned, ValueError, "NaN .* layer '0'")]:
        with pytest.raises(error, match=words):
            job.api.recalibrate(model, [good, last])
        assert_unchanged(model, before)
        assert [layer.training for layer in model] == [False, True, False]
    check_step(job, model[0].train(), unequal_batches(job))
