"""The kernels' tests for a GPU."""

from tests.gpu.test_kernels import *  # noqa: F403
