"""That this environment is what the suite is meant to cover."""

import sys

import horovod.torch as hvd
import torch


def test_round_robin_under_mpi_on_the_oldest_python_and_torch(job):
    assert hvd.mpi_enabled() and job.share(hvd.local_rank()) == [0, 0, 1, 1]
    assert sys.version_info[:2] == (3, 9) and torch.__version__.startswith("2.1.")
