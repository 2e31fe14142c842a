import numpy as np
import pytest

from syncbn_adapters._native import extension
from tests.node import steps
from tests.node.job import Job
from tests.node.soak import soak

SLOT = extension.SLOT_BYTES


def test_any_length(trio):
    trio.run(steps.gather_payloads, [0, 1, 0, 0, 4096, SLOT - 1, SLOT, SLOT + 1, 2 * SLOT, 3_000_001, 5])


def test_any_dtype(trio):
    for dtype in ["f2", "f4", "f8", ">i8", "c16", "S3", "i1,f8"]:
        trio.run(steps.gather_payloads, [0, 7, 9001], np.dtype(dtype))


def test_round_numbers_wrap(trio):
    trio.run(steps.gather_payloads, [100] * 50)  # They start 16 short of it.


@pytest.mark.parametrize("lengths", [(8, 8, 16), (0, 600, 1), (SLOT, 5 * SLOT, SLOT + 1)], ids=str)
def test_unequal_sizes_reach_every_rank_and_the_group_goes_on(trio, lengths):
    heads = [steps.payload(index, length).tobytes()[:512] for index, length in enumerate(lengths)]
    assert trio.run(steps.gather_unequal, lengths) == [(list(lengths), heads)] * 3
    trio.run(steps.gather_payloads, [10, 2 * SLOT, 10])


def test_two_jobs_do_not_meet(trio):
    with Job(3) as other:
        trio.start(steps.gather_payloads, [64] * 200, np.uint8, 0)
        other.start(steps.gather_payloads, [64] * 200, np.uint8, 1000)
        trio.results()
        other.results()


def test_eight_ranks_on_two_cores_move():
    with Job(8) as eight:
        eight.run(steps.share_two_cores)
        eight.run(steps.gather_payloads, [4096] * 200)


def test_a_short_soak():
    soak(rounds=3000)
