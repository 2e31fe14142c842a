"""Random networks and batch sizes against the oracle. RANDOM_COMPILED_NETWORKS sets how many go through Inductor."""

import os

import pytest
import torch

from tests.drop_in.random_networks import check_random_network


@pytest.mark.sweep("kernels")
def test_eagerly(job):
    for seed in range(20):
        try:
            check_random_network(job, seed, compiled=False)
        except Exception as error:
            raise AssertionError(f"with seed {seed}") from error


@pytest.mark.compiles
@pytest.mark.layout("2")
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_COMPILED_NETWORKS", "1"))))
@pytest.mark.parametrize("kernels", ["native", "portable"])
def test_under_inductor(job, seed, kernels):
    job.set(SYNCBN_KERNELS=kernels)
    torch._dynamo.reset()
    check_random_network(job, seed, compiled=True)
