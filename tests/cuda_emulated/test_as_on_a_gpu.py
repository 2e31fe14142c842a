"""The tests of tests/gpu that need neither a CUDA graph, nor the profiler, nor Triton."""

# ruff: noqa: F401
import pytest

from tests.gpu.test_cuda import (
    test_a_large_group_adds_up_unless_its_input_is_float64,
    test_a_late_rank_is_logged_from_the_background,
    test_a_side_stream,
    test_backward_passes_of_different_layers_in_a_sum_give_nan_then_an_error,
    test_host_vectors_cross_a_backend_that_takes_only_cuda_tensors,
    test_ranks_out_of_step_get_nan_then_an_error,
    test_the_host_never_waits_for_the_device,
)

pytestmark = pytest.mark.layout("2 nccl", "2 summed nccl")
