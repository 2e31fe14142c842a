"""The contract tests that need no float64 and no allreduce, on the device, on the backend and on both."""

# ruff: noqa: F401
import pytest
import torch

from tests.contract.test_exactness import (
    test_a_constant_channel_gives_the_bias,
    test_a_group_with_too_few_values,
    test_a_large_mean_in_every_layout,
    test_a_non_finite_batch_shows_and_spares_the_buffers,
    test_a_spread_that_overflows_is_never_a_finite_wrong_answer,
    test_no_eps_and_no_spread_give_the_bias,
    test_ranks_of_any_size,
    test_the_count_of_a_half_layer_does_not_overflow,
)
from tests.contract.test_faults import (
    test_different_widths_under_debug,
    test_ranks_that_disagree_on_a_variable,
)
from tests.contract.test_recalibrate import test_float32_at_a_large_mean
from tests.contract.test_scopes import (
    test_a_copy_or_pickle_works_in_the_same_group,
    test_merge_running_stats_includes_the_spread_of_the_means,
    test_named_nodes_may_be_unequal_and_interleaved,
    test_nodes_need_not_keep_in_step,
    test_scope_arguments_win_over_the_flag,
    test_the_global_flag,
    test_the_skip_flag_wins_over_any_scope,
)
from tests.contract.test_traffic import (
    test_a_group_of_one_sends_nothing,
    test_backward_sends_nothing_when_the_input_needs_no_gradient,
    test_one_message_each_way_and_of_one_size,
    test_one_rank_may_evaluate_alone,
    test_one_rank_may_train_alone_inside_unsynced,
    test_training_mode_under_no_grad_and_inference_mode,
)
from tests.contract.test_uneven import test_an_absent_rank_counts_for_nothing
from tests.rig.moments import check_moments, parts
from tests.rig.oracle import AT_LARGE_MEAN

DRIVERS = [f"tests.custom_device.{name}_driver" for name in ("carried", "staged", "backend")]
pytestmark = pytest.mark.sweep("transport")


def test_moments_in_float32(job):
    tensors = parts(job, lambda rank: (20 * rank, 3), torch.float32, 1e4)
    check_moments(job, tensors, 0, [torch.rand(x.shape) < 0.8 for x in tensors], tolerance=AT_LARGE_MEAN)
    check_moments(job, parts(job, lambda rank: (2, 5, rank + 1), torch.bfloat16), (0, 2))
