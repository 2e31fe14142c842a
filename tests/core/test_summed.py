"""The sums and the checksum of an allreduce, at sizes that no test's cluster has."""

import numpy as np
import pytest

import syncbn_core as core
from syncbn_core.message import CHECKED_WORDS, Direction, Header, Identity
from syncbn_core.summed import as_addends, checksum_of, from_total, matches

RANKS = 1024


def summed(parts):
    addends = [as_addends(core.local_moments(part)) for part in parts]
    return from_total(core.Moments(*(sum(field) for field in zip(*addends))), len(parts))


def header(name, direction=Direction.BACKWARD):
    return np.array(Header.of(Identity(name), direction, True, 8, 1).encode(), np.float64).tobytes()


@pytest.mark.parametrize(("mean", "tolerance"), [(0.0, 1e-13), (1e4, 1e-5)])
def test_sums_give_the_moments_of_the_whole(mean, tolerance):
    random = np.random.default_rng(0)
    parts = [random.normal(mean + random.normal(), 1, (rank % 4, 64, 2)) for rank in range(RANKS)]
    whole, moments = np.concatenate(parts), summed(parts)
    assert moments.count == 2 * len(whole)
    np.testing.assert_allclose(moments.mean, whole.mean((0, 2)), rtol=1e-14, atol=1e-14)
    np.testing.assert_allclose(moments.variance, whole.var((0, 2)), rtol=tolerance)


def test_constant_channels_have_no_spread():
    values = np.random.default_rng(0).lognormal(0, 10, 500).astype(np.float32).astype(np.float64)
    moments = summed([np.tile(values, (1 + rank % 3, 1)) for rank in range(RANKS)])
    assert not moments.m2.any()
    np.testing.assert_array_equal(moments.mean, values)


@pytest.mark.parametrize("odd_ranks", [0, 1, RANKS // 2])
@pytest.mark.parametrize("odd", [header("neck"), header("head", Direction.FORWARD)], ids=["layer", "direction"])
def test_all_ranks_come_to_one_verdict(odd, odd_ranks):
    sent = [odd] * odd_ranks + [header("head")] * (RANKS - odd_ranks)
    total = sum(map(checksum_of, sent))
    assert {matches(total, own, RANKS)[:CHECKED_WORDS].all() for own in sent} == {odd_ranks == 0}
