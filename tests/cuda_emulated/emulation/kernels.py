"""CUDA source, compiled for the host around block.h."""

import ctypes
import re
import shutil
import tempfile
from types import SimpleNamespace

from tests.cuda_emulated.emulation.build import BUILT, shared_library

_KERNEL = re.compile(r"^\s*KERNEL (\w+)\(", re.MULTILINE)
_ASSEMBLY = re.compile(r'asm\("([\w.]+) %0, %1;"\s*:\s*"=\w"\((.+?)\)\s*:\s*"\w"\((.+)\)\);')
_SPECIAL_REGISTER = re.compile(r'asm volatile\("mov\.\w+ %0, %%(\w+);"\s*:\s*"=\w"\((.+?)\)\);')
# No fused multiply-add, as under --fmad=false. A fortified longjmp would refuse to change stacks.
_FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]

jitter = SimpleNamespace(microseconds=0)  # if set, a block now and then sleeps at a barrier, for at most so long


class _Copies:
    """Each copy of a library has one set of fibers, so kernels that run at once need a copy each."""

    def __init__(self, path):
        self._path, self.idle = path, [ctypes.CDLL(str(path))]

    def take(self):
        try:
            return self.idle.pop()
        except IndexError:
            with tempfile.NamedTemporaryFile(dir=BUILT) as copy:
                return ctypes.CDLL(shutil.copy(self._path, copy.name))


class Kernel:
    def __init__(self, copies, name):
        sizes, [library] = (ctypes.c_longlong * 64)(), copies.idle
        count = library[f"parameters_of_{name}"](sizes)
        self.parameter_sizes = sizes[:count]
        self.most_threads = library[f"most_threads_of_{name}"]()
        self._copies, self._entry = copies, f"launch_{name}"

    def run(self, grid, block, parameters):
        """Each parameter is its bytes. False if the threads of a block deadlock."""
        addresses, library = (ctypes.c_char_p * len(parameters))(*parameters), self._copies.take()
        finished = getattr(library, self._entry)((ctypes.c_uint * 6)(*grid, *block), addresses, jitter.microseconds)
        self._copies.idle.append(library)
        return bool(finished)


def compile_kernels(source):
    """Every kernel of the text, by name. It must define KERNEL and THREADS."""
    found = _KERNEL.findall(source)
    text = _ASSEMBLY.sub(lambda asm: f"{asm[2]} = {asm[1].replace('.', '_')}({asm[3]});", source)
    text = _SPECIAL_REGISTER.sub(r"\2 = \1();", text)
    exports = [f"EXPORT_KERNEL({name}, THREADS)" for name in found]
    whole = "\n".join(['#include "intrinsics.h"', text, *exports])
    flags = [*_FLAGS, "-fno-gnu-unique"]  # or the copies would share a template's static variables
    copies = _Copies(shared_library([whole], ["intrinsics.h", "block.h"], flags, ["-Wl,-Bsymbolic"]))
    return {name: Kernel(copies, name) for name in found}
