"""Layouts, dtypes and options on the device. They do not depend on the backend, so one is enough."""

import pytest
import torch

from tests.contract.test_exactness import LAYOUTS, test_every_combination_of_options  # noqa: F401
from tests.rig.oracle import check_step, randomise, unequal_batches

DRIVERS = ["tests.custom_device.carried_driver"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_layout(job, dtype):
    for trailing, arrange in LAYOUTS:
        layer = randomise(job.layer(trailing[0], dtype=dtype))
        check_step(job, layer, unequal_batches(job, trailing, dtype=dtype), arrange=arrange)
