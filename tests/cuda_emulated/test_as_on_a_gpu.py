"""The tests of tests/gpu that need neither a CUDA graph, nor the profiler, nor Triton."""

# ruff: noqa: F401
import pytest
import torch

from tests.gpu import test_cuda
from tests.gpu.test_cuda import (
    test_a_large_group_adds_up_unless_its_input_is_float64,
    test_a_late_rank_is_logged_from_the_background,
    test_a_side_stream,
    test_backward_passes_of_different_layers_in_a_sum_give_nan_then_an_error,
    test_host_vectors_cross_a_backend_that_takes_only_cuda_tensors,
    test_ranks_out_of_step_get_nan_then_an_error,
    test_the_host_never_waits_for_the_device,
    test_wide_and_large_layers,
)

pytestmark = pytest.mark.layout("2 nccl", "2 summed nccl")


@pytest.mark.layout("2")
def test_the_moments_kernel_on_every_way_of_sharing_out_the_work(job):
    for dtype in [torch.float32, torch.bfloat16, torch.float16][job.rank :: job.size]:
        test_cuda.test_the_moments_kernel_on_every_way_of_sharing_out_the_work(dtype)
