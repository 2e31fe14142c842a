"""The per-channel work: the same bits as the core that it was traced from."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import syncbn_core as core
from syncbn_adapters._native import extension
from syncbn_core.backward import gradient_factors
from syncbn_core.message import COUNT, VECTORS, message_length, read_gradient_sums, read_moments
from syncbn_core.moments import inverse_std
from tests.native.arrays import DTYPES, FLOAT64, fenced, memory
from tests.native.kernels import peers


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=12),
    st.integers(2, 40),
    st.tuples(*[st.sampled_from(DTYPES)] * 3),
    st.sampled_from([0.3, None]),
    st.booleans(),
)
def test_the_same_bits_as_numpy(instruction_set, counts, width, dtypes, momentum, finite):
    random = np.random.default_rng(width)
    rows = fenced(random.random((len(counts), message_length(width))))
    rows[:, COUNT] = counts
    rows[0, VECTORS + 1] += 0 if finite else np.nan
    stored = [fenced(dtype.encode(random.random(width))) for dtype in dtypes]
    weight, mean, var = (dtype.decode(vector) for dtype, vector in zip(dtypes, stored))
    counter, statistics = np.array([4]), fenced(np.empty((5, width)))

    moments = core.merge_moments(read_moments(rows, width))
    invstd = inverse_std(moments.variance, 1e-5)
    moved = core.update_running_stats(mean, var, moments, momentum or 1 / 5)
    factors = gradient_factors(core.reduce_gradient_sums(read_gradient_sums(rows, width)), moments.count, invstd, None)

    # With x at the mean and no upstream gradient, the input gradient is its constant term.
    x, dx, dy = moments.mean.copy(), np.empty(width), np.zeros(width)
    spec = (1, width, 1, FLOAT64.code, dtypes[0].code, 0, dtypes[1].code, dtypes[2].code)
    shared = (spec, 1, memory(x), None, memory(statistics), peers(rows))
    extension.forward(*shared, memory(stored[0]), (*map(memory, (*stored[1:], counter)), momentum), 1e-5, None)
    extension.backward(*shared, None, memory(dy), None, memory(dx), None, None)

    assert (statistics[0] == sum(counts)).all() and counter == 4 + (finite and sum(counts) > 1)
    remainder = moments.mean - moments.mean.astype(np.float32)
    np.testing.assert_array_equal(statistics[1:], [moments.mean, invstd, invstd * weight, remainder])
    for dtype, vector, expected in zip(dtypes[1:], stored[1:], moved):
        np.testing.assert_array_equal(vector, dtype.encode(expected.astype(dtype.compute)))
    np.testing.assert_array_equal(dx, -(invstd * weight) * factors.mean_dy)
