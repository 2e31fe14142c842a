"""NVRTC from PyPI, with no stand-in: it is found, and compiles our kernels for every GPU."""

import concurrent.futures
import functools
import importlib.metadata
import itertools
import os
import random
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from syncbn_adapters._torch.common.layout import DTYPE_CODES
from syncbn_adapters._torch.step.cuda import compiler
from syncbn_adapters._torch.step.cuda.compiler import compile_for, find_nvrtc, image_for
from syncbn_adapters._torch.step.cuda.kernels import Kind, source_of
from tests.cuda_emulated.emulation.driver import architecture_of

EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'


ARCHITECTURES = [70, 75, 80, 86, 89, 90, 100, 120]
KINDS = [
    Kind(dtype, is_last, pack, activation, has_extras)
    for dtype in DTYPE_CODES
    for is_last, has_extras in itertools.product([False, True], repeat=2)
    for pack in (1, 2, 4, 8)
    if pack * dtype.itemsize <= 16
    for activation in (None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh")
]


def compiled(kind, number):
    """The image, and what the assembler says of its kernels."""
    logs, output = [], compiler._output

    def with_log(nvrtc, program, part):
        logs.append(output(nvrtc, program, "ProgramLog").decode())
        return output(nvrtc, program, part)

    with mock.patch.multiple(compiler, _output=with_log, _OPTIONS=(*compiler._OPTIONS, b"-Xptxas=-v")):
        return compile_for(find_nvrtc("12"), source_of(kind), divmod(number, 10)), logs[0]


def check_compiles(kind, number):
    image, log = compiled(kind, number)
    assert architecture_of(image) == (number, "sm") and "warning #" not in log, log
    kernels = re.findall(r"^KERNEL (\w+)", source_of(kind), re.MULTILINE)
    assert len(kernels) >= 4 and all(f".text.{name}\0".encode() in image for name in kernels)
    assert number != 90 or log.count("0 bytes stack frame, 0 bytes spill stores") == log.count("stack frame") >= 4, log


@pytest.mark.parametrize("number", ARCHITECTURES)
def test_some_kinds_compile_for_each_gpu_and_do_not_spill_on_sm_90(number):
    widest = [kind for kind in KINDS if kind.pack * kind.dtype.itemsize == 16]
    for kind in random.Random(number).sample(widest, 4 if number == 90 else 1) + [None] * (number in (70, 120)):
        check_compiles(kind, number)


@pytest.mark.full_only
@pytest.mark.parametrize("number", ARCHITECTURES)
@pytest.mark.parametrize("kind", [None, *KINDS], ids=str)
def test_every_kind_does(kind, number):
    check_compiles(kind, number)


def test_a_second_job_does_not_compile_and_a_damaged_file_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNCBN_CACHE", str(tmp_path))
    make = functools.partial(image_for, find_nvrtc("12"), EMPTY_KERNEL)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:  # as ranks that start together
        [image] = set(pool.map(make, [(9, 0)] * 8))
    [file] = (tmp_path / "kernels").iterdir()
    with mock.patch.object(compiler, "compile_for", side_effect=AssertionError):
        assert make((9, 0)) == image
    file.write_bytes(file.read_bytes()[:-1])
    assert make((9, 0)) == image == file.read_bytes()[32:] and architecture_of(make((8, 0))) == (80, "sm")
    monkeypatch.setenv("SYNCBN_CACHE", str(file))  # in which nothing can be kept
    assert make((9, 0)) == image


@pytest.mark.parametrize(("capability", "ptx"), [((10, 7), 100), ((11, 0), 100), ((13, 0), 120)])
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(capability, ptx):
    assert architecture_of(compile_for(find_nvrtc("12"), EMPTY_KERNEL, capability)) == (ptx, "compute")


def test_errors_give_their_cause():
    with pytest.raises(RuntimeError, match="but the GPU is sm_35"):
        compile_for(find_nvrtc("12"), EMPTY_KERNEL, (3, 5))
    with pytest.raises(RuntimeError, match='"missing" is undefined'):
        compile_for(find_nvrtc("12"), EMPTY_KERNEL.replace("{}", "{ missing(); }"), (9, 0))
    with pytest.raises(OSError, match=r"libnvrtc\.so\.99"):
        find_nvrtc("99.0")


@pytest.mark.parametrize("folder", ["cuda_nvrtc", "cu12"], ids=["as up to CUDA 12", "as from CUDA 13"])
def test_nvrtc_and_its_builtins_are_found_in_the_folders_of_pypi(tmp_path, folder):
    installed = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")
    libraries = tmp_path / "nvidia" / folder / "lib"
    libraries.mkdir(parents=True)
    for path in installed.glob("libnvrtc-builtins.so.*"):
        shutil.copy(path, libraries)
    # Without its own folder as a search path, like the builds that cannot find their builtins.
    nvrtc = (installed / "libnvrtc.so.12").read_bytes()
    assert b"$ORIGIN" in nvrtc
    (libraries / "libnvrtc.so.12").write_bytes(nvrtc.replace(b"$ORIGIN", b"/absent"))
    program = f"""
import runpy, sys
compiler = runpy.run_path({sys.modules[find_nvrtc.__module__].__file__!r})  # without the seconds that torch takes
nvrtc = compiler["find_nvrtc"]("12.4")
print(nvrtc._name, compiler["compile_for"](nvrtc, {EMPTY_KERNEL!r}, (9, 0))[1:4].decode())
"""
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": ""}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=60)
    shutil.rmtree(libraries)  # pytest would keep its 100 MB
    assert done.stdout.strip() == f"{libraries / 'libnvrtc.so.12'} ELF", done.stderr
