"""The kernels' tests for a GPU."""

from tests.gpu.test_kernels import *  # noqa: F403

del test_more_than_2_to_the_31_elements  # noqa: F821 (here it takes longer than a test may, and 17 GB)
