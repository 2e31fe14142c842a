"""The per-channel calls: the same bits as the core that they were traced from, and no size taken on trust."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import syncbn_core as core
from syncbn_adapters._native import extension
from syncbn_core.backward import gradient_factors
from syncbn_core.message import COUNT, VECTORS, message_length, read_gradient_sums, read_moments
from syncbn_core.moments import inverse_std


def memory(array):
    return array.ctypes.data, array.nbytes, array.itemsize


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=12),
    st.integers(2, 40),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([0.3, None]),
    st.booleans(),
)
def test_the_same_bits_as_numpy(counts, width, dtype, momentum, finite):
    random = np.random.default_rng(width)
    rows = random.random((len(counts), message_length(width)))
    rows[:, COUNT] = counts
    rows[0, VECTORS + 1] += 0 if finite else np.nan
    weight, mean, var = random.random((3, width)).astype(dtype)
    counter, out, factors = np.array([4]), np.empty((3, width)), np.empty((2, width))

    moments = core.merge_moments(read_moments(rows, width))
    invstd = inverse_std(moments.variance, 1e-5)
    running = core.update_running_stats(mean, var, moments, momentum or 1 / 5)
    expected = gradient_factors(core.reduce_gradient_sums(read_gradient_sums(rows, width)), moments.count, invstd, None)

    tensors = map(memory, (weight, mean, var, counter))
    count = extension.pool_moments(rows, len(counts), width, *tensors, momentum, 1e-5, out)
    extension.pool_gradients(rows, len(counts), width, count, out[1], factors)
    assert count == sum(counts) and counter == 4 + (finite and count > 1)
    np.testing.assert_array_equal(out, [moments.mean, invstd, invstd * weight])
    np.testing.assert_array_equal([mean, var], running)
    np.testing.assert_array_equal(factors, expected[1:])


@pytest.mark.parametrize(
    "wrong",
    [
        {"ranks": 3},
        {"ranks": 0},
        {"ranks": 2**62},
        {"width": 5},
        {"width": -4},
        {"width": 2**62},
        {"rows": np.ones((2, message_length(4)), np.float32)},
        {"weight": (0, 16, 4)},
        {"weight": (8, 8, 2)},
        {"mean": (8, 20, 4)},
        {"var": (6, 16, 4)},
        {"var": None},
        {"counter": (8, 4, 4)},
        {"momentum": "0.1"},
        {"out": np.empty((2, 4))},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_size_touches_nothing(wrong):
    vectors, counter = np.zeros((3, 4), np.float32), np.zeros(1, np.int64)
    arguments = {"rows": np.ones((2, message_length(4))), "ranks": 2, "width": 4}
    arguments.update(zip(["weight", "mean", "var", "counter"], map(memory, [*vectors, counter])))
    arguments.update({"momentum": 0.1, "eps": 1e-5, "out": np.empty((3, 4))}, **wrong)
    with pytest.raises((ValueError, TypeError)):
        extension.pool_moments(*arguments.values())
    assert not vectors.any() and not counter.any()


def test_the_other_calls_check_their_sizes_too():
    rows, vector = np.ones((2, message_length(4))), np.ones(4)
    for call in (
        lambda: extension.widen(memory(vector), 5, np.empty(5)),
        lambda: extension.widen(memory(vector), 4, np.empty(3)),
        lambda: extension.narrow(vector, vector[:3], 4, memory(vector)),
        lambda: extension.narrow(vector, None, 4, memory(vector[:3])),
        lambda: extension.pack(vector, 1.0, vector, vector, 4, rows[0]),
        lambda: extension.pack(np.ones(COUNT), 1.0, vector, vector, 4, rows[0, 1:]),
        lambda: extension.pool_gradients(rows, 2, 4, 1.0, vector[:3], np.empty((2, 4))),
        lambda: extension.pool_gradients(rows, 2, 4, 1.0, vector, np.empty(4)),
    ):
        with pytest.raises(ValueError):
            call()


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(min_size=3, max_size=3), min_size=1, max_size=4), st.binary(max_size=4), st.booleans())
def test_rows_start_with(rows, prefix, alike):
    if alike:
        rows = [(prefix + row)[:3] for row in rows]
    table = np.frombuffer(b"".join(rows), np.uint8).copy()
    assert extension.rows_start_with(table, len(rows), prefix) == all(row.startswith(prefix) for row in rows)
    for count in (0, -1, len(table) + 1):
        with pytest.raises(ValueError, match="rows"):
            extension.rows_start_with(table, count, prefix)
