"""CUDA tensors do not use the C extension's kernels, but their hosts meet in its shared memory."""

import itertools
import warnings
from unittest import mock

import pytest

from syncbn_adapters import _native
from syncbn_adapters._sync.transports import segment
from tests.rig.oracle import check_step, randomise, unequal_batches


def said_by_any_rank(job, action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return list(itertools.chain(*job.share([str(warning.message) for warning in caught])))


@pytest.mark.layout("2", "2 nccl")
def test_the_runtime_serves_with_one_warning(job):
    job.forget_groups()
    with mock.patch.object(_native, "extension", None), mock.patch.object(segment, "MISSING", "it was not built"):
        layer = randomise(job.layer())
        said = said_by_any_rank(job, lambda: check_step(job, layer, unequal_batches(job)))
    assert len(said) == 1 and "cannot use shared memory" in said[0] and "it was not built" in said[0], said
