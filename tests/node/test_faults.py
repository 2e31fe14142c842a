import os
import time

import pytest

from syncbn_adapters._sync.transports import segment
from syncbn_core import SyncError
from tests.node import steps

EVERYONE = [0, 1, 2]


def assert_all_report_the_loss(survivors, culprit):
    for rank in survivors:
        with pytest.raises(SyncError, match=f"^rank {culprit} died"):
            rank.result(patience=5)


def gather_without(trio, culprit):
    survivors = [rank for index, rank in enumerate(trio.ranks) if index != culprit]
    for rank in survivors:
        rank.start(steps.gather_indices)
    return survivors


def test_a_rank_killed_during_the_wait_and_left_a_zombie(trio):
    survivors = gather_without(trio, 1)
    time.sleep(0.15)
    trio.ranks[1].kill()
    assert_all_report_the_loss(survivors, 1)
    with pytest.raises(SyncError, match="earlier wait"):
        survivors[0].run(steps.gather_indices)


def test_a_killed_rank_whose_child_lives_on(trio):
    trio.ranks[2].run(steps.fork_a_lingering_child)
    trio.ranks[2].kill()
    assert_all_report_the_loss(gather_without(trio, 2), 2)


def test_a_rank_that_exited(trio):
    trio.ranks[0].exit()
    assert_all_report_the_loss(gather_without(trio, 0), 0)


@pytest.mark.parametrize("leave", [steps.close, steps.drop])
def test_a_rank_that_closed_or_was_collected(trio, leave):
    trio.ranks[0].run(leave)
    assert_all_report_the_loss(gather_without(trio, 0), 0)


def test_a_rank_that_posted_and_then_exited_is_no_error(trio):
    early, waiting, late = trio.ranks
    early.start(steps.exit_after_posting)
    assert early.process.wait(60) == 0
    waiting.start(steps.gather_indices)
    assert late.run(steps.gather_slowly) == waiting.result() == EVERYONE


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        ((steps.gather_indices, 0.15), SyncError, "for ranks 1.*2 in the test"),
        ((steps.interrupted_while_waiting,), KeyboardInterrupt, None),
        ((steps.closed_while_waiting,), SyncError, "has been closed"),
    ],
    ids=["time limit", "Ctrl-C", "closed by another thread"],
)
def test_a_wait_that_ends_early_closes_the_member_and_its_peers_learn(trio, step, error, message):
    quitter = trio.ranks[0]
    quitter.start(*step)
    with pytest.raises(error, match=message):
        quitter.result(patience=10)
    with pytest.raises(SyncError, match=r"earlier wait|has been closed"):
        quitter.run(steps.gather_indices)
    # It had posted, so that round completes and the next does not.
    assert [rank.result() for rank in gather_without(trio, 0)] == [EVERYONE] * 2
    assert_all_report_the_loss(gather_without(trio, 0), 0)


def test_a_forked_child_is_refused_and_does_no_harm(trio):
    parent = trio.ranks[0]
    assert "forked process" in parent.run(steps.use_and_close_in_a_child)
    peers = gather_without(trio, 0)
    assert parent.run(steps.gather_slowly) == EVERYONE
    assert [rank.result() for rank in peers] == [EVERYONE] * 2


def test_a_second_thread_is_refused_and_the_first_goes_on(trio, tmp_path):
    marker = tmp_path / "refused"
    trio.ranks[0].start(steps.second_thread_while_waiting, marker)
    for rank in trio.ranks[1:]:
        rank.start(steps.gather_after, marker)
    (gathered, [error]), *others = trio.results()
    assert "two threads" in error
    assert [gathered, *others] == trio.run(steps.gather_indices) == [EVERYONE] * 3


def test_nothing_stays_behind_after_kill(trio):
    trio.start(steps.gather_payloads, [4096] * 10_000)
    for rank in trio.ranks:
        rank.kill()
    assert trio.name not in os.listdir(segment.DIRECTORY)
