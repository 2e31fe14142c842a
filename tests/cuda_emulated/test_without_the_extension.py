"""CUDA tensors use neither the C extension's kernels nor shared memory, so nothing is said of their absence."""

import itertools
import warnings
from unittest import mock

from syncbn_adapters import _native
from syncbn_adapters._sync.transports import segment
from tests.rig.oracle import check_step, make_batch, randomise, unequal_batches


def said_by_any_rank(job, action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return list(itertools.chain(*job.share([str(warning.message) for warning in caught])))


def test_shared_memory_is_missed_only_once_a_host_tensor_is_sent(job):
    job.forget_groups()
    with mock.patch.object(_native, "extension", None), mock.patch.object(segment, "MISSING", "it was not built"):
        layer = randomise(job.layer())
        said = said_by_any_rank(job, lambda: check_step(job, layer, unequal_batches(job)))
        assert not any("shared memory" in text for text in said), said
        said = said_by_any_rank(job, lambda: layer.cpu()(make_batch(job.rank, (2, 3)).x))
        assert sum("shared memory" in text for text in said) == 1, said
