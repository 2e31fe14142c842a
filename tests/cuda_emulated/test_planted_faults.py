"""The suite can fail: a step that passes stops doing so with a fault in a kernel, or in a launch."""

import re
import struct
import warnings
from unittest import mock

import pytest
import torch

from syncbn_adapters._torch.step import cuda_check
from tests.cuda_emulated.emulation import driver
from tests.cuda_emulated.emulation.device import native
from tests.rig.oracle import check_step, randomise, unequal_batches

SMALL, LARGE = (3, 4, 5), (2, 256, 256)  # blocks share a channel of the large one


def assert_is_caught(job, trailing, error, match, **fault):
    """Each rank alone, so that a step which is cut short leaves no peer waiting."""

    def step():
        check_step(job, randomise(job.layer(trailing[0], scope=1)), unequal_batches(job, trailing), [job.rank])

    step()
    with driver.planted(**fault), pytest.raises(error, match=match):
        for _ in range(2):  # the threads run in either order
            step()
    step()


def rewriting(pattern, replacement):
    def rewrite(source):
        changed, count = re.subn(pattern, replacement, source)
        assert count, f"the kernels no longer have {pattern}; plant another fault"
        return changed

    return rewrite


def test_a_kernel_without_its_barrier(job):
    assert_is_caught(job, LARGE, AssertionError, "is off by", passes=rewriting(r"__syncthreads\(\);", ";"))


def test_a_kernel_whose_threads_wait_at_different_barriers(job):
    fault = rewriting(r"__syncthreads\(\);", "if (threadIdx.x) __syncthreads();\nelse __syncthreads();")
    assert_is_caught(job, SMALL, RuntimeError, f"status {driver.LAUNCH_TIMEOUT}", passes=fault)


def moving_addresses(move):
    def fault(launch):
        def moved(parameter):
            words = struct.unpack(f"{len(parameter) // 8}q", parameter)
            return struct.pack(f"{len(words)}q", *(move(w) if native().is_reachable(w) else w for w in words))

        return launch._replace(parameters=list(map(moved, launch.parameters)))

    return fault


def test_a_launch_that_is_given_host_memory(job):
    on_host = torch.zeros(1024)
    fault = moving_addresses(lambda _: on_host.data_ptr())
    assert_is_caught(job, SMALL, RuntimeError, f"status {driver.ILLEGAL_ADDRESS}", launch=fault)


PLANTED = {  # the text, what is replaced in it and by what, and what the check then says
    "a factor": ("common", r"c, slope\);", "c, 2 * slope);", "kernels failed .* the input gradients differ by"),
    "the counter": ("common", r"\*a.counter \+= 1", "*a.counter += 2", "the buffers differ"),
    "no peer": (
        "common",
        r"merge_by_shares\(rows,",
        "merge_by_shares(Rows{rows.words, 1, rows.width},",
        "the statistics",
    ),
    "a checksum": ("common", r"atomicAdd\(of_all, total\)", "atomicAdd(of_all, 1ull)", "a checksum does not follow"),
    "the parts": (
        "passes",
        r"part < at.parts; part",
        "part + 1 < at.parts; part",
        "float32 input .* and silu failed .* the statistics",
    ),
    "an activation": ("passes", r"fma\(z, density, p\)", "p", "silu failed .* the input gradients differ by"),
    "a launch": ("passes", r"__syncthreads\(\);", "if (threadIdx.x) __syncthreads();\nelse __syncthreads();", "status"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_the_check_finds_a_fault_and_torchs_operations_serve(job, fault):
    text, pattern, replacement, reason = PLANTED[fault]
    batches, activation = unequal_batches(job), torch.nn.SiLU()
    check_step(job, job.layer(activation=activation), batches, activation=activation)
    layer, state = randomise(job.layer(activation=activation)), torch.get_rng_state()
    if job.rank == 0:  # the ranks of a group need not choose alike
        job.cleanups.enter_context(driver.planted(**{text: rewriting(pattern, replacement)}))
        job.cleanups.enter_context(mock.patch.dict(cuda_check.verdicts, clear=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check_step(job, layer, batches, activation=activation)
    said = [str(warning.message) for warning in caught]
    assert len(said) == len(set(said)) and (not said if job.rank else re.search(reason, said[0])), said
    assert torch.equal(torch.get_rng_state(), state)
    assert (job.api.describe(layer).layers[0].kernels == "native") == (job.rank != 0)


def test_a_lack_of_memory_in_the_check_is_no_verdict(job):
    layer, batches = job.layer(scope=1), unequal_batches(job)
    job.cleanups.enter_context(mock.patch.dict(cuda_check.verdicts, clear=True))
    with mock.patch.object(cuda_check, "_wave", side_effect=torch.cuda.OutOfMemoryError), pytest.raises(RuntimeError):
        layer(batches[job.rank].x.cuda())
    check_step(job, layer, batches, [job.rank])
    assert job.api.describe(layer).layers[0].kernels == "native"
