"""The per-channel maths must round as NumPy does, so no compiler may fuse its multiplications and additions."""

import ast
import re
import subprocess
import sysconfig

import pytest

from syncbn_core.as_c import c_source
from tests.rig.cluster import ROOT

SOURCES = ROOT / "adapters/syncbn_adapters/_native"


def fused_instructions(compiler, source, folder):
    flags = ast.literal_eval(re.search(r"(?m)^FLAGS = (.*)", (ROOT / "setup.py").read_text())[1])
    includes = [f"-I{folder}", f"-I{sysconfig.get_path('include')}"]
    command = [compiler, *flags, *includes, "-mfma", "-w", "-S", "-o", "-", SOURCES / source]
    return len(re.findall(r"\bvfn?m(add|sub)", subprocess.check_output(command, text=True)))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_only_the_loops_use_fused_multiply_add(compiler, tmp_path):
    (tmp_path / "core.h").write_text(c_source())
    assert not fused_instructions(compiler, "step/reducer.c", tmp_path)
    # Only clang is given the loops, which take long: gcc builds them for every other test.
    assert fused_instructions(compiler, "kernels/isa_avx2.c" if compiler == "clang" else "kernels/passes.c", tmp_path)
