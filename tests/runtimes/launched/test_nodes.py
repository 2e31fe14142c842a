"""Node scope: really local on shared memory, and a global gather with one warning where that cannot serve."""

import contextlib
import importlib
import warnings
from unittest import mock

import pytest
import torch

from syncbn_core import SyncError
from tests.rig.oracle import check_step, randomise, unequal_batches

pytestmark = pytest.mark.layout("2+2")

COLLECTIVES = {
    "syncbn_adapters.horovod": ("horovod.torch.mpi_ops", ["_allgather_async", "_allreduce_async"]),
    "syncbn_adapters.byteps": ("byteps.torch.ops", ["_do_push_pull_async"]),
}


@contextlib.contextmanager
def runtime_calls(job):
    """Counts the collectives that anyone starts, at the runtime's own door."""
    module_name, names = COLLECTIVES[job.driver.ADAPTER]
    module = importlib.import_module(module_name)
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(module, name, wraps=getattr(module, name))) for name in names]
        yield lambda: sum(spy.call_count for spy in spies)


def test_after_set_up_nothing_goes_through_the_runtime(job):
    layer = randomise(job.layer(scope="node"))
    check_step(job, layer, unequal_batches(job), job.my_node)
    for busy_node in (0, 1):  # while the other node waits outside the runtime
        with runtime_calls(job) as count:
            for seed in range(5 if job.nodes[job.rank] == busy_node else 0):
                check_step(job, layer, unequal_batches(job, seed=seed), job.my_node)
                job.api.allgather(torch.ones(2), scope="node")
        assert count() == 0
        job.share()


def test_global_scope_takes_one_collective_each_way(job):
    layer, batches = job.layer(2048), unequal_batches(job, (2048,))
    check_step(job, layer, batches)
    with runtime_calls(job) as count:
        check_step(job, layer, batches)
    assert count() == 2


def test_the_fallback_warns_once(job):
    job.set(SYNCBN_TRANSPORT="runtime")
    job.forget_groups()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(3):
            check_step(job, randomise(job.layer(scope="node")), unequal_batches(job, seed=seed), job.my_node)
    said = job.share(sum("all ranks of the job must keep in step" in str(warning.message) for warning in caught))
    assert said == [1, 0, 0, 0]


def test_the_fallback_names_nodes_that_are_in_different_layers(job):
    job.set(SYNCBN_TRANSPORT="runtime")
    width = 3 + job.nodes[job.rank]
    second_node = ", ".join(str(rank) for rank in job.everyone if job.nodes[rank] == 1)
    with pytest.raises(
        SyncError, match=rf"'bn3' .* met layer 'bn4' \(forward\) with 4 channels on ranks {second_node}"
    ):
        job.layer(width, scope="node", name=f"bn{width}")(torch.ones(2, width))
    check_step(job, job.layer(scope="node"), unequal_batches(job), job.my_node)
