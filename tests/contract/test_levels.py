"""Groups that span nodes: what is pooled on the way stays exact, and a fault is named on either level."""

import warnings

import pytest
import torch

from tests.contract.test_faults import assert_fault, batch
from tests.rig.oracle import (
    AT_LARGE_MEAN,
    TOLERANCE,
    assert_close,
    check_step,
    exact,
    make_batch,
    randomise,
    unequal_batches,
)


def naming(job, names):
    job.set(SYNCBN_NODE=f"{names} {names[job.rank]}")


@pytest.mark.parametrize("names", ["abab", "abbb", "abca"])
def test_any_placement(job, names):
    naming(job, names)
    check_step(job, randomise(job.layer()), unequal_batches(job))
    gathered = job.api.allgather(torch.arange(5.0, device=job.device) + job.rank, scope="global")
    assert gathered[:, 0].tolist() == job.everyone


def test_groups_that_cut_through_nodes(job):
    naming(job, "aaab")
    pair = job.everyone[job.rank // 2 * 2 :][:2]
    check_step(job, randomise(job.layer(scope=2, name=f"of the pair {pair}")), unequal_batches(job), pair)


def test_a_node_with_no_values(job):
    nodes = job.nodes if len(set(job.nodes)) > 1 else job.everyone  # on one node, each rank in turn
    for empty in set(nodes):
        batches = [make_batch(rank, (3 * (node != empty), 3, 4), mean=50.0) for rank, node in enumerate(nodes)]
        check_step(job, randomise(job.layer()), batches)


@pytest.mark.sweep("kernels", "transport")
@pytest.mark.parametrize("value", [0.3, 10000.3, -7.7e8])
def test_a_constant_channel_has_the_gradient_of_no_spread(job, value):
    layer, dy = job.layer(momentum=1.0), [batch.dy for batch in unequal_batches(job)]
    x = torch.full_like(dy[job.rank], value).to(job.device).requires_grad_()
    y = layer(x)
    (dx,) = torch.autograd.grad(y, x, dy[job.rank].to(job.device))
    expected = (dy[job.rank] - torch.cat(dy).double().mean((0, 2, 3), keepdim=True)) / layer.eps**0.5
    assert not exact(y).any() and not exact(layer.running_var).any()
    assert_close(dx, expected, TOLERANCE[torch.float32])


@pytest.mark.sweep("kernels", "transport")
def test_float64_keeps_its_digits_at_a_large_mean(job):
    layer = randomise(job.layer(dtype=torch.float64))
    check_step(job, layer, unequal_batches(job, dtype=torch.float64, mean=1e3))
    check_step(job, layer, unequal_batches(job, dtype=torch.float64, mean=1e8), tolerance=1e-7)


@pytest.mark.sweep("kernels", "transport")
def test_float32_statistics_at_a_large_mean_are_the_same_on_all_ranks(job):
    layer = job.layer(17, momentum=1.0)
    layer.running_mean, layer.running_var = layer.running_mean.double(), layer.running_var.double()
    check_step(job, layer, unequal_batches(job, (17, 9), mean=1e4), tolerance=AT_LARGE_MEAN)
    own = torch.stack([exact(layer.running_mean), exact(layer.running_var)])
    assert all(torch.equal(theirs, own) for theirs in job.share(own))


@pytest.mark.sweep("transport")
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("odd", ["the last node", "the last rank", "every other rank"])
def test_different_layers_on_either_level(job, odd, direction):
    job.set(SYNCBN_DEBUG=str(int(job.device.type != "cpu")))  # a device's own reports come late
    second_half = job.everyone[job.size // 2 :]
    last_node = [rank for rank in second_half if job.nodes[rank] == job.nodes[-1]]
    ranks = {"the last node": last_node, "the last rank": job.everyone[-1:], "every other rank": job.everyone[1::2]}[
        odd
    ]
    layers = [job.layer(name="head"), job.layer(name="neck")]
    outputs = [layer(batch(job)).sum() for layer in layers]
    own = job.rank in ranks
    action = outputs[own].backward if direction == "backward" else lambda: layers[own](batch(job))
    fragment = f"met layer 'neck' ({direction}) on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}."
    assert_fault(job, layers, action, f"layer 'head' ({direction}) on rank", fragment)


@pytest.mark.sweep("transport")
def test_layers_from_different_lines_are_pooled_exactly_with_one_warning(job):
    job.set(SYNCBN_DEBUG=str(int(job.device.type != "cpu")))
    options = {"scope": "global", "dtype": torch.float64, "device": job.device}
    first = job.api.SyncBatchNorm(3, **options)
    second = job.api.SyncBatchNorm(3, **options)
    layer = second if job.rank == job.size - 1 else first
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(3):
            check_step(job, layer, unequal_batches(job, dtype=torch.float64, mean=1e3, seed=seed))
    assert sum("(forward) on rank 0 was pooled with" in str(warning.message) for warning in caught) == 1
