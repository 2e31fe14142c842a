"""The suite can fail: a step that passes stops doing so with a fault in a kernel, or in a launch."""

import re
import struct

import pytest
import torch

from syncbn_adapters._torch.step.cuda_check import kernels_are_right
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
    assert_is_caught(job, LARGE, AssertionError, "is off by", source=rewriting(r"__syncthreads\(\);", ";"))


def test_a_kernel_that_shuffles_from_the_wrong_lane(job):
    fault = rewriting(r"(__shfl_down_sync\(\w+, \w+, )", r"\g<1>2 * ")
    assert_is_caught(job, LARGE, AssertionError, "is off by", source=fault)


def test_a_kernel_whose_threads_wait_at_different_barriers(job):
    fault = rewriting(r"__syncthreads\(\);", "if (threadIdx.x) __syncthreads();\nelse __syncthreads();")
    assert_is_caught(job, SMALL, RuntimeError, f"status {driver.LAUNCH_TIMEOUT}", source=fault)


def test_a_launch_of_one_block_too_few(job):
    def fault(launch):
        return launch._replace(grid=(max(launch.grid[0] - 1, 1), 1, 1))

    assert_is_caught(job, LARGE, AssertionError, "is off by", launch=fault)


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


@pytest.mark.parametrize(
    ("pattern", "replacement", "reason"),
    [
        (r"slope\);\n    }", "2 * slope);}", "the input gradient .* is off by"),
        (r"\*a.counter \+= 1", "*a.counter += 2", "the count .* is off by"),
        (
            r"merge_moments\(received.rows,",
            "merge_moments(Rows{received.rows.words, 1, received.rows.width},",
            "output",
        ),
        (r"__syncthreads\(\);", "if (threadIdx.x) __syncthreads();\nelse __syncthreads();", "failed with status"),
    ],
    ids=["a factor", "the counter", "no peer", "a launch"],
)
def test_the_set_up_finds_a_fault_and_takes_torchs_operations(job, pattern, replacement, reason):
    layer, state = randomise(job.layer()), torch.get_rng_state()
    job.cleanups.callback(kernels_are_right.cache_clear)
    if job.rank == 0:  # the ranks of a group need not choose alike
        job.cleanups.enter_context(driver.planted(source=rewriting(pattern, replacement)))
        kernels_are_right.cache_clear()
        with pytest.warns(UserWarning, match=f"failed their check on device 0: .*{reason}"):
            assert not kernels_are_right(0)
    assert torch.equal(torch.get_rng_state(), state)
    check_step(job, layer, unequal_batches(job))
    assert job.api.describe(layer).layers[0].kernels == ["portable", "aten"][job.rank]
