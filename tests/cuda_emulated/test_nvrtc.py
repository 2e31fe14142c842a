"""NVRTC from PyPI, with no stand-in: it is found, and compiles our kernels for every GPU."""

import concurrent.futures
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys

import pytest

from syncbn_adapters._torch.step.cuda.compiler import compile_for, find_nvrtc
from syncbn_adapters._torch.step.cuda.source import cuda_source, mailbox_source
from tests.cuda_emulated.emulation.driver import architecture_of

EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'


@pytest.mark.parametrize("text", [cuda_source, mailbox_source])
def test_the_kernels_compile_for_sm_70_to_sm_120(text):
    nvrtc, source, numbers = find_nvrtc("12"), text(), [70, 75, 80, 86, 89, 90, 100, 120]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        images = list(pool.map(lambda number: compile_for(nvrtc, source, divmod(number, 10)), numbers))
    assert list(map(architecture_of, images)) == [(number, "sm") for number in numbers]
    kernels = re.findall(r"__global__ void __launch_bounds__\(\w+\) (\w+)", source)
    assert len(kernels) == source.count("__global__")
    assert all(f".text.{name}\0".encode() in image for name in kernels for image in images)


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
