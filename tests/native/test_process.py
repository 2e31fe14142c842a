"""How the kernels get on with the process around them: OpenMP, forks, the address space, and their own absence."""

import ctypes.util
import mmap
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from syncbn_adapters._native import extension
from tests.native.arrays import FLOAT16, FLOAT32, memory
from tests.native.kernels import Kernels

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or overcommits memory")

THREADED_MOMENTS = """
import ctypes, os
import numpy as np
from tests.native.arrays import FLOAT64
from tests.native.kernels import Kernels

x = np.random.default_rng(0).standard_normal((50_000, 4, 1))

def moments():
    return np.array(Kernels(FLOAT64, threads=3).moments(x)).tolist()
"""


def run(*sources):
    subprocess.run([sys.executable, "-c", "\n".join(map(textwrap.dedent, sources))], check=True, timeout=60)


@linux_only
@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs GNU OpenMP")
def test_openmp_is_borrowed_once_loaded_but_not_after_a_fork():
    run(
        THREADED_MOMENTS,
        """
        before = set(os.listdir("/proc/self/task"))
        on_own_threads = moments()
        ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
        assert moments() == on_own_threads
        assert len(set(os.listdir("/proc/self/task")) - before) >= 2, "OpenMP's pool should stay"
        if os.fork() == 0:
            os._exit(moments() != on_own_threads)
        assert os.wait()[1] == 0
        """,
    )


def test_python_threads_may_call_at_once():
    kernels = Kernels(FLOAT32, threads=2)
    inputs = [kernels.store(np.random.default_rng(seed).standard_normal((20_000, 5, 1))) for seed in range(4)]
    expected = [kernels.moments(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(kernels.moments, inputs * 5)), expected * 5)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_output_without_pages_yet_is_written_and_its_neighbours_kept(threads):
    x = np.ones((2, 3, 250_001), np.float32)
    fresh = np.frombuffer(mmap.mmap(-1, x.nbytes + 8, flags=mmap.MAP_PRIVATE), np.float32)
    fresh[0] = fresh[-1] = -1
    y, statistics = fresh[1:-1], np.full((5, 3), -1.0)
    output = (memory(y), None, None, None)
    extension.normalize((*x.shape, 0, 0, 0, 0, 0), threads, memory(x), None, memory(statistics), output)
    assert (y == -2).all() and fresh[0] == fresh[-1] == -1


@linux_only
@pytest.mark.parametrize("shape", [(2, 2, 2**29 + 16), (2**23 + 1, 256, 1)], ids=str)
def test_indices_past_32_bits(shape):
    """Untouched pages all read as one page of zeros, so this needs little memory."""
    pages = mmap.mmap(-1, 2 * int(np.prod(shape)), flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    x = np.frombuffer(pages, np.float16).reshape(shape)
    x[-1, -1, -1] = 3
    pages.madvise(mmap.MADV_HUGEPAGE)
    mean, m2 = Kernels(FLOAT16, threads=2).moments(x)
    count = x.size // shape[1]
    np.testing.assert_allclose([mean[-1], m2[-1]], [3 / count, 9 - 9 / count])
    assert not m2[:-1].any()


def test_without_the_extension_the_reason_and_remedy_are_given():
    run(
        """
        import sys
        sys.modules["syncbn_adapters._native._extension"] = None
        from syncbn_adapters import _native
        from syncbn_adapters._sync.transports import segment, shared_memory
        assert _native.extension is None and "reinstall" in _native.MISSING
        for call in (lambda: segment.create_segment(2), lambda: shared_memory.SharedMemory("syncbn-" + "0" * 32, 0, 2)):
            try:
                call()
            except OSError as error:
                assert _native.MISSING in str(error)
            else:
                raise AssertionError("no OSError")
        assert "torch" not in sys.modules
        """
    )
