"""The CUDA per-channel kernels, compiled for the CPU as a block of one thread, so that CI notices if the core and its
tracer drift apart. `make test-gpu` runs the real thing."""

import ctypes
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from syncbn_adapters._torch import begin
from syncbn_adapters._torch.cuda import fused
from syncbn_adapters._torch.cuda.source import CHANNELS_ARGUMENTS, cuda_source
from tests.rig.oracle import assert_unchanged, check_step, randomise, snapshot, unequal_batches

ONE_THREAD = """
#include <math.h>
#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __syncthreads_and(value) (value)
static const struct { int x; } threadIdx = {0}, blockDim = {1};
"""
ENTRY = """extern "C" void call_{0}(void* a) {{ {0}(*({1}*)a); }}\nstatic_assert(sizeof({1}) == {2}, "{0}");\n"""


def host_launcher():
    entries = [
        ENTRY.format(name, name.title().replace("_", ""), layout.size) for name, layout in CHANNELS_ARGUMENTS.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "channels.so"
        source = "".join([ONE_THREAD, cuda_source("channels.cu"), *entries])
        subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=source.encode(), check=True)
        kernels = ctypes.CDLL(str(library))
    return mock.Mock(
        side_effect=lambda name, _, *fields: getattr(kernels, f"call_{name}")(CHANNELS_ARGUMENTS[name].pack(*fields))
    )


@pytest.mark.layout("2")
def test_the_traced_kernels_match_the_oracle(job):
    job.set(SYNCBN_KERNELS="aten")
    launch = host_launcher()
    with mock.patch.object(begin, "host", fused), mock.patch.object(fused, "launcher", lambda device: launch):
        for dtype, options in [(torch.float64, {"momentum": None}), (torch.float32, {"affine": False})]:
            layer = randomise(job.layer(dtype=dtype, **options))
            for masked in (False, True):
                check_step(job, layer, unequal_batches(job, dtype=dtype, masked=masked))
        assert launch.call_count == 4 * 4

        layer = randomise(job.layer())
        lazy = {"weight": torch._neg_view(-layer.weight)}  # its memory holds the opposite sign
        check_step(job, layer, unequal_batches(job), call=lambda x: torch.func.functional_call(layer, lazy, x))

        first, second = job.layer(name="first"), job.layer(name="second")
        before = snapshot(first)
        x = torch.randn(2, 3)
        assert (first, second)[job.rank](x).isnan().all()
        x[0, 2] = float("inf")
        assert job.layer()(x)[:, 2].isnan().all()
        assert_unchanged(first, before)
        assert_unchanged(second, before)
