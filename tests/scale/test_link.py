"""Bytes on the link, in messages of 16 bytes a channel. Each job also checks its numbers, and has a mismatch named."""

import pytest

from tests.rig.cluster import ROOT
from tests.runtimes.launched.job import ISOLATE, module_command, run_command


def messages_of_one_exchange(folder, nodes, ranks_per_node):
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    job = module_command("tests.scale.link_job", str(nodes), str(ranks_per_node))
    return float(run_command([ISOLATE, *job], folder).splitlines()[-1])


def test_two_nodes_of_four_send_one_message_each(tmp_path):
    assert 2 <= messages_of_one_exchange(tmp_path, 2, 4) <= 2.5


@pytest.mark.parametrize("nodes", [16, pytest.param(66, marks=pytest.mark.full_only)])
def test_many_nodes_send_a_few_messages_each(tmp_path, nodes):
    assert 1 <= messages_of_one_exchange(tmp_path, nodes, 1) / nodes <= 6
