"""The set-up falls back on all ranks if it fails on one, and the end leaves nothing behind."""

import atexit
import contextlib
import gc
import os
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from syncbn_adapters._sync.transports import segment
from syncbn_adapters._torch.step.cuda import mailbox, mailbox_set_up
from syncbn_core import SyncError
from tests.gpu.device import lag, let_launches_queue
from tests.gpu.steps import LaterStep, warm_layer
from tests.rig.oracle import check_step, randomise, unequal_batches

pytestmark = pytest.mark.layout("2")


def refused(owner, name, error):
    return mock.patch.object(owner, name, side_effect=error)


def failing_call(name):
    return mock.patch.object(mailbox.driver(), name, lambda *_: 801)


def memory_of_its_own():
    """As if the device saw a stale copy of the host's."""
    real = mailbox_set_up.MailboxMemory

    def private(_, index, size):
        name = segment.create_segment(size, mailbox_set_up.mailbox_bytes)
        try:
            return real(name, index, size)
        finally:
            segment.unlink_segment(name)

    return mock.patch.object(mailbox_set_up, "MailboxMemory", private)


def misreading():
    launch = mailbox.Mailbox.try_out
    return mock.patch.object(mailbox.Mailbox, "try_out", lambda *arguments: launch(*arguments).flip(0))


FAILURES = {
    "compile": (1, lambda: refused(mailbox_set_up, "common_module", OSError("no NVRTC")), "compile .*no NVRTC"),
    "create": (0, lambda: mock.patch.object(os, "posix_fallocate", side_effect=OSError(28, "full")), "make .*full"),
    "map": (1, lambda: refused(mailbox_set_up, "MailboxMemory", OSError("denied")), "map .*denied"),
    "register": (1, lambda: failing_call("cuMemHostRegister_v2"), "register .*status 801"),
    "address": (0, lambda: failing_call("cuMemHostGetDevicePointer_v2"), "register .*status 801"),
    "launch": (1, lambda: refused(mailbox.Mailbox, "try_out", RuntimeError("no image")), "read .*no image"),
    "silence": (1, memory_of_its_own, "read .*did not all arrive"),
    "values": (1, misreading, "read .*other values arrived"),
}


@pytest.mark.layout("2", "2 nccl")
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_on_one_rank_takes_all_to_the_other_route_with_one_warning(job, failure):
    culprit, plant, reason = FAILURES[failure]
    job.forget_groups()
    layer, unlinked = randomise(job.layer()), job.cleanups.enter_context(segments_made())
    layer._syncbn.group(job.device)
    if failure == "silence":
        job.cleanups.enter_context(mock.patch.object(mailbox_set_up, "TRIAL_SECONDS", 0.3))
    if job.rank == culprit:
        job.cleanups.enter_context(plant())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(2):
            check_step(job, layer, unequal_batches(job, seed=seed))
    said = [text for texts in job.share([str(warning.message) for warning in caught]) for text in texts]
    assert len(said) == 1 and re.search(rf"ranks? (0, )?{culprit} could not {reason}", said[0]), said
    assert job.api.describe(layer).layers[0].transport in ("shared memory", "torch_distributed")
    assert unlinked()
    with pytest.raises(SyncError, match=r"'bn0' .* met layer 'bn1'"):  # the hosts still agree
        job.layer(name=f"bn{job.rank}")(torch.ones(2, 3, device="cuda"))


@contextlib.contextmanager
def segments_made():
    """It gives a function that tells whether all that this rank has used in the block have lost their names."""
    with mock.patch.object(segment, "_path", wraps=segment._path) as paths:
        yield lambda: not any(Path(segment.DIRECTORY, call.args[0]).exists() for call in paths.call_args_list)


def test_destroying_a_process_group_lets_its_queued_kernels_finish(job):
    group = dist.new_group()
    step = LaterStep(job, warm_layer(job, process_group=group))
    let_launches_queue(job)
    lag(0.5 * job.rank)
    step()
    done = torch.cuda.current_stream().record_event()
    dist.destroy_process_group(group)
    assert done.query()
    step.check()


@pytest.mark.disposable
def test_a_rank_that_exits_lets_its_queued_kernels_finish(job):
    step = LaterStep(job, warm_layer(job))
    let_launches_queue(job)
    lag(0.5 * job.rank)
    step()
    if job.rank == 1:
        atexit._run_exitfuncs()
        job.die()
    step.check()


def test_a_graph_that_outlives_its_group_gives_nan_and_touches_no_freed_memory(job):
    job.forget_groups()  # or its fault would stop the whole job's later calls
    group = dist.new_group()
    step = LaterStep(job, warm_layer(job, process_group=group))
    let_launches_queue(job)
    graph = step.captured()
    graph.replay()
    step.check()
    dist.destroy_process_group(group)
    warm_layer(job, process_group=dist.new_group())  # whose set-up frees old mailboxes
    graph.replay()
    assert step.y.isnan().all()


def test_memory_is_flat_over_many_set_ups(job):
    def held_now():
        gc.collect()
        mappings = len(set(re.findall(r"/syncbn-[0-9a-f]{32}", Path("/proc/self/maps").read_text())))
        links = [os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir()]
        return mappings, sum("/syncbn-" in link for link in links), len(mailbox._registered)

    layer, counts = job.layer(), []
    with segments_made() as unlinked:
        for _ in range(8):
            group = dist.new_group()
            LaterStep(job, job.api.convert(layer, process_group=group))().check()
            assert job.api.describe(layer).layers[0].transport == "mailbox"
            dist.destroy_process_group(group)
            counts.append(held_now() if len(counts) in (2, 7) else None)
        job.share()
        assert unlinked()
    # The watcher may hold one old mailbox, with its two descriptors, for the length of a look.
    assert all(last <= first + 2 for first, last in zip(counts[2], counts[7])), counts
