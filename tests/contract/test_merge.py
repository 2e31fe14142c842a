"""`merge_running_stats`: one set of statistics, in which each value that was trained on counts equally."""

import copy

import pytest
import torch

from tests.rig.oracle import TOLERANCE, assert_close, exact, make_batch


def assert_merges(job, layer, weights):
    means, variances = map(torch.stack, zip(*job.share((exact(layer.running_mean), exact(layer.running_var)))))
    shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
    job.api.merge_running_stats(layer)
    assert_close(layer.running_mean, shares @ means, TOLERANCE[torch.float32])
    assert_close(layer.running_var, shares @ (variances + (means - shares @ means) ** 2), TOLERANCE[torch.float32])


@pytest.mark.sweep("kernels")
@pytest.mark.parametrize("by", ["batch size", "mask", "steps"])
def test_groups_count_by_their_values(job, by):
    half = job.size // 2
    layer, values = job.layer(momentum=1.0, scope=half), [100 if rank < half else 2 for rank in job.everyone]
    x, own = make_batch(0, (100, 3), mean=10.0 * (job.rank >= half)).x.to(job.device), values[job.rank]
    if by == "mask":
        layer(x, mask=(torch.arange(100) < own).to(job.device))
    elif by == "batch size":
        layer(x[:own])
    else:
        layer = job.layer(momentum=1.0, scope=1)
        for rows in x[:own].split(2):
            layer(rows)
    twin = copy.deepcopy(layer)
    assert_merges(job, layer, values)
    assert layer.running_mean.max() < 1
    assert_merges(job, twin, [1] * job.size)  # which has counted none
