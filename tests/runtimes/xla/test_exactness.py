"""The oracle's numbers on four replicas. Each new shape costs a compilation, so the cases share few."""

import pytest
import torch
from torch_xla.utils.checkpoint import checkpoint

from tests.contract.test_exactness import check_the_weight_gradient
from tests.contract.test_uneven import check_absent_rank
from tests.rig.oracle import (
    ACTIVATIONS,
    AT_LARGE_MEAN,
    TOLERANCE,
    assert_close,
    assert_unchanged,
    check_step,
    exact,
    make_batch,
    randomise,
    snapshot,
    unequal_batches,
    widened,
)


def batches_of(sizes, trailing=(3, 4, 5), **options):
    return [make_batch(rank, (size, *trailing), **options) for rank, size in enumerate(sizes)]


def test_unequal_batches_over_several_steps(replica):
    layer = randomise(replica.layer())
    for seed in range(3):
        check_step(replica, layer, unequal_batches(replica, seed=seed))
    statistics = exact(torch.stack([layer.running_mean, layer.running_var]))
    assert all(torch.equal(theirs, statistics) for theirs in replica.share(statistics))


def test_an_empty_replica(replica):
    check_step(replica, randomise(replica.layer()), batches_of([2, 0, 4, 5]))


@pytest.mark.parametrize("scope", ["global", 1])
def test_a_large_mean(replica, scope):
    batches = unequal_batches(replica, mean=1e4) if scope == "global" else batches_of([2] * 4, mean=1e4)
    group = replica.everyone if scope == "global" else [replica.rank]
    check_step(replica, randomise(replica.layer(scope=scope)), batches, group, tolerance=AT_LARGE_MEAN)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(replica, dtype):
    layer = randomise(replica.layer(dtype=dtype if dtype == torch.float64 else None))
    check_step(replica, layer, batches_of([3] * 4, dtype=dtype))


def test_a_mask_a_residual_a_relu_and_the_cumulative_average(replica):
    layer = randomise(replica.layer(momentum=None, activation="relu"))
    for seed in range(2):
        batches = batches_of([3] * 4, masked=True, residual=True, seed=seed)
        batches[seed].mask.fill_(False)
        check_step(replica, layer, batches, relu=True)


def test_each_activation(replica):
    for activation in ACTIVATIONS:
        layer = widened(replica.layer(activation=activation))
        tolerance = 5e-5 if getattr(activation, "approximate", None) == "tanh" else None  # XLA's own tanh is coarse
        check_step(replica, layer, batches_of([3] * 4), activation=activation, tolerance=tolerance)


def test_an_absent_replica(replica):
    check_absent_rank(replica, randomise(replica.layer()))


def test_a_checkpoint_finds_its_group_on_autograds_thread(replica):
    layer, twin = (randomise(replica.layer(scope=2)) for _ in range(2))
    first, batches = replica.rank // 2 * 2, batches_of([3] * 4)
    _, expected = check_step(replica, twin, batches, [first, first + 1])
    x, dy = (tensor.to(replica.device) for tensor in batches[replica.rank][:2])
    checkpoint(layer, x.requires_grad_()).backward(dy)
    replica.end_step()
    assert_close(x.grad, expected, TOLERANCE[torch.float32])
    for name, value in twin.state_dict().items():  # the recomputation must not count the batch again
        assert_close(layer.state_dict()[name], value, TOLERANCE[torch.float32], name)


def test_a_non_finite_batch_shows_and_spares_the_buffers(replica):
    layer = randomise(replica.layer())
    before = snapshot(layer)
    x = make_batch(replica.rank, (2, 3, 4)).x
    if replica.rank == 0:
        x[0, 0, 0] = float("inf")
    y = layer(x.to(replica.device))
    replica.end_step()
    assert not exact(y)[:, 0].isfinite().any() and exact(y)[:, 1:].isfinite().all()
    assert_unchanged(layer, before)


def test_an_overflowing_spread_shows_and_no_spread_needs_no_eps(replica):
    layer, x = randomise(replica.layer(eps=0.0)), make_batch(replica.rank, (2, 3, 4)).x
    overflowing, constant = (layer(values.to(replica.device)) for values in (x * 1e19, torch.ones_like(x)))
    replica.end_step()
    assert not exact(overflowing).isfinite().any()
    assert_close(constant, exact(layer.bias)[:, None].expand_as(x), TOLERANCE[torch.float32])


def test_a_recomputation_repeats_its_own_forward(replica):
    layer, twin = (randomise(replica.layer()) for _ in range(2))
    batches = batches_of([3] * 4)
    _, expected = check_step(replica, twin, batches)
    x, dy = (tensor.to(replica.device) for tensor in batches[replica.rank][:2])
    y = checkpoint(layer, x.requires_grad_())
    with torch.no_grad(), replica.api.unsynced():
        layer(x)
    y.backward(dy)
    replica.end_step()
    assert_close(x.grad, expected, TOLERANCE[torch.float32])


def test_one_replica_may_evaluate_alone(replica):
    layer = randomise(replica.layer()).eval()
    if replica.rank == 1:
        x = make_batch(1, (4, 3, 5)).x
        vectors = map(exact, (layer.running_mean, layer.running_var, layer.weight, layer.bias))
        expected = torch.nn.functional.batch_norm(exact(x), *vectors)
        assert_close(layer(x.to(replica.device)), expected, TOLERANCE[torch.float32])


def test_cpu_tensors_go_through_the_same_collectives(replica):
    layer = randomise(replica.layer(dtype=torch.float64)).cpu()
    replica.device = torch.device("cpu")
    check_step(replica, layer, unequal_batches(replica, dtype=torch.float64))


def test_the_weight_gradient_of_four_million_values_a_channel(replica):
    check_the_weight_gradient(replica)
