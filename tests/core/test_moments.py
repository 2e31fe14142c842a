"""The core alone, on NumPy and torch arrays."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import syncbn_core as core
from tests.rig.oracle import assert_close

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
sizes = st.lists(st.integers(0, 9), min_size=1, max_size=7).filter(lambda sizes: sum(sizes) > 1)


def split(seed, sizes, mean=0.0):
    """Parts with their own means, and the joined batch."""
    random = np.random.default_rng(seed)
    parts = [random.normal(mean + index, 1, (size, 3, 2)) for index, size in enumerate(sizes)]
    return parts, np.concatenate(parts)


@seeded
@given(st.integers(0, 99), sizes, st.sampled_from([0.0, -3.0, 1e4, 1e8]))
def test_any_split_merges_to_the_moments_of_the_whole(seed, sizes, mean):
    parts, whole = split(seed, sizes, mean)
    merged = core.merge_moments([core.local_moments(part) for part in parts])
    assert merged.count == 2 * sum(sizes)
    np.testing.assert_allclose(merged.mean, whole.mean((0, 2)), rtol=1e-14, atol=1e-14)
    np.testing.assert_allclose(merged.variance, whole.var((0, 2)), rtol=1e-13 + abs(mean) * 1e-15)


@seeded
@given(st.integers(0, 99), sizes, st.data())
def test_the_order_and_grouping_of_a_merge_do_not_matter(seed, sizes, data):
    moments = [core.local_moments(part) for part in split(seed, sizes)[0]]
    shuffled, cut = data.draw(st.permutations(moments)), data.draw(st.integers(1, len(moments)))
    nested = core.merge_moments([core.merge_moments(shuffled[:cut]), *shuffled[cut:]])
    for ours, theirs in zip(nested, core.merge_moments(moments)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-13, atol=1e-14)


@seeded
@given(st.integers(0, 99), sizes)
def test_a_float32_merge_holds_at_a_large_mean(seed, sizes):
    parts = [torch.from_numpy(part).float() for part in split(seed, sizes, 1e4)[0]]
    merged = core.merge_moments([core.local_moments(part) for part in parts])
    assert merged.mean.dtype == torch.float32
    assert_close(merged.variance, torch.cat(parts).double().var((0, 2), unbiased=False), 2e-3)


@seeded
@given(st.floats(-1e6, 1e6, width=32), sizes)
def test_equal_values_merge_exactly(value, sizes):
    merged = core.merge_moments([core.local_moments(torch.full((size, 2), value)) for size in sizes])
    assert (merged.mean - value).abs().max() < 1e-37 and not merged.m2.any()


@pytest.mark.parametrize("axis", [1, -1])
def test_a_whole_step_in_numpy_matches_torch(axis):
    random = np.random.default_rng(0)
    xs, dys = ([random.normal(rank, 2, (rank * 2, 4, 4)) for rank in range(3)] for _ in range(2))
    weight, bias = random.normal(size=(2, 4))

    moments = core.merge_moments([core.local_moments(x, axis=axis) for x in xs])
    ys = [core.normalize(x, moments.mean, moments.variance, weight, bias, axis=axis) for x in xs]
    running = core.update_running_stats(np.zeros(4), np.ones(4), moments)
    sums = core.reduce_gradient_sums(
        [core.local_gradient_sums(*pair, moments.mean, axis=axis) for pair in zip(dys, xs)]
    )
    dxs = [core.input_gradient(dy, x, moments, sums, weight, axis=axis) for dy, x in zip(dys, xs)]

    def joined(parts):
        return torch.from_numpy(np.concatenate(parts)).movedim(axis, 1)

    oracle = torch.nn.BatchNorm1d(4).double()
    oracle.weight.data, oracle.bias.data = torch.from_numpy(weight), torch.from_numpy(bias)
    x = joined(xs).requires_grad_()
    y = oracle(x)
    y.backward(joined(dys).contiguous())
    assert_close(joined(ys), y, 1e-12)
    assert_close(joined(dxs), x.grad, 1e-12)
    assert_close(torch.from_numpy(sums.dy_centred / np.sqrt(moments.variance + 1e-5)), oracle.weight.grad, 1e-12)
    assert_close(torch.from_numpy(np.stack(running)), torch.stack([oracle.running_mean, oracle.running_var]), 1e-12)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("x", [np.zeros((0, 2)), np.ones((1, 2)), np.array([[1, 2], [np.inf, 3]])])
def test_an_unusable_batch_leaves_the_running_statistics(x):
    mean, var = core.update_running_stats(np.full(2, 5, np.float32), np.full(2, 7, np.float32), core.local_moments(x))
    assert mean.tolist() == [5, 5] and var.tolist() == [7, 7] and mean.dtype == np.float32


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: core.local_moments(np.zeros((2, 3), int)), TypeError, "floating-point"),
        (lambda: core.local_moments([[1.0], [2.0]]), TypeError, "numpy.asarray"),
        (lambda: core.local_moments(np.zeros(3)), ValueError, "batch axis"),
        (lambda: core.local_moments(np.zeros((2, 3)), mask=np.ones(2)), TypeError, "boolean"),
        (lambda: core.local_moments(np.zeros((2, 3)), mask=np.ones(3, bool)), ValueError, "without the channel axis"),
        (lambda: core.merge_moments([]), ValueError, "one part or more"),
        (lambda: core.merge_moments([core.local_moments(np.ones((2, w))) for w in (1, 2)]), ValueError, "one width"),
        (lambda: core.merge_moments(core.local_moments(np.ones((2, 3)))), ValueError, "pass a list"),
        (lambda: core.normalize(np.ones((2, 3)), np.ones(1), np.ones(1)), ValueError, "each of the 3 channels"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
