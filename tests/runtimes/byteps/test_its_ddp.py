"""BytePS's own DistributedDataParallel, under `patch`."""

import pytest
from byteps.torch.parallel import DistributedDataParallel
from torch import nn

import syncbn
from tests.rig.oracle import check_step, randomise, unequal_batches


@pytest.mark.layout("2+2")
@pytest.mark.disposable  # it leaves BytePS counting gradients
def test_its_plain_norms_pool_the_node(job):
    model = nn.Sequential(randomise(nn.BatchNorm2d(3, affine=False)), nn.Conv2d(3, 3, 1))
    with syncbn.patch(convert=True):
        DistributedDataParallel(model, device_ids=[0])
    check_step(job, model[0], unequal_batches(job), job.my_node)
