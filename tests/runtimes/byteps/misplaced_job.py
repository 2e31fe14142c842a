"""A rank of a job in which BytePS gives two ranks one number. It writes down the error that it gets."""

import os
import sys
from pathlib import Path

import byteps.torch as bps
import pytest
import torch

from syncbn_adapters.byteps import SyncBatchNorm
from syncbn_core import SyncError


def main(mistake):
    if mistake == "same id":
        os.environ["DMLC_WORKER_ID"] = "0"
    bps.init()
    layer = SyncBatchNorm(3)
    for _ in range(2):  # the second try gets the same error, and no hang
        with pytest.raises(SyncError) as caught:
            layer(torch.ones(2, 3))
    Path(f"error.{os.getpid()}").write_text(str(caught.value))


if __name__ == "__main__":
    main(*sys.argv[1:])
