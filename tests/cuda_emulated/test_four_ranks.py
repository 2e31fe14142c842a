"""The contract tests in which the number of ranks or of nodes matters, on two nodes of two."""

# ruff: noqa: F401
import pytest

from tests.contract.test_exactness import (
    test_a_group_with_too_few_values,
    test_a_large_mean_in_every_layout,
    test_masks_with_nan_in_the_padding,
    test_ranks_of_any_size,
    test_statistics_are_bit_identical_on_all_ranks,
)
from tests.contract.test_scopes import (
    test_allgather_is_exact_for_any_dtype_and_size,
    test_merge_running_stats_includes_the_spread_of_the_means,
    test_named_nodes_may_be_unequal_and_interleaved,
    test_nodes_need_not_keep_in_step,
    test_scope_arguments_win_over_the_flag,
)
from tests.contract.test_traffic import test_one_message_each_way_and_of_one_size

pytestmark = [pytest.mark.layout("2+2 nccl", "2+2 summed nccl"), pytest.mark.sweep("kernels")]
