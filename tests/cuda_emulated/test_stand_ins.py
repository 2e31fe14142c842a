"""The emulated device refuses what a real one refuses."""

import ctypes
import struct

import pytest
import torch

from tests.cuda_emulated.emulation.device import native
from tests.cuda_emulated.emulation.kernels import compile_kernels
from tests.gpu.device import held, let_launches_queue, no_host_stall


def test_host_and_device_tensors_do_not_mix(job):
    x = torch.ones(2, 3, device="cuda")
    assert type(x) is torch.Tensor and x.is_cuda and (x * torch.tensor(2.0)).sum().item() == 12
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([x, x.to(other)])
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()


def test_work_goes_to_the_stream_of_its_tensors_device(job):
    let_launches_queue(job)
    x = torch.ones(1, device="cuda:1")
    with held():
        assert x.zero_().item() == 0


def test_reading_the_device_is_a_stall(job):
    x, pinned = torch.ones(1, device="cuda"), torch.zeros(1).pin_memory()
    with no_host_stall():
        pinned.copy_(x, non_blocking=True)
        for read in (x.item, x.cpu, x.nonzero, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="synchronizing"):
                read()
    assert pinned.item() == 1


def test_fresh_memory_is_nan_and_a_write_past_its_end_shows(job):
    x = torch.empty(4, device="cuda")
    assert x.isnan().all() and native().fences_were_intact()
    ctypes.c_float.from_address(x.data_ptr() + x.nbytes).value = 0
    assert not native().fences_were_intact()


def test_a_block_votes():
    kernel = compile_kernels("""
        #define THREADS 512
        #define KERNEL extern "C" __global__ void
        KERNEL probe(int* out) {
            out += 2 * (blockIdx.x * blockDim.x + threadIdx.x);
            out[0] = __syncthreads_and(threadIdx.x + blockIdx.x != 0);
            out[1] = __syncthreads_or(threadIdx.x + blockIdx.x == 0);
        }""")["probe"]
    expected = [[block, 1 - block] for block in range(2) for _ in range(512)]
    for _ in range(2):  # the threads run in either order
        out = torch.zeros(1024, 2, dtype=torch.int32)
        assert kernel.run((2, 1, 1), (512, 1, 1), [struct.pack("Q", out.data_ptr())])
        assert out.tolist() == expected
